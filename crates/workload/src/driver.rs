//! The interface between the load generator and the client of one protocol.

use crate::check_keys::{ConsistencyCheckKeys, WorkloadOperationFamily};
use crate::common_keys::CommonWorkloadKeys;
use crate::control::WorkloadControl;
use anyhow::{Result, bail};
use clients::ServerEndpoint;
use node::NodeAgentClient;
use results::service::{
    ConsistencyLevel, ExperimentRecorderHandle, OperationAction, SafetyMeasure, SafetyViolation, TransactionStep,
};
use spec::layout::ExperimentHostList;
use std::cell::Cell;
use std::net::SocketAddr;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};
use tls::TlsClient;

/// The balance with which each account of the bank check is opened.
pub const OPENING_BALANCE: i64 = 100;
/// How many operations are due at once by default if they are meant to overlap.
pub const OVERLAPPING_BURST: u32 = 8;

/// What every workload driver is given: the keys common to all workloads, the hosts, and the run's shared state.
#[derive(Clone)]
pub struct WorkloadDriverContext {
    /// The NAME of `[workloads.NAME]`, or `None` for `[workload]`.
    pub name: Option<String>,
    /// What is added to the names of the workload's tables and keys, so that several workloads can share a server.
    pub data_suffix: String,
    pub keys: CommonWorkloadKeys,
    pub checks: ConsistencyCheckKeys,
    /// The port that the targets listen on.
    pub port: u16,
    pub tls: Option<Rc<TlsClient>>,
    pub mix: WorkloadOperationFamily,
    /// A number added to every set member, key and account that is sent. External nodes outlive a run, and this keeps a
    /// run's data apart from that of earlier runs.
    pub key_offset: Rc<Cell<i64>>,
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

    /// The server on a node, as a client connects to it.
    pub fn server(&self, node: usize) -> ServerEndpoint<'_> {
        ServerEndpoint { address: self.address(node), host: self.node_name(node), tls: self.tls.as_deref() }
    }

    /// The value of the `Host` header in an HTTP request to a node.
    pub fn http_host(&self, node: usize) -> String {
        let server_name = self.tls.as_ref().and_then(|tls| tls.server_name.as_deref());
        format!("{}:{}", server_name.unwrap_or(self.node_name(node)), self.port)
    }

    /// The accounts of the bank check, as the service knows them. Another check has none.
    pub fn accounts(&self) -> Range<i64> {
        let count = if let WorkloadOperationFamily::BankTransfers { count } = self.mix { count.into() } else { 0 };
        self.key_offset.get()..self.key_offset.get() + count
    }

    /// The workload's current rate, in operations a second.
    pub fn rate(&self) -> f64 {
        self.control.rate(self.name.as_deref())
    }

    pub fn node_name(&self, node: usize) -> &str {
        &self.layout.hosts[node].name
    }
}

/// The service's answer to one operation of the workload.
#[derive(Debug, PartialEq)]
pub enum WorkloadOperationResult {
    Success,
    /// A read returned this value, or `None` if the register or the counter is empty.
    Value(Option<i64>),
    /// A transaction has committed; holds the list that each of its reads returned.
    Lists(Vec<Vec<i64>>),
    /// A read returned these accounts, as the service knows them, each with its balance.
    Balances(Vec<(i64, Option<i64>)>),
    /// A dequeue returned these messages, or none if the queue is empty.
    Messages(Vec<i64>),
    /// The service rightly changed nothing, because a compared value differed or the funds were too low.
    Declined,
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
        !matches!(self, Self::Rejected(_) | Self::Indeterminate(_) | Self::Wrong(_))
    }

    /// Turns any result but a success into an error with its description.
    pub fn require_success(self) -> Result<Self> {
        match self {
            Self::Rejected(reason) | Self::Indeterminate(reason) | Self::Wrong(reason) => bail!(reason),
            success => Ok(success),
        }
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

    /// How many different requests the workload makes in turn. A node must answer each of them at the end of the run.
    fn distinct_requests(&self) -> u64 {
        1
    }

    /// How many operations are due at the same moment, unless the file says so or the check needs more.
    fn burst_size(&self) -> u32 {
        1
    }

    /// How many requests one operation is made of. Its default timeout grows with that.
    fn requests_per_operation(&self) -> u32 {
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

    /// Runs the steps as one transaction, and returns [`WorkloadOperationResult::Lists`] if it commits.
    async fn transact(
        &self,
        _connection: &mut Self::Connection,
        _steps: &[TransactionStep],
    ) -> io::Result<WorkloadOperationResult> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The consistency level that the service claims for its transactions. It is asked for once the targets are prepared.
    fn claimed_consistency(&self) -> ConsistencyLevel {
        ConsistencyLevel::Serializable
    }

    /// For an operation of several requests: what users call its write, if the service has acknowledged that, whatever
    /// became of the later requests.
    fn acknowledged_write(&self, _action: OperationAction) -> Option<String> {
        None
    }

    /// Reads every member of the workload's set from one node, as text. A corrupted member may not be a number.
    async fn read_set(&self, _connection: &mut Self::Connection) -> Result<Vec<String>> {
        bail!("this workload keeps no set")
    }

    /// Checks the invariants of one node's data at the end of the run, if the workload has any.
    async fn check_invariants(&self, _connection: &mut Self::Connection, _node: usize) -> Result<()> {
        Ok(())
    }

    /// Sums up what the checks of invariants have found. `origin` is the start of the measured time.
    fn invariant_violations(&self, _origin: tokio::time::Instant) -> SafetyViolation {
        SafetyViolation::new(SafetyMeasure::Violations, 0)
    }

    /// Whether the data has invariants, which [`check_invariants`](Self::check_invariants) checks.
    fn has_invariants(&self) -> bool {
        false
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
