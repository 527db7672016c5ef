//! The controller's side of a run across several machines.

mod agent_handle;
mod host_failures;
mod pool;

pub use agent_handle::RemoteAgentConnection;
pub use pool::{DeployedAgents, RemoteAgentPool};
