//! The safety violations that the checks of a service experiment find.

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

/// A safety property that a service must keep whatever the faults are. Its name is a column of the `summary` view,
/// and a value that an experiment's `allow` list accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SafetyMeasure {
    /// The service acknowledged writes that are missing at the end.
    LostWrites,
    /// The service holds values that nobody wrote.
    UnexpectedValues,
    /// The service holds values more often than they were written.
    DuplicatedValues,
    /// The service holds values whose writes it reported as failed.
    FailedWritesPresent,
    /// The service gave wrong answers.
    Wrong,
    /// The history of a register is not linearizable.
    Linearizable,
    /// The history has anomalies that its check forbids, such as a cycle of transactions or a wrong total.
    Anomalies,
    /// A queue delivered messages after others that were enqueued later.
    ReorderedMessages,
    /// The service's data breaks an invariant.
    Violations,
    /// Replicas still disagree after the time that they have to settle.
    DivergedReplicas,
    /// The user's own `verify` command failed.
    Verified,
    /// Nodes do not answer although all faults have been lifted.
    UnresponsiveNodes,
}

impl SafetyMeasure {
    /// Every safety measure, in the order in which reports list them.
    pub const ALL: [Self; 12] = [
        Self::LostWrites,
        Self::UnexpectedValues,
        Self::DuplicatedValues,
        Self::FailedWritesPresent,
        Self::Wrong,
        Self::Linearizable,
        Self::Anomalies,
        Self::ReorderedMessages,
        Self::Violations,
        Self::DivergedReplicas,
        Self::Verified,
        Self::UnresponsiveNodes,
    ];

    /// The measure's column in the `summary` view.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A period of measured time, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MeasuredTimeWindow {
    pub first_s: f64,
    pub last_s: f64,
}

impl MeasuredTimeWindow {
    /// The shortest window that holds all of the times, or `None` if there are none.
    pub fn spanning(times_s: impl IntoIterator<Item = f64>) -> Option<Self> {
        times_s
            .into_iter()
            .map(|time_s| Self { first_s: time_s, last_s: time_s })
            .reduce(|one, other| Self { first_s: one.first_s.min(other.first_s), last_s: one.last_s.max(other.last_s) })
    }
}

/// A breach of one safety measure, on one node or in the service as a whole: a row of the `safety_violations` view.
/// It fails the run, unless the user has allowed its measure.
#[derive(Clone, Debug, PartialEq)]
pub struct SafetyViolation {
    pub measure: SafetyMeasure,
    /// The node on which the breach was found; `None` if it concerns the whole service.
    pub node: Option<String>,
    /// The workload that found the breach, in an experiment with several. Storing the violation sets it.
    pub workload: Option<String>,
    /// The number of writes, values, answers, keys, rows or nodes that are affected.
    pub count: u64,
    /// Examples of the affected values. The first [`MAX_SAMPLE_VALUES`](Self::MAX_SAMPLE_VALUES) are stored.
    pub sample: Vec<String>,
    /// When the affected operations took place, if that is known.
    pub window: Option<MeasuredTimeWindow>,
    /// What else a reader needs to know, such as the last output of a failed command.
    pub detail: Option<String>,
}

impl SafetyViolation {
    /// The most sample values that are stored for one violation.
    pub const MAX_SAMPLE_VALUES: usize = 10;

    /// Makes a violation of the whole service, with no sample, window or detail.
    pub fn new(measure: SafetyMeasure, count: u64) -> Self {
        Self { measure, node: None, workload: None, count, sample: Vec::new(), window: None, detail: None }
    }
}
