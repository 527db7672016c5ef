//! What a report tells of a service experiment besides its summary.

use super::Fields;
use super::timeline::Timeline;
use anyhow::Result;
use results::ResultsFile;

pub struct Service {
    pub timeline: Timeline,
    /// These are rows of the views with their names.
    pub phases: Vec<Fields>,
    pub counterexample: Vec<Fields>,
    pub spread: Vec<Fields>,
    pub measures: Vec<Fields>,
    pub detections: Vec<Fields>,
}

impl Service {
    pub fn read(file: &ResultsFile, is_brief: bool) -> Result<Self> {
        let mut timeline = Timeline::default();
        timeline.update(file, if is_brief { 200 } else { 1000 })?;
        Ok(Self {
            timeline,
            phases: Fields::all(file, "SELECT * FROM phases WHERE operations > 0 ORDER BY fault, start_s")?,
            counterexample: Fields::all(file, "SELECT * FROM counterexample ORDER BY sent_s")?,
            spread: Fields::all(file, "SELECT * FROM spread ORDER BY time_s LIMIT 50")?,
            measures: Fields::all(file, "SELECT * FROM measures")?,
            detections: Fields::all(file, &crate::coverage::detections_query())?,
        })
    }
}
