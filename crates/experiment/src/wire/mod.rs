//! The connection between the controller and a remote agent, and the messages that they exchange.

mod channel;
mod messages;

pub use channel::{AgentChannelSilence, AgentChannelTrafficStats, RemoteAgentChannel};
pub use messages::{
    AgentAssignment, AgentClockReading, AgentToControllerMessage, ApplyOrUndo, ControllerMessage, RemoteAgentRequest,
};
