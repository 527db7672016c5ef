//! The runs of a campaign that limits resources, which show at what limit the program begins to fail, and how.

use super::rows::null_as_default;
use anyhow::Result;
use results::{InjectionOutcome, ResultsFile};
use serde::Deserialize;

/// The size above which a campaign is not searched for borderlines. One that limits resources makes far fewer runs.
pub const MAX_RUNS: f64 = 10_000.0;

/// One run of the program with one resource limited, along with the borderline that was found for that resource.
#[derive(Deserialize)]
pub struct ResourceLimitRun {
    pub resource: String,
    /// The limit in this run: bytes, cores or a count.
    pub level: Option<f64>,
    /// The limit in this run, with its unit.
    #[serde(deserialize_with = "null_as_default")]
    pub level_text: String,
    pub outcome: InjectionOutcome,
    pub leaked: bool,
    pub damaged: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub ending: String,
    #[serde(deserialize_with = "null_as_default")]
    pub stderr: String,
    /// The lowest limit from which the program worked.
    pub works_at: Option<f64>,
    /// The highest limit at which the program failed, or `None` if it never did.
    pub fails_at: Option<f64>,
}

impl ResourceLimitRun {
    pub fn read_all(file: &ResultsFile) -> Result<Vec<Self>> {
        file.rows(
            "SELECT resource, level, level_text, i.outcome, leaked, damaged, i.ending, stderr, works_at, fails_at
            FROM injections AS i JOIN borderlines ON resource = kind ORDER BY i.id",
        )
    }
}
