//! A run of a search, and what came of it.

use crate::schedule::{Moment, Schedule};
use results::service::SafetyMeasure;
use serde::{Deserialize, Serialize};

/// Why a schedule is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// To see that the service passes without faults.
    Baseline,
    /// To find a failure.
    Explore,
    /// To shrink the failure with this index.
    Shrink(usize),
    /// To measure how often the failure with this index is reproduced.
    Measure(usize),
}

/// One run that a search has chosen to make.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// The run's number within its search, from 1.
    pub number: u64,
    pub purpose: Purpose,
    pub schedule: Schedule,
    /// The experiment's `duration`.
    pub duration_ms: u32,
    /// The experiment's `seed`.
    pub seed: u64,
    /// The longest wait for the service to settle, if that is to be less than the file's.
    pub settle_ms: Option<u32>,
}

/// What is wrong with a service after a run. The gravest sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    CannotRestart,
    #[serde(untagged)]
    Violation(SafetyMeasure),
}

impl Symptom {
    /// Whether the symptom is that something did not happen in time, which an overloaded machine can also cause.
    pub fn is_liveness(self) -> bool {
        matches!(
            self,
            Self::CannotRestart | Self::Violation(SafetyMeasure::UnresponsiveNodes | SafetyMeasure::DivergedReplicas)
        )
    }

    /// A node that cannot start also fails to answer, so it ranks below all other violations and above that one.
    fn rank(self) -> (SafetyMeasure, bool) {
        match self {
            Self::CannotRestart => (SafetyMeasure::UnresponsiveNodes, false),
            Self::Violation(measure) => (measure, true),
        }
    }
}

impl Ord for Symptom {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.rank().cmp(&other.rank())
    }
}

impl PartialOrd for Symptom {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// What a run says about the service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RunVerdict {
    Pass,
    Fail(Vec<Symptom>),
    /// The run shows nothing either way; holds the reason.
    Inconclusive(String),
    /// An error stopped the run; holds its message.
    CouldNotRun(String),
}

/// The first time in a run that a moment came.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    pub moment: Moment,
    pub time_ms: u32,
}

/// All that a search keeps of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunOutcome {
    pub verdict: RunVerdict,
    /// The indices of the steps that were applied.
    pub applied: Vec<usize>,
    /// The violations that the file's `allow` has kept from failing the run.
    pub allowed_violations: Vec<SafetyMeasure>,
    /// The kinds of log line and of file operation that the run has shown.
    pub observations: Vec<Observation>,
    /// The measured time at which the first operation that succeeded was due.
    pub first_success_ms: u32,
    /// The time from the end of the measured time to the last read of the service.
    pub settle_ms: u32,
    /// Whether that took a large part of the time allowed, so that a slower machine might have run out of it.
    #[serde(default)]
    pub settled_late: bool,
    /// Whether the load generator could not hold its rate, or the machine was busy nearly all the time.
    pub was_overloaded: bool,
}

impl RunOutcome {
    /// Makes an outcome with nothing but a verdict.
    pub fn bare(verdict: RunVerdict) -> Self {
        Self {
            verdict,
            applied: Vec::new(),
            allowed_violations: Vec::new(),
            observations: Vec::new(),
            first_success_ms: 0,
            settle_ms: 0,
            settled_late: false,
            was_overloaded: false,
        }
    }

    pub fn symptoms(&self) -> &[Symptom] {
        if let RunVerdict::Fail(symptoms) = &self.verdict { symptoms } else { &[] }
    }

    pub fn is_applied(&self, step: usize) -> bool {
        self.applied.contains(&step)
    }
}

/// A run that has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub trial: Trial,
    pub outcome: RunOutcome,
    /// How long the search had been going on when the run ended.
    pub elapsed_s: f64,
}
