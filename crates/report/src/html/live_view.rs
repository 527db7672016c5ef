//! The charts of a run that is still going on, for the web page.

use super::run::key_figure_tiles;
use super::{campaign, timeline, verdict};
use anyhow::Result;
use digest::run::RunReport;
use digest::timeline::ExperimentTimeline;
use maud::{Markup, html};
use results::ResultsFile;

const MAX_LOG_LINES: usize = 200;

/// The progress, chart and log of the latest variant in a results file that is still being written.
#[derive(Default)]
pub struct LiveRunHtmlView {
    /// The name of the variant that is shown. It is empty until the file has one.
    pub variant: String,
    /// The share of the variant's run that is done, from 0 to 1.
    pub progress: f64,
    pub chart: Markup,
    pub logs: Markup,
    timeline: ExperimentTimeline,
}

impl LiveRunHtmlView {
    /// Renders the reasons for the verdict on a service experiment that has ended, or the first violations of several.
    pub fn verdict(mut file: ResultsFile) -> Result<Markup> {
        Ok(match &RunReport::read_all(&mut file, true)?[..] {
            [only] => verdict::reasons(only),
            runs => verdict::violations_of_runs(runs),
        })
    }

    /// Redraws the view from the file's current content. The view starts afresh when a new variant has begun.
    pub fn update(&mut self, mut file: ResultsFile) -> Result<()> {
        let Some(latest) = file.variants()?.pop() else { return Ok(()) };
        if latest != self.variant {
            *self = Self { variant: latest, ..Self::default() };
        }
        file.select_variant(&self.variant)?;
        if file.is_service() {
            self.timeline.update(&file, MAX_LOG_LINES)?;
            self.progress = self.timeline.recorded_s / self.timeline.planned_s;
            self.chart = timeline::chart(&self.timeline);
            self.logs = timeline::logs(&self.timeline);
            return Ok(());
        }
        let run = RunReport::read_selected(&file)?;
        if let Some(summary) = run.campaign().map(|campaign| &campaign.summary) {
            self.progress = summary.faults / summary.planned.max(1.0);
            self.chart = html! {
                (key_figure_tiles(&run))
                @if summary.injected() > 0.0 { (campaign::outcomes(summary, run.is_machine())) }
            };
        }
        Ok(())
    }
}
