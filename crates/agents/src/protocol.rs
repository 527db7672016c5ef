//! What the controller and an agent say to each other before the run, in this order: one JSON value a line.
//!
//! A [`Welcome`] comes by ssh. Then, on the line, the agent says [`Hello`], is given the addresses of some others, and
//! answers with its round trips to them.

use super::key::SigningKey;
use super::nats::NatsConnectOptions;
use super::placement::MachineCapacity;
use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{Read, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct AgentBootstrapConfig {
    pub machine: usize,
    pub key: SigningKey,
    pub nats_options: NatsConnectOptions,
    /// The NATS server is at the other end of stdin and stdout.
    pub is_relayed: bool,
    pub port: Option<u16>,
}

#[derive(Serialize, Deserialize)]
pub struct AgentHello {
    pub capacity: MachineCapacity,
    /// That by which ssh reached it.
    pub address: Option<IpAddr>,
    pub port: u16,
}

pub fn send(mut output: impl Write, message: &impl Serialize) -> Result<()> {
    Ok(output.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Takes nothing beyond the line's end, which belongs to the next reader.
pub fn read_line(mut input: impl Read) -> Result<String> {
    let (mut line, mut byte) = (Vec::new(), [0]);
    while byte != *b"\n" {
        ensure!(input.read(&mut byte)? == 1, "the connection was closed");
        line.extend(byte);
    }
    Ok(String::from_utf8_lossy(&line).trim_end().into())
}

pub fn receive<T: DeserializeOwned>(input: impl Read) -> Result<T> {
    Ok(serde_json::from_str(&read_line(input)?)?)
}

/// Or closed.
pub fn is_readable(input: impl AsFd, timeout: Duration) -> bool {
    ppoll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], Some(timeout.into()), None) == Ok(1)
}
