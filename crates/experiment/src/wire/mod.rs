//! The connection between the controller and a remote agent, and the messages that they exchange.

mod channel;
mod messages;

pub use channel::{AgentChannel, ChannelTrafficStats, Silence};
pub use messages::{AgentAssignment, AgentReport, ClockReading, ControllerMessage, FaultStep, RemoteAgentRequest};
