//! What the controller and an agent say to each other before the run, as JSON lines.
//!
//! First an [`RemoteAgentBootstrapConfig`] arrives through ssh. Then, on the control connection, the agent sends an
//! [`RemoteAgentHello`], gets the addresses of some other agents, and answers with its round-trip times to them.

use crate::key::AgentMessageAuthKey;
use crate::nats::NatsConnectOptions;
use crate::placement::AgentMachineCapacity;
use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::net::IpAddr;
use std::time::Duration;

/// How long the controller waits for an answer from an agent or from its NATS server, before the run.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// The controller's first message to an agent, which says how to reach the controller.
#[derive(Serialize, Deserialize)]
pub struct RemoteAgentBootstrapConfig {
    /// The number of the agent's machine.
    pub machine: usize,
    pub key: AgentMessageAuthKey,
    pub nats_options: NatsConnectOptions,
    /// Whether the NATS server is reached through ssh, at the other end of the agent's stdin and stdout.
    pub is_relayed: bool,
    /// The UDP port for the tunnel, or `None` for any free one.
    pub port: Option<u16>,
}

/// An agent's first message to the controller, which describes the agent's machine.
#[derive(Serialize, Deserialize)]
pub struct RemoteAgentHello {
    pub capacity: AgentMachineCapacity,
    /// The address at which ssh reached the machine.
    pub address: Option<IpAddr>,
    /// The UDP port of the agent's tunnel.
    pub port: u16,
}

/// Waits for a message that must come. It reads nothing past that line, since the rest belongs to the next reader.
pub fn receive<T: DeserializeOwned>(input: impl Read) -> Result<T> {
    channel::receive_unbuffered(input)?.context("the connection was closed")
}
