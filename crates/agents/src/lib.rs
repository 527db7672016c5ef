//! Runs an experiment's nodes on other machines.
//!
//! Machines are known by number: this one, the controller, is 0, and those of `[hosts]` follow in their order. The
//! controller starts an [`agent`] on each through ssh. The control connection to each agent is carried over NATS, and
//! the nodes' Ethernet frames travel between machines through a UDP tunnel. What is said on the control connections
//! during a run is defined by the `experiment` crate.

#![forbid(unsafe_code)]

pub mod agent;
mod bridge;
mod deployment;
mod key;
mod nats;
mod placement;
mod poll;
mod protocol;
mod server;
mod ssh;
mod tunnel;

pub use deployment::{AgentDeployment, check_prerequisites, deploy};
