//! The measures of each workload of a service experiment that has several.

use super::rows::TypedRowWithJson;
use anyhow::Result;
use results::ResultsFile;
use serde::Deserialize;

/// A row of the `workloads` view. A figure that was not measured or checked is `None`.
#[derive(Deserialize)]
pub struct WorkloadSummaryRow {
    pub workload: String,
    pub operations: f64,
    pub availability: Option<f64>,
    /// Successful operations per second.
    pub throughput: Option<f64>,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    /// The longest downtime after any fault.
    pub downtime_s: Option<f64>,
    /// The slowest recovery from any fault.
    pub recovery_s: Option<f64>,
    pub wrong: f64,
    pub lost_writes: Option<f64>,
    pub linearizable: Option<bool>,
    pub anomalies: Option<f64>,
    /// The strongest consistency levels that the transactions satisfy, separated by commas.
    pub strongest_level: Option<String>,
    pub violations: Option<f64>,
}

impl WorkloadSummaryRow {
    /// Reads the workloads in the order of the experiment file. There are none for a single `[workload]`.
    pub fn read_all(file: &ResultsFile) -> Result<Vec<TypedRowWithJson<Self>>> {
        TypedRowWithJson::read_all(file, "SELECT * FROM workloads")
    }
}
