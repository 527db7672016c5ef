//! The messages between a node agent and its disk server. They travel as JSON lines.

use super::faults::FuseDiskFaultRule;
use super::watch::DiskWatchSpec;
use disk::LostNames;
use results::service::DiskOperationCount;
use serde::{Deserialize, Serialize};
use std::os::fd::RawFd;

/// The kinds of disk fault that may hit a node, which decide how its disk is mounted.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct DiskFaultRequirements {
    /// Whether faults may fail, delay or corrupt accesses. The kernel must then not cache writes or attributes.
    pub has_io_faults: bool,
    pub loses_power: bool,
    /// Whether a power loss may undo all the changes to directories that POSIX allows it to.
    pub loses_entries: bool,
}

/// Something that a fault or its trigger does to a node's disk.
#[derive(Clone, Serialize, Deserialize)]
pub enum DiskFaultCommand {
    /// Starts a disk fault, in place of any that the same firing started before.
    Activate {
        firing: u64,
        fault: FuseDiskFaultRule,
    },
    /// Ends the disk fault of a firing.
    Deactivate {
        firing: u64,
    },
    /// Drops what has not been synced. The node's processes must have ended.
    LosePower {
        /// The seed that decides which unsynced changes survive, or `None` if none does.
        tears: Option<u64>,
        lost_names: LostNames,
    },
    /// Empties the disk.
    Format,
    /// Holds the next operation that matches, until `Unwatch` with the same id.
    Watch {
        id: u64,
        spec: DiskWatchSpec,
    },
    Unwatch {
        id: u64,
    },
    /// Makes an operation that a watch holds fail. A killed process cannot end while it waits for its disk.
    AbortHeld,
    /// Begins to count the operations.
    StartCounting,
}

/// A node agent's request to its disk server.
#[derive(Serialize, Deserialize)]
pub enum DiskServerRequest {
    Execute(DiskFaultCommand),
    CountOperations,
    /// Opens `/dev/fuse` for a new mount.
    OpenFuse,
    /// Starts to answer the kernel, once the descriptor from `OpenFuse` has been mounted.
    ServeMount,
}

/// A disk server's message to its node agent.
#[derive(Serialize, Deserialize)]
pub enum DiskServerMessage {
    /// A command was carried out; holds its evidence, which may be empty.
    Executed(String),
    /// `/dev/fuse` is open; holds the descriptor's number in the server.
    FuseOpened(RawFd),
    Serving,
    Counted(Vec<DiskOperationCount>),
    /// The request failed, and the server goes on; holds the reason.
    Refused(String),
    /// The server cannot go on and is about to exit; holds the reason.
    Failed(String),
}
