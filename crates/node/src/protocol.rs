//! What the director and a host's keeper say to each other: one JSON value a line.

use super::{ClockChange, FileFault, LimitedResource};
use crate::disk;
use ipnet::IpNet;
use models::live::{LiveBitFlip, LiveSyscallFault};
use serde::{Deserialize, Serialize};
use std::net::{Ipv4Addr, SocketAddr};

#[derive(Serialize, Deserialize)]
pub struct NodeAgentConfig {
    pub name: String,
    /// Its place among the `addresses` of all the hosts.
    pub index: usize,
    pub addresses: Vec<Ipv4Addr>,
    pub hosts_file: String,
    pub variables: Vec<(String, String)>,
    pub user: Option<String>,
    pub features: NodeFeatures,
}

/// What a host needs for the faults that may hit it. One that needs nothing pays nothing.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct NodeFeatures {
    pub cgroup: bool,
    pub disk: Option<disk::DiskFeatures>,
    pub clock: bool,
}

#[derive(Serialize, Deserialize)]
pub enum NodeAgentRequest {
    /// The first request.
    SetUp(Box<NodeAgentConfig>),
    /// Runs the node's command. It is up until all the processes that come of that have ended. A node that was
    /// there already is taken over, after its manager has started it if need be.
    Start(String),
    /// To all of those processes. The answer is how many there were.
    Signal(i32),
    /// For a node that was there already: its manager is not to start it again after the next signal.
    KeepDown,
    /// For such a node: the addresses that each host has of its own, whose traffic is to go through the switch.
    UpdateRoutes(Vec<Vec<IpNet>>),
    /// For such a node: a firing's command that has to be run if the run ends now, or with `None` no longer has to.
    JournalUndoCommand(u64, Option<String>),
    /// Empties the node's directory.
    Wipe,
    MeasureUsage,
    /// These make a firing's change or, with `None`, take it back. The answer is the evidence.
    Limit(u64, LimitedResource, Option<f64>),
    Clock(u64, Option<ClockChange>),
    Disk(disk::DiskCommand),
    /// Whether the device is to be there.
    SetDevicePresent(String, bool),
    /// Answered when the job has ended.
    Run(NodeJob),
    /// Sends a signal to the job of an earlier request.
    SignalJob {
        request: u64,
        signal: i32,
    },
}

/// What is done on a host in a process of its own, beside the node.
#[derive(Clone, Serialize, Deserialize)]
pub enum NodeJob {
    /// Its stdout is the answer.
    Shell(String),
    /// Its output goes to the log.
    LoggedShell(String),
    /// Its stdin and stdout are a connection to a port of the host's loopback.
    Client {
        command: String,
        port: u16,
        variables: Vec<(String, String)>,
    },
    /// Ends once the address takes a connection.
    AwaitPort(SocketAddr),
    /// The body of an HTTP answer.
    Fetch {
        address: SocketAddr,
        path: String,
    },
    /// With a seed.
    Flip(LiveBitFlip, u64),
    FailCalls(LiveSyscallFault, u64),
    #[serde(rename = "Mishap")]
    FileFault(FileFault, u64),
    /// Undoes the mishap that had this seed.
    #[serde(rename = "Mend")]
    UndoFileFault(u64),
    /// Keeps so many threads busy in the node's cgroup.
    Spin(usize),
    /// Takes so many bytes a second there, until the kernel kills something.
    Leak(f64),
    /// The same at once, whatever the limit.
    ExhaustMemory,
    /// Fails if the node writes only to files outside its directory.
    CheckDisk,
    /// Makes the node's directory outlast a power loss.
    Sync,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct NodeResourceUsage {
    pub cpu_seconds: f64,
    pub memory: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

#[derive(Serialize, Deserialize)]
pub enum NodeAgentResponse {
    Text(String),
    Usage(NodeResourceUsage),
    /// To `Start`, from a node that was there already.
    Addresses(Vec<IpNet>),
}

#[derive(Serialize, Deserialize)]
pub enum NodeAgentEvent {
    Reply(u64, Result<NodeAgentResponse, String>),
    /// One or more whole lines.
    Log(String),
    /// The node is down. With the status of its command, as a shell would give it.
    Exited(i32),
    /// Somebody else has started it again. `Start` takes it over.
    Restarted {
        was_kept_down: bool,
    },
}
