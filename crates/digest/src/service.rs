//! The details of a service experiment that reports show besides its summary.

use super::service_rows::ServiceReportTables;
use super::timeline::ExperimentTimeline;
use anyhow::Result;
use results::ResultsFile;

const MAX_LOG_LINES: usize = 1000;
const MAX_BRIEF_LOG_LINES: usize = 200;

/// The timeline and the tables in the report on one run of a service experiment.
pub struct ServiceRunReport {
    pub timeline: ExperimentTimeline,
    pub tables: ServiceReportTables,
}

impl ServiceRunReport {
    pub fn read(file: &ResultsFile, is_brief: bool) -> Result<Self> {
        let mut timeline = ExperimentTimeline::default();
        timeline.update(file, if is_brief { MAX_BRIEF_LOG_LINES } else { MAX_LOG_LINES })?;
        Ok(Self { timeline, tables: ServiceReportTables::read(file)? })
    }
}
