//! One run across several machines. Each has a stage of its own, with the nodes that are placed there.
//!
//! The controller has the workload and the results, and conducts the agents through its [`troupe`]. An [`agent`] starts,
//! watches and strikes its own nodes, and fires the [`rules`] that are about them alone. Whoever calls this has chosen
//! the machines, and provides a line to each and a [`Tunnel`] between them.

mod agent;
mod agent_handle;
mod agent_pool;
mod channel;
mod host_failures;
mod protocol;
mod trigger_placement;

pub use crate::file::hosts::{NodeRequirements, PlacementRequirements, RemoteHostsConfig};
pub use crate::supervisor::run_assignment;
pub use network::{FrameLossReport, FrameTunnel, SentFrameCount};
pub use protocol::AgentAssignment;
pub use spec::layout::CONTROLLER;

pub(crate) use agent::RemoteAgent;
pub(crate) use agent_pool::AgentPool;
pub(crate) use protocol::{AgentReport, RemoteAgentRequest};
pub(crate) use trigger_placement::trigger_machine;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

/// The machines of a run, as the controller has them.
pub struct DeployedAgents {
    pub agents: Vec<AgentConnection>,
    /// By the host's index in the layout.
    pub placement: Vec<usize>,
    /// The real ones, one way, by the machine that sends and then by the one that receives.
    pub delays: Vec<Vec<Duration>>,
    pub tunnel: Arc<dyn FrameTunnel>,
    /// For the results.
    pub notes: Vec<String>,
}

pub struct AgentConnection {
    pub machine: usize,
    pub name: String,
    pub socket: UnixStream,
    pub cores: f64,
    /// Available bytes.
    pub memory: u64,
}

/// What a stage is to the others.
pub(crate) enum MachineRole {
    Standalone,
    Controller(AgentPool),
    Agent(Box<RemoteAgent>),
}

impl MachineRole {
    pub fn tunnel(&self) -> Option<Arc<dyn FrameTunnel>> {
        match self {
            Self::Standalone => None,
            Self::Controller(pool) => Some(pool.tunnel.clone()),
            Self::Agent(agent) => Some(agent.tunnel.clone()),
        }
    }

    pub fn agent_pool(&self) -> Option<&AgentPool> {
        if let Self::Controller(pool) = self { Some(pool) } else { None }
    }
}
