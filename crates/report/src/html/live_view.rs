//! Pictures of a run that is still going on.

use super::{campaign, timeline};
use crate::ResultsReport;
use crate::digest::timeline::ExperimentTimeline;
use anyhow::Result;
use maud::{Markup, html};
use results::ResultsFile;

const MAX_LOG_LINES: usize = 200;

/// Follows the latest variant of one file.
#[derive(Default)]
pub struct LiveRunView {
    pub variant: String,
    /// From 0 to 1.
    pub progress: f64,
    pub chart: Markup,
    pub logs: Markup,
    timeline: ExperimentTimeline,
}

impl LiveRunView {
    pub fn update(&mut self, mut file: ResultsFile) -> Result<()> {
        let Some(latest) = file.variants()?.pop() else { return Ok(()) };
        if latest != self.variant {
            *self = Self { variant: latest, ..Self::default() };
        }
        file.select_variant(&self.variant)?;
        if file.is_service() {
            self.timeline.update(&file, MAX_LOG_LINES)?;
            self.progress = self.timeline.recorded_s / self.timeline.planned_s;
            (self.chart, self.logs) = (timeline::chart(&self.timeline), timeline::logs(&self.timeline));
        } else if let Some(run) = ResultsReport::summaries_only(&mut [file])?.runs.pop() {
            self.progress = run.summary.number_or_zero("faults") / run.summary.number_or_zero("planned").max(1.0);
            self.chart = html! { (super::key_figures(&run)) @if run.injected() > 0.0 { (campaign::outcomes(&run)) } };
        }
        Ok(())
    }
}
