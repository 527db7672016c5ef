//! The messages between the experiment's runner and a node agent. They travel as JSON lines.
//!
//! A *firing* is one occurrence of a fault. Its number ties the request that undoes a change to the one that made it.

pub use crate::processes::NodeResourceUsage;

use crate::clock::ClockChange;
use crate::disk::{DiskFaultCommand, DiskFaultRequirements, DiskWatchSpec};
use crate::file_faults::FileDamageSpec;
use crate::limits::LimitedResource;
use dns::DnsFaultRule;
use ipnet::IpNet;
use models::live::{LiveBitFlip, LiveSyscallFault};
use results::service::DiskOperationCount;
use serde::{Deserialize, Serialize};
use std::net::{Ipv4Addr, SocketAddr};

/// The longest line of a node's log that is sure to arrive whole. A longer one is passed on in pieces, each longer than this but the last.
pub const MAX_WHOLE_LOG_LINE_BYTES: usize = 1 << 20;

/// Where a host has the content of [`NodeAgentConfig::trust_bundle`].
pub const TRUST_BUNDLE_PATH: &str = "/run/faultload-ca.pem";

/// What a node agent needs to know to set up its host.
#[derive(Serialize, Deserialize)]
pub struct NodeAgentConfig {
    pub name: String,
    /// The index of this host in `addresses`.
    pub index: usize,
    /// The address of every host of the experiment.
    pub addresses: Vec<Ipv4Addr>,
    /// The names and addresses that the host's DNS server knows, if it has one.
    pub dns_names: Vec<(String, Ipv4Addr)>,
    /// The content of the host's `/etc/hosts`.
    pub hosts_file: String,
    /// The authorities that the host's programs are to trust, in PEM format, if a fault proxy has one of its own.
    pub trust_bundle: Option<String>,
    /// The environment variables that every command on the host gets.
    pub variables: Vec<(String, String)>,
    /// The user that commands run as, if that is not the user who runs faultload.
    pub user: Option<String>,
    pub features: NodeFaultSupportConfig,
}

/// The optional parts of a host. Each is set up only if a fault may need it, since each slows the node down.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct NodeFaultSupportConfig {
    /// Whether the node runs in a cgroup of its own, for resource faults.
    pub cgroup: bool,
    /// The features of the node's FUSE disk, if disk faults call for one.
    pub disk: Option<DiskFaultRequirements>,
    /// Whether the node's processes are traced and given a clock that faults can skew.
    pub clock: bool,
    /// Whether the node's lookups of names go to a DNS server of its own.
    pub dns: bool,
}

/// A request to a node agent, with the id that its reply will carry.
#[derive(Serialize, Deserialize)]
pub(crate) struct NodeAgentRequestWithId {
    pub id: u64,
    pub request: NodeAgentRequest,
}

/// Something that the runner asks a node agent to do. The method of [`crate::NodeAgentClient`] that sends each
/// request says what it does.
#[derive(Serialize, Deserialize)]
pub(crate) enum NodeAgentRequest {
    SetUp(Box<NodeAgentConfig>),
    Start(String),
    Signal(i32),
    KeepDown,
    UpdateRoutes(Vec<Vec<IpNet>>),
    SetUndoCommand { firing: u64, command: Option<String> },
    Wipe,
    MeasureUsage,
    SetLimit { firing: u64, resource: LimitedResource, value: Option<f64> },
    SetClock { firing: u64, change: Option<ClockChange> },
    SetDnsRule { firing: u64, rule: Option<DnsFaultRule> },
    Disk(DiskFaultCommand),
    WatchDisk(DiskWatchSpec),
    CountDiskOperations,
    SetDevice { path: String, is_present: bool },
    Run(NodeAgentJob),
    RunCheck(String),
    AttachTracer { job_id: u64 },
    SignalJob { job_id: u64, signal: i32 },
}

/// Work that a node agent does on its host in a child process, beside the node. Each job returns text or fails.
#[derive(Clone, Serialize, Deserialize)]
pub enum NodeAgentJob {
    /// Runs a shell command and returns its stdout.
    Shell(String),
    /// Runs a fault's shell command and returns its stdout. On a host that the experiment has made, the processes that
    /// the command leaves running then belong to the node.
    FaultCommand(String),
    /// Runs a shell command whose output goes to the node's log.
    LoggedShell(String),
    /// Runs a workload's shell command, with its stdin and stdout connected to a port on the host's loopback.
    Client { command: String, port: u16, variables: Vec<(String, String)> },
    /// Waits until the address accepts a TCP connection.
    AwaitPort(SocketAddr),
    /// Makes an HTTP GET request and returns the body of the response.
    Fetch { address: SocketAddr, path: String },
    /// Flips bits in the registers or the memory of one of the node's running processes.
    FlipBits { flip: LiveBitFlip, seed: u64 },
    /// Makes the node's system calls fail from when the job is attached until it is stopped, through restarts too.
    FailSyscalls { fault: LiveSyscallFault, seed: u64 },
    /// Deletes or damages files on the host.
    InjectFileFault { fault: FileDamageSpec, seed: u64 },
    /// Restores the files of the temporary file fault that was injected with this seed.
    RevertFileFault { seed: u64 },
    /// Keeps threads busy in the node's cgroup until the job is stopped.
    BurnCpu { threads: usize },
    /// Allocates memory in the node's cgroup until the job is stopped or the OOM killer ends a process.
    LeakMemory { bytes_per_second: f64 },
    /// Makes the OOM killer end one of the node's processes at once, whatever its memory limit is.
    ExhaustMemory,
    /// Fails if the node writes only to files outside its directory, where disk faults would miss them.
    CheckDisk,
    /// Syncs all of the node's directory, so that it survives a power loss.
    Sync,
}

impl NodeAgentJob {
    /// Whether the job competes with the node inside the node's cgroup for as long as it runs.
    pub fn is_stressor(&self) -> bool {
        matches!(self, Self::BurnCpu { .. } | Self::LeakMemory { .. })
    }
}

/// How a shell command ended, whether or not it succeeded.
#[derive(Serialize, Deserialize)]
pub struct ShellCommandResult {
    /// The exit status, as a shell would give it.
    pub status: i32,
    /// The end of the command's stdout, followed by the end of its stderr.
    pub output: String,
}

/// A node agent's answer to a request that succeeded.
#[derive(Serialize, Deserialize)]
pub(crate) enum NodeAgentResponse {
    Done,
    /// The evidence of a fault, or the output of a job.
    Text(String),
    Signalled {
        processes: usize,
    },
    Usage(NodeResourceUsage),
    DiskOperations(Vec<DiskOperationCount>),
    Checked(ShellCommandResult),
    Attached(ExternalNodeStart),
}

/// What the agent of an external node has found when it attached to the node.
#[derive(Serialize, Deserialize)]
pub struct ExternalNodeStart {
    /// The addresses that the node has in its own networks.
    pub addresses: Vec<IpNet>,
    /// The seconds for which the node's main process had been running by then.
    pub uptime_s: f64,
}

/// Something that happened to a node, which its agent reports without being asked.
#[derive(Serialize, Deserialize)]
pub enum NodeAgentEvent {
    /// The node wrote one or more whole lines to its log.
    Log(String),
    /// The node is down; holds the exit status of its command, as a shell would give it.
    Exited(i32),
    /// Somebody else has started an external node again. A request to start it attaches to the new process.
    Restarted { was_kept_down: bool },
}

/// Any message that a node agent sends to the runner.
#[derive(Serialize, Deserialize)]
pub(crate) enum NodeAgentMessage {
    Reply {
        id: u64,
        result: Result<NodeAgentResponse, String>,
    },
    Event(NodeAgentEvent),
    /// The agent cannot go on and is about to exit; holds the reason.
    Failed(String),
}
