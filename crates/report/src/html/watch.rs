//! Pictures of a run that is still going on.

use super::{campaign, timeline};
use crate::Report;
use crate::digest::timeline::Timeline;
use anyhow::Result;
use maud::{Markup, html};
use results::ResultsFile;

const LOG_LINES: usize = 200;

/// Follows the latest variant of one file.
#[derive(Default)]
pub struct Watch {
    pub variant: String,
    /// From 0 to 1.
    pub progress: f64,
    pub picture: Markup,
    pub logs: Markup,
    timeline: Timeline,
}

impl Watch {
    pub fn update(&mut self, mut file: ResultsFile) -> Result<()> {
        let Some(latest) = file.variants()?.pop() else { return Ok(()) };
        if latest != self.variant {
            *self = Self { variant: latest, ..Self::default() };
        }
        file.focus(&self.variant)?;
        if file.is_service() {
            self.timeline.update(&file, LOG_LINES)?;
            self.progress = self.timeline.known_s / self.timeline.planned_s;
            (self.picture, self.logs) = (timeline::picture(&self.timeline), timeline::logs(&self.timeline));
        } else if let Some(run) = Report::outline(&mut [file])?.runs.pop() {
            self.progress = run.summary.total("faults") / run.summary.total("planned").max(1.0);
            self.picture = html! { (super::headlines(&run)) @if run.injected() > 0.0 { (campaign::outcomes(&run)) } };
        }
        Ok(())
    }
}
