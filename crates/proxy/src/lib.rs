//! A TCP and UDP proxy that injects faults into whole connections and into single messages.
//!
//! The `engine` moves bytes between sockets. On their way they pass through an `interceptor`, in which `codecs` split
//! them into messages for `rules` to select, and then through a chain of `toxics`. Those four modules do no I/O: they
//! are given bytes and the current time. The `api` is Toxiproxy's, extended with rules.

#![forbid(unsafe_code)]

mod api;
mod codecs;
mod direction;
mod engine;
mod interceptor;
mod message;
mod protocol;
mod rules;
mod server;
mod stats;
mod status_codes;
mod toxics;

pub use direction::ProxyStreamDirection;
pub use engine::{ProxyApiError, ProxyEngineHandle, ProxyRegistry, ProxySpec};
pub use protocol::ProxyProtocol;
pub use rules::{MessageFaultAction, MessageMatchPatterns, MessageRuleSpec, ProxyRuleHitCounts};
pub use server::ProxyApiServer;
pub use stats::ProxyTrafficStats;
