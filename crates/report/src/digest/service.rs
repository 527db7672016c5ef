//! What a report tells of a service experiment besides its summary.

use super::NamedRow;
use super::timeline::ExperimentTimeline;
use anyhow::Result;
use results::ResultsFile;

pub struct ServiceDigest {
    pub timeline: ExperimentTimeline,
    /// These are rows of the views with their names.
    pub phases: Vec<NamedRow>,
    pub counterexample: Vec<NamedRow>,
    pub spread: Vec<NamedRow>,
    pub measures: Vec<NamedRow>,
    pub detections: Vec<NamedRow>,
}

impl ServiceDigest {
    pub fn read(file: &ResultsFile, is_brief: bool) -> Result<Self> {
        let mut timeline = ExperimentTimeline::default();
        timeline.update(file, if is_brief { 200 } else { 1000 })?;
        Ok(Self {
            timeline,
            phases: NamedRow::query_all(file, "SELECT * FROM phases WHERE operations > 0 ORDER BY fault, start_s")?,
            counterexample: NamedRow::query_all(file, "SELECT * FROM counterexample ORDER BY sent_s")?,
            spread: NamedRow::query_all(file, "SELECT * FROM spread ORDER BY time_s LIMIT 50")?,
            measures: NamedRow::query_all(file, "SELECT * FROM measures")?,
            detections: NamedRow::query_all(file, &crate::coverage::detections_query())?,
        })
    }
}
