//! The connection between the controller and a remote agent, and the messages that they exchange.

mod channel;
mod messages;

pub use channel::{AgentChannel, ChannelTrafficStats, ConnectionSilence};
pub use messages::{AgentAssignment, AgentReport, ApplyOrUndo, ClockReading, ControllerMessage, RemoteAgentRequest};
