//! The controller's side of a run across several machines.

mod agent_handle;
mod host_failures;
mod pool;

pub use agent_handle::AgentConnection;
pub use pool::{AgentPool, DeployedAgents};
