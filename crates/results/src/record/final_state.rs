//! What a service experiment records in its final phase, once the faults have been lifted.

use serde::{Deserialize, Serialize};
use std::fmt;
use strum::IntoStaticStr;

/// A member of the workload's set, or the content of a register, as it was read from the service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StoredWorkloadValue {
    Number(i64),
    /// Anything that the workload cannot have written, as the service gave it.
    Text(String),
}

impl fmt::Display for StoredWorkloadValue {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => write!(output, "{number}"),
            Self::Text(text) => write!(output, "{text:?}"),
        }
    }
}

/// The workload's data on one node.
#[derive(Clone, Debug, PartialEq)]
pub enum NodeWorkloadData {
    /// The workload makes plain requests, and keeps no data.
    None,
    /// The members of the set, in order. A member that the node has twice is listed twice.
    Set(Vec<StoredWorkloadValue>),
    /// The key of each register with its content, which is `None` if it is empty.
    Registers(Vec<(i64, Option<StoredWorkloadValue>)>),
}

/// What the final phase found of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FinalNodeStatus {
    /// The node answered, and its data was read.
    Answered,
    /// The node took a write, but its data could not be read.
    Unreadable,
    /// The node should have answered, and did not.
    Unresponsive,
    /// A fault ended the node for good.
    Killed,
    /// The node ended by itself, and nothing started it again.
    Crashed,
    /// A fault took the node out of the service, and emptied its directory.
    Left,
}

/// A target of the workload, or any other node that is down at the end: a row of the `final_nodes` view.
#[derive(Clone, Debug)]
pub struct FinalNodeRecord {
    pub node: String,
    pub status: FinalNodeStatus,
    /// Whether the workload sends its operations to this node.
    pub is_target: bool,
    /// Whether the node may have some of the workload's data, whether or not that could be read.
    pub may_hold_data: bool,
    /// When the node went down, in seconds of measured time, if it is down.
    pub down_s: Option<f64>,
    /// When the node's data was read, in seconds of measured time, if it was.
    pub read_s: Option<f64>,
    pub data: NodeWorkloadData,
    /// The node's last error, or how it ended.
    pub detail: Option<String>,
}

/// The state in which the final phase left the service, because it had settled or because the time was up.
#[derive(Clone, Debug, Default)]
pub struct FinalStateRecord {
    pub nodes: Vec<FinalNodeRecord>,
    /// Whether each target should hold all the data, if the experiment file says so or denies it.
    pub replicated: Option<bool>,
    /// How long the service was given to settle.
    pub settle_s: f64,
    /// The last error of a write, if no target would take one.
    pub write_error: Option<String>,
    /// Why it is not clear which nodes speak for the service, as when two claim to be the primary.
    pub role_error: Option<String>,
}

/// How one of the user's `verify` commands ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum VerifyCommandOutcome {
    Passed,
    Failed,
    /// The command could not be run, or did not end in time.
    Unfinished,
}

/// One run of a `verify` command on one host: a row of the `verifications` view.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VerifyCommandRecord {
    pub node: String,
    pub outcome: VerifyCommandOutcome,
    /// How the command ended, such as `exit 1`.
    pub ending: String,
    /// The end of what the command printed.
    pub output: String,
}
