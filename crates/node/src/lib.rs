//! The nodes of service experiments, and the hosts that they run on.
//!
//! A host is a set of mount, PID, network, UTS and IPC namespaces. Its first process is the node agent, which starts
//! the node and applies every fault to it. The experiment's runner sends it requests through a [`NodeAgentClient`].
//! An [`external`] node, such as a container that was running already, has an agent too.

#![forbid(unsafe_code)]

mod account;
mod agent;
mod attach;
mod child;
mod client;
mod clock;
mod data_location;
pub mod disk;
pub mod external;
mod fetch;
mod file_faults;
mod host_network;
mod host_resources;
mod jobs;
mod limits;
mod processes;
pub mod protocol;
mod resolver;
mod spawn;
mod stressors;
mod tracing;

pub use account::node_directory;
pub use attach::ExternalNodesGuard;
pub use child::{INTERNAL_ERROR_STATUS, describe_status};
pub use client::{DiskWatchHandle, NodeAgentClient, NodeAgentConnection, NodeJobHandle};
pub use clock::ClockChange;
pub use file_faults::{FileDamageSpec, FileFaultKind};
pub use host_network::ETH0_INDEX;
pub use host_resources::CgroupAndFuseHandles;
pub use limits::LimitedResource;
pub use processes::measure_process_tree;
pub use spawn::{HostSpawnOptions, SpawnedNodeAgent, spawn_hosts};
