//! The interface between the load generator and the client of one protocol.

use crate::common_keys::CommonWorkloadKeys;
use crate::control::WorkloadControl;
use anyhow::{Result, bail};
use node::NodeAgentClient;
use results::service::{ConsistencyCheckKind, ExperimentRecorderHandle, OperationAction};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use spec::{ValidationResult, require};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

const DEFAULT_REGISTERS: u32 = 4;

/// The consistency check that a workload's operations are made for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkloadCheckKind {
    /// Values are added to a set, and each acknowledged one must be there at the end.
    Set,
    /// Registers are read and written, and their history must be linearizable.
    Register,
    /// Only requests are made, and the client judges each answer. This is for the `command` workload.
    None,
}

/// The operations that the load generator sends.
#[derive(Clone, Copy, PartialEq)]
pub enum WorkloadOperationFamily {
    /// Independent requests, each judged by its own answer.
    Requests,
    /// Additions of distinct numbers to a set, which is read back after the run.
    SetAdditions,
    /// Reads and writes, in equal shares, on `count` registers.
    Registers { count: u32 },
}

impl WorkloadOperationFamily {
    /// The mix that a workload's keys `check` and `keys` ask for.
    pub fn from_keys(check: Option<WorkloadCheckKind>, keys: Option<u32>) -> Self {
        match check.unwrap_or(WorkloadCheckKind::Set) {
            WorkloadCheckKind::Set => Self::SetAdditions,
            WorkloadCheckKind::Register => Self::Registers { count: keys.unwrap_or(DEFAULT_REGISTERS) },
            WorkloadCheckKind::None => Self::Requests,
        }
    }

    /// The check that is applied to a history of these operations.
    pub fn consistency_check(self) -> Option<ConsistencyCheckKind> {
        match self {
            Self::Requests => None,
            Self::SetAdditions => Some(ConsistencyCheckKind::Set),
            Self::Registers { .. } => Some(ConsistencyCheckKind::Register),
        }
    }
}

/// Checks a workload's key `keys`, which is the number of registers or of stored values.
pub fn validate_key_count(keys: Option<u32>) -> ValidationResult {
    require(keys != Some(0), "workload/keys", "keys is from 1")
}

/// Checks the keys `check` and `keys` of a workload on a data store, which always has a consistency check.
pub fn validate_store_keys(check: Option<WorkloadCheckKind>, keys: Option<u32>) -> ValidationResult {
    validate_key_count(keys)?;
    require(check != Some(WorkloadCheckKind::None), "workload/check", "this workload's check is set or register")
}

/// What every workload driver is given: the keys common to all workloads, the hosts, and the run's shared state.
#[derive(Clone)]
pub struct WorkloadDriverContext {
    pub keys: CommonWorkloadKeys,
    /// The port that the targets listen on.
    pub port: u16,
    pub mix: WorkloadOperationFamily,
    pub layout: ExperimentHostList,
    /// The node agent of the workload's own host, which starts the user's client programs.
    pub host: NodeAgentClient,
    pub seed: u64,
    pub control: Arc<WorkloadControl>,
    pub recorder: ExperimentRecorderHandle,
}

impl WorkloadDriverContext {
    /// The address at which the workload reaches a node. It is the floating address, if the file gives one.
    pub fn address(&self, node: usize) -> SocketAddr {
        (self.keys.address.unwrap_or(self.layout.hosts[node].address), self.port).into()
    }

    pub fn node_name(&self, node: usize) -> &str {
        &self.layout.hosts[node].name
    }
}

/// The service's answer to one operation of the workload.
#[derive(Debug, PartialEq)]
pub enum WorkloadOperationResult {
    Success,
    /// A read returned this value, or `None` if the register is empty.
    Value(Option<i64>),
    /// The service returned an error that means that the operation did not happen.
    Rejected(String),
    /// The service returned an error that leaves open whether the operation happened.
    Indeterminate(String),
    /// The service answered with wrong data; holds a description of it.
    Wrong(String),
}

impl WorkloadOperationResult {
    /// The result of a read that found `text` in the register. Anything but a number is wrong data.
    pub fn from_register(text: Option<&str>) -> Self {
        let Some(text) = text else { return Self::Value(None) };
        match text.parse() {
            Ok(value) => Self::Value(Some(value)),
            Err(_) => Self::Wrong(format!("the register holds {text:?}")),
        }
    }

    /// Whether the operation succeeded with a well-formed answer.
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Success | Self::Value(_))
    }
}

/// An error in preparing the workload that retrying cannot fix.
#[derive(Debug)]
pub struct FatalWorkloadSetupError(pub String);

impl fmt::Display for FatalWorkloadSetupError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(output)
    }
}

/// A client of one protocol, through which the load generator performs operations.
///
/// Nodes are identified by their index among the hosts. The generator drops a connection after an I/O error on it, and
/// when it cancels a future that uses it.
pub trait WorkloadProtocolDriver: 'static {
    type Connection;
    /// The most connections to each node, unless the file sets `connections`.
    const DEFAULT_CONNECTIONS: usize = 512;
    /// The time limit of each attempt to prepare a node before the run, or to check its invariants after the run.
    const SETUP_TIMEOUT: Duration = Duration::from_secs(10);
    /// Whether nodes that are down get no operations. That suits a peer-to-peer system, whose users are on the nodes.
    const SKIPS_DOWN_NODES: bool = false;
    /// Whether the data has invariants, which [`violations`](Self::violations) checks.
    const HAS_INVARIANTS: bool = false;

    /// How many different requests the workload makes in turn. A node must answer each of them at the end of the run.
    fn distinct_requests(&self) -> u64 {
        1
    }

    /// How many operations are due at the same moment.
    fn burst_size(&self) -> usize {
        1
    }

    /// The operation with this sequence number, for a driver that has operations of its own, such as transactions.
    fn custom_action(&self, _number: u64) -> Option<OperationAction> {
        None
    }

    async fn connect(&self, node: usize) -> io::Result<Self::Connection>;

    /// Whether an idle connection is still open and can be used again.
    async fn is_usable(connection: &mut Self::Connection) -> bool;

    /// Sends one operation and waits for its answer.
    async fn perform(
        &self,
        connection: &mut Self::Connection,
        node: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult>;

    /// Reads every member of the workload's set from one node, as text. A corrupted member may not be a number.
    async fn read_set(&self, _connection: &mut Self::Connection) -> Result<Vec<String>> {
        bail!("this workload keeps no set")
    }

    /// Lists the invariants of the data, each with the number of rows that break it.
    async fn violations(&self, _connection: &mut Self::Connection) -> Result<Vec<(String, u64)>> {
        bail!("this workload's data has no invariants")
    }

    /// Prepares one target before the measured time, and may return a note for the results. It is retried until it
    /// succeeds on every target.
    async fn prepare(&self, connection: &mut Self::Connection, node: usize) -> Result<Option<String>>;

    /// Records what can be judged only once the last operation of the final phase has ended. `origin` is the start of
    /// the measured time.
    async fn conclude(&self, _origin: tokio::time::Instant) -> Result<()> {
        Ok(())
    }

    /// The node that receives an operation when it is the turn of `node`. A driver can redirect to a primary here.
    async fn route(&self, node: usize) -> io::Result<usize> {
        Ok(node)
    }

    /// Tells the driver that an operation on `node` did not succeed.
    fn on_failure(&self, _node: usize) {}

    /// Whether the node only tells clients where to go, and so has none of the workload's data.
    fn is_coordinator(&self, _node: usize) -> bool {
        false
    }

    /// The running targets that clients are sent to, such as the primary. Fails while the nodes have not settled that.
    async fn authoritative_nodes(&self, running: &[usize]) -> Result<Vec<usize>> {
        Ok(running.into())
    }
}
