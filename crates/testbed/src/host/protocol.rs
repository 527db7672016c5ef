//! What the director and a host's keeper say to each other: one JSON value a line.

use super::{ClockChange, Mishap, Resource};
use crate::disk;
use campaign::live::{BitFlip, FailingCalls};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::net::{Ipv4Addr, SocketAddr};

#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// Its place among the `addresses` of all the hosts.
    pub index: usize,
    pub addresses: Vec<Ipv4Addr>,
    pub hosts_file: String,
    pub variables: Vec<(String, String)>,
    pub user: Option<String>,
    pub equipment: Equipment,
}

/// What a host needs for the faults that may hit it. One that needs nothing pays nothing.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Equipment {
    pub cgroup: bool,
    pub disk: Option<disk::Build>,
    pub clock: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first request.
    SetUp(Box<Identity>),
    /// Runs the node's command. It is up until all the processes that come of that have ended. A node that was
    /// there already is taken over, after its manager has started it if need be.
    Start(String),
    /// To all of those processes. The answer is how many there were.
    Signal(i32),
    /// For a node that was there already: its manager is not to start it again after the next signal.
    KeepDown,
    /// For such a node: the addresses that each host has of its own, whose traffic is to go through the switch.
    Route(Vec<Vec<IpNet>>),
    /// For such a node: a firing's command that has to be run if the run ends now, or with `None` no longer has to.
    Pledge(u64, Option<String>),
    /// Empties the node's directory.
    Wipe,
    Measure,
    /// These make a firing's change or, with `None`, take it back. The answer is the evidence.
    Limit(u64, Resource, Option<f64>),
    Clock(u64, Option<ClockChange>),
    Disk(disk::Order),
    /// Whether the device is to be there.
    Device(String, bool),
    /// Answered when the job has ended.
    Run(Job),
    /// Sends a signal to the job of an earlier request.
    End {
        request: u64,
        signal: i32,
    },
}

/// What is done on a host in a process of its own, beside the node.
#[derive(Clone, Serialize, Deserialize)]
pub enum Job {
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
    Flip(BitFlip, u64),
    FailCalls(FailingCalls, u64),
    Mishap(Mishap, u64),
    /// Undoes the mishap that had this seed.
    Mend(u64),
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
pub struct Usage {
    pub cpu_seconds: f64,
    pub memory: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Text(String),
    Usage(Usage),
    /// To `Start`, from a node that was there already.
    Addresses(Vec<IpNet>),
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Reply(u64, Result<Answer, String>),
    /// One or more whole lines.
    Log(String),
    /// The node is down. With the status of its command, as a shell would give it.
    Exited(i32),
    /// Somebody else has started it again. `Start` takes it over.
    Returned {
        was_kept_down: bool,
    },
}
