//! The data that a service experiment records while it runs.

use super::final_state::{FinalStateRecord, VerifyCommandRecord};
use super::operation_data::{HistoryCheckParameters, OperationData};
use super::safety::SafetyViolation;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use strum::IntoStaticStr;

/// What became of one operation of the workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum OperationOutcome {
    /// The service answered correctly and in time.
    Ok,
    /// The operation is known not to have taken effect.
    Failed,
    /// The service gave a wrong answer.
    Wrong,
    /// The operation may or may not have taken effect, as after a timeout.
    Unknown,
}

impl OperationOutcome {
    /// Every outcome, in the order of the `summary` view's columns.
    pub const ALL: [Self; 4] = [Self::Ok, Self::Failed, Self::Wrong, Self::Unknown];

    /// The outcome's value in the `outcome` column.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How an operation went wrong, as its client sees it. These are the failure modes of the DBench benchmarks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum OperationFailureMode {
    /// The service gave a wrong answer.
    Wrong,
    /// The right answer came, but after the timeout.
    Late,
    /// The service acknowledged a write that is missing at the end of the run.
    Lost,
    /// The service or the connection reported an error.
    Error,
    /// The service never answered.
    NoAnswer,
}

impl OperationFailureMode {
    /// Every failure mode, in the order of the `phases` view's columns.
    pub const ALL: [Self; 5] = [Self::Wrong, Self::Late, Self::Lost, Self::Error, Self::NoAnswer];

    /// The failure mode's value in the `mode` column.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// What one operation of the workload asked the service to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationAction {
    /// A request that no consistency check follows; holds a number that tells the workload's requests apart.
    Request(u64),
    /// An operation that only one kind of workload has.
    Custom {
        name: &'static str,
        number: u64,
        /// For an operation that changes data, the value that must be found in the service at the end of the run.
        mark: Option<i64>,
    },
    /// Adds a new member to a set.
    Add(i64),
    /// Writes a value to a register. No two writes of a run have the same value.
    Write { key: i64, value: i64 },
    /// Reads a register. The value is `None` if the register was empty or the read failed.
    Read { key: i64, value: Option<i64> },
    /// Writes the new value `to` to a register if it holds `from`. `swapped` is false once the service has answered
    /// that it does not.
    Cas { key: i64, from: Option<i64>, to: i64, swapped: bool },
    /// A transaction on lists, whose steps are in [`OperationData::Steps`].
    Transaction { number: u64, writes: bool },
    /// Moves money between two accounts. The amount is 0 if the service answered that the funds were too low.
    Transfer { from: i64, to: i64, amount: i64 },
    /// Reads every account in one transaction. The answer is in [`OperationData::Balances`].
    ReadBalances,
    /// Adds to the counter.
    Increment(i64),
    /// Reads the counter. The count is `None` if the read failed.
    ReadCounter(Option<i64>),
    /// Sends a message to a queue. No two messages of a run have the same value.
    Enqueue { key: i64, value: i64 },
    /// Takes up to `limit` messages from a queue. The answer is in [`OperationData::Messages`].
    Dequeue { key: i64, limit: u32 },
}

impl OperationAction {
    /// Whether the operation changes nothing in the service, whatever its outcome.
    pub fn is_read_only(self) -> bool {
        matches!(
            self,
            Self::Read { .. }
                | Self::Custom { mark: None, .. }
                | Self::Transaction { writes: false, .. }
                | Self::ReadBalances
                | Self::ReadCounter(_)
        )
    }
}

/// The consistency check that is run on a workload's history after the experiment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ConsistencyCheckKind {
    /// Every acknowledged member must be in the set at the end.
    Set,
    /// The reads and writes of each register must be linearizable.
    Register,
    /// Transactions on lists must have no anomaly that the claimed consistency level forbids.
    Append,
    /// Every read of all accounts must show the same total.
    Bank,
    /// Every read of a counter must be a sum that the increments allow.
    Counter,
    /// Every acknowledged message must be delivered once, and in order.
    Queue,
}

/// One operation of the workload: a row of the `operations` view.
pub struct WorkloadOperationRow {
    /// When the operation was due, in seconds of measured time.
    pub start_s: f64,
    /// When the request was sent, in seconds of measured time; `None` if it never was.
    pub sent_s: Option<f64>,
    /// The time from when the operation was due until it ended.
    pub latency_ms: f64,
    /// The node to which the request was addressed.
    pub node: Option<Arc<str>>,
    pub outcome: OperationOutcome,
    pub mode: Option<OperationFailureMode>,
    pub action: OperationAction,
    pub data: OperationData,
    /// The error message, or what was wrong with the answer.
    pub detail: Option<String>,
}

/// An operation that was sent after the measured time: a row of the `final_operations` view. It is part of the history
/// that is checked, and of no other measure.
#[derive(Clone, Debug)]
pub struct FinalOperationRecord {
    pub sent_s: f64,
    /// When the answer came or the wait for it ended.
    pub ended_s: f64,
    pub node: String,
    pub outcome: OperationOutcome,
    pub action: OperationAction,
    pub data: OperationData,
    /// The error message, or what was wrong with the answer.
    pub detail: Option<String>,
}

/// What one firing of a fault did to one node: a row of the `faults` view.
#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceFaultRecord {
    /// The number of the firing, which the records of all the nodes that it hit share.
    pub id: u64,
    /// The index of this record among those of the same firing.
    pub hit: usize,
    /// The name that the experiment file gives the fault.
    pub name: Option<String>,
    pub kind: String,
    /// Whether this is a repair action, for which no downtime or recovery time is measured.
    pub corrective: bool,
    /// Whether the fault is not optional, so that the run cannot pass without it.
    pub required: bool,
    pub node: String,
    pub start_s: f64,
    /// When the fault was lifted; `None` while it lasts.
    pub end_s: Option<f64>,
    pub applied: bool,
    /// What shows that the fault took effect, or why it was not applied.
    pub evidence: Option<String>,
    /// What undoes the fault, in words such as "start the node", or `None` if it cannot be undone.
    pub undo: Option<String>,
}

/// A kind of file operation that changes what a disk holds, or makes it durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DiskOperationKind {
    Write,
    Sync,
    Rename,
    /// Makes a file shorter.
    Truncate,
    Remove,
}

impl DiskOperationKind {
    /// The operation's value in the `operation` column, and in a fault's `on_disk`.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How often a node has made one kind of operation on like files: a row of the `disk_operations` view.
#[derive(Clone, Serialize, Deserialize)]
pub struct DiskOperationCount {
    pub operation: DiskOperationKind,
    /// A glob for the files' paths within the node's directory.
    pub path: String,
    pub count: u64,
    /// When the first such operation was made, in seconds of measured time.
    pub first_s: f64,
}

/// A remote host that ran some of an experiment's nodes: a row of the `hosts` view.
pub struct RemoteHostRecord {
    pub name: String,
    /// The names of the nodes that ran on the host.
    pub nodes: String,
    pub cores: f64,
    /// The host's memory in bytes.
    pub memory: u64,
    /// The one-way network delay from the controller to the host.
    pub delay_ms: f64,
    /// How far the host's wall clock is ahead of the controller's.
    pub clock_offset_ms: Option<f64>,
    /// The uncertainty of the measured clock offset.
    pub clock_error_ms: Option<f64>,
    /// How much the host's clock gained on the controller's during the run.
    pub clock_drift_ms: Option<f64>,
    /// The number of control messages to and from the host during the measured time.
    pub control_messages: Option<u64>,
    /// The bytes of control messages to and from the host during the measured time.
    pub control_bytes: Option<u64>,
    /// All bytes exchanged with the host, including the start-up and what was fetched at the end.
    pub total_bytes: u64,
    /// When the host was last heard from, if contact with it was lost.
    pub lost_s: Option<f64>,
}

/// What is known about one variant of a service experiment before it starts.
pub struct ServiceRunMetadata<'a> {
    pub variant: &'a str,
    pub name: &'a str,
    pub seed: u64,
    /// The text of the experiment file.
    pub experiment: &'a str,
    /// The values of the experiment's variables, as JSON.
    pub vars: String,
    /// The planned length of the measured time.
    pub duration_s: f64,
    /// The check of `[workload]`. Each of several workloads is added with its own.
    pub check: Option<ConsistencyCheckKind>,
    /// The name, group, site and address of each node.
    pub nodes: Vec<(&'a str, &'a str, Option<&'a str>, String)>,
}

/// What a note does to the verdict on its run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NoteEffect {
    /// The note fails the run, whatever its expectations are.
    Fails,
    /// The note says that a node could not start again, which fails the run.
    CannotRestart,
    /// The note says what went wrong with a required fault. It fails the run, unless none of the required faults was
    /// applied. The run has then tested nothing, and is inconclusive.
    FaultFailed,
    /// The note says why the run cannot pass, though it shows nothing wrong with the service.
    Inconclusive,
    /// The note is only a caveat for the reader.
    None,
}

impl NoteEffect {
    /// The effect's value in the `effect` column.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// One event or observation that a running service experiment writes to its results file.
pub enum ServiceEventRecord {
    Operation(WorkloadOperationRow),
    /// Requests that were recorded as successes, and whose answers have turned out to be wrong.
    AnswersFoundWrong {
        /// The node that answered, or `None` for whichever did.
        node: Option<String>,
        /// The numbers of the requests, as in [`OperationAction::Request`].
        requests: Vec<u64>,
        detail: String,
    },
    /// One reading of a sensor on a node. Its time counts from the run's first step.
    Sample {
        time_s: f64,
        node: Arc<str>,
        sensor: Arc<str>,
        value: Option<f64>,
    },
    /// One line of a node's output. Its time counts from the run's first step.
    Log {
        time_s: f64,
        node: Arc<str>,
        line: String,
    },
    /// The state of a fault on one node. It replaces any earlier record with the same `id` and `hit`.
    Fault(ServiceFaultRecord),
    /// A remark for the reader of the results, which may also decide the verdict.
    Note {
        text: String,
        effect: NoteEffect,
    },
    SafetyViolation(SafetyViolation),
    /// The measured time begins; holds the seconds since the run's first step.
    MeasurementStart(f64),
    /// The seconds of measured time that have passed so far.
    MeasuredSeconds(f64),
    /// How many operations the workload was too far behind to send, and whether it held its rate.
    WorkloadPace {
        unsent: u64,
        kept_up: bool,
    },
    /// The key and the value of each register that was not empty before the run.
    InitialRegisters(Vec<(i64, i64)>),
    CheckParameters(HistoryCheckParameters),
    FinalOperation(FinalOperationRecord),
    FinalState(FinalStateRecord),
    Verification(VerifyCommandRecord),
    /// What the checks of the data's invariants have found. Its count is 0 if they all held.
    Violations(SafetyViolation),
    RemoteHost(RemoteHostRecord),
    DiskOperations {
        node: Arc<str>,
        counted: DiskOperationCount,
    },
    /// The experiment has reached its planned end.
    Finished,
}
