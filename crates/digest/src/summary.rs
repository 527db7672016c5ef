//! A run's row of the views `summary` and `about`, whose columns differ between a campaign and a service.

use super::estimate::EstimateWithInterval;
use super::outcome_counts::{OutcomeCounts, OutcomeOrMark};
use super::rows::null_as_default;
use anyhow::Result;
use results::service::RecoveryStatus;
use results::significance::Proportion;
use results::{FindingSeverity, ResultsFile};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// The query for the summary of each variant that is selected.
pub const SUMMARY_SQL: &str = "SELECT * FROM summary JOIN about USING (variant)";

/// Reads a variant's row of the `about` view alone. In [`SUMMARY_SQL`], a user's measure with a name such as `seconds`
/// would hide the column of `about` that has the same name.
pub fn read_about<T: DeserializeOwned>(file: &ResultsFile, variant: &str) -> Result<T> {
    file.row(&format!("SELECT * FROM about WHERE variant = '{}'", variant.replace('\'', "''")))
}

/// The columns of the `about` view that campaigns and service experiments have in common.
#[derive(Deserialize)]
pub struct CommonAboutViewColumns {
    pub variant: String,
    pub seed: String,
    /// How long a campaign took, or how long a service was measured.
    pub seconds: f64,
    pub tool_version: String,
}

/// The totals and settings of one fault injection campaign.
#[derive(Deserialize)]
pub struct CampaignSummary {
    /// The target's command line, quoted as for a shell.
    pub command: String,
    pub planned: f64,
    /// How many faults have a result so far, including those that were not injected.
    pub faults: f64,
    pub correct: f64,
    pub silent: f64,
    pub detected: f64,
    pub crash: f64,
    pub hang: f64,
    pub not_injected: f64,
    pub leaked: f64,
    pub damaged: f64,
    /// How many of the faults in `not_injected` were applied but changed nothing.
    #[serde(deserialize_with = "null_as_default")]
    pub no_effect: f64,
    /// The numbers of findings of each severity. They are `None` if the file has findings without one.
    pub high: Option<f64>,
    pub medium: Option<f64>,
    pub low: Option<f64>,
    /// The length of the golden run in instructions, or `None` if the campaign counted none.
    pub instructions: Option<f64>,
    /// How many instructions the faults were spread over, or `None` if the campaign counted none.
    pub run_length: Option<f64>,
    pub golden_s: Option<f64>,
    /// The golden run's peak resident memory in bytes.
    pub golden_memory: Option<f64>,
    pub repeatable: bool,
    /// Whether the campaign was allowed to start faulted runs from checkpoints and to end them early.
    pub shortcuts: bool,
    /// Whether detection latencies were counted however long they were.
    #[serde(deserialize_with = "null_as_default")]
    pub full_latency: bool,
    /// What a reader of the figures should know, one note on each line.
    pub notes: String,
}

impl CampaignSummary {
    pub fn injected(&self) -> f64 {
        self.faults - self.not_injected
    }

    pub fn outcomes(&self) -> OutcomeCounts {
        let &Self { silent, hang, crash, detected, correct, .. } = self;
        OutcomeCounts { silent, hang, crash, detected, correct }
    }

    /// Returns the number of findings of each severity, the most serious first, unless the file does not rate them.
    pub fn findings_by_severity(&self) -> impl Iterator<Item = (FindingSeverity, f64)> {
        let counts = FindingSeverity::ALL.into_iter().zip([self.high, self.medium, self.low]);
        counts.filter_map(|(severity, count)| Some((severity, count?)))
    }

    /// Returns how many injected faults had this outcome or mark.
    pub fn count(&self, which: OutcomeOrMark) -> f64 {
        match which {
            OutcomeOrMark::Outcome(outcome) => self.outcomes().count(outcome),
            OutcomeOrMark::Leaked => self.leaked,
            OutcomeOrMark::Damaged => self.damaged,
        }
    }

    /// Estimates the share of the injected faults that `faults` of them are. There is none if nothing was injected.
    pub fn share(&self, faults: f64) -> Option<EstimateWithInterval> {
        EstimateWithInterval::of_proportion(Proportion { hits: faults, total: self.injected() })
    }

    /// Estimates the share of the injected faults that neither caused silent data corruption nor leaked wrong output.
    pub fn fail_silent(&self) -> Option<EstimateWithInterval> {
        self.share(self.injected() - self.silent - self.leaked)
    }
}

/// The name, source text and planned length of one run of a service experiment, from the `about` view.
#[derive(Deserialize)]
pub struct ServiceAboutRow {
    pub name: String,
    /// The text of the experiment file.
    pub experiment: String,
    /// The variant's variables, as a JSON object.
    pub vars: String,
    /// The planned length of the measured time.
    pub duration_s: f64,
}

/// The totals of one run of a service experiment. A figure that was not measured or checked is `None`.
#[derive(Deserialize)]
pub struct ServiceRunSummary {
    pub operations: f64,
    pub ok: f64,
    pub failed: f64,
    pub wrong: f64,
    pub unknown: f64,
    /// How many operations were answered with an error.
    pub error: f64,
    pub no_answer: f64,
    /// How many operations got the right answer after their timeout.
    pub late: f64,
    /// Successful operations per second.
    pub throughput: Option<f64>,
    pub p50_ms: Option<f64>,
    pub p90_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub max_ms: Option<f64>,
    /// How many acknowledged writes were missing at the end.
    pub lost_writes: Option<f64>,
    pub linearizable: Option<bool>,
    /// How many anomalies of the history its check forbids.
    pub anomalies: Option<f64>,
    /// The strongest consistency levels that the transactions satisfy, separated by commas.
    pub strongest_level: Option<String>,
    pub reordered_messages: Option<f64>,
    /// How many rows broke the consistency rules of the workload's data.
    pub violations: Option<f64>,
    /// How many firings of faults were applied, not counting repairs.
    pub faults: f64,
    /// The longest downtime after any fault.
    pub downtime_s: Option<f64>,
    /// The slowest recovery from any fault. It is also `None` if that one was not observed or never came.
    pub recovery_s: Option<f64>,
    /// Whether the service recovered. It is also `None` in a file of format 1.
    pub recovery_status: Option<RecoveryStatus>,
    /// The time that the slowest recovery is known to have reached.
    pub recovery_min_s: Option<f64>,
}

impl ServiceRunSummary {
    /// Estimates the share of the operations that succeeded. There is none if there were no operations.
    pub fn availability(&self) -> Option<EstimateWithInterval> {
        EstimateWithInterval::of_proportion(Proportion { hits: self.ok, total: self.operations })
    }
}
