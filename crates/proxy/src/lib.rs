//! A TCP and UDP proxy that injects faults into whole connections and into single messages.
//!
//! The `engine` moves bytes between sockets. On their way they pass through the `interceptor` crate, which applies
//! rules to messages, and then through a chain of `toxics`. Those two do no I/O: they are given bytes and the current
//! time. The `api` is Toxiproxy's, extended with rules.

#![forbid(unsafe_code)]

mod api;
mod engine;
mod server;
mod toxics;

pub use api::TOXIPROXY_VERSION;
pub use engine::{ProxyApiError, ProxyEngineHandle, ProxyRegistry, ProxySpec};
pub use interceptor::{
    MessageFaultAction, MessageMatchPatterns, MessageRuleSpec, PeerFilter, ProxyProtocol, ProxyRuleHitCounts,
    ProxyStreamDirection, ProxyTrafficStats,
};
pub use server::{ProxyApiServer, ProxyServerOptions};
pub use toxics::{ToxicConfig, ToxicKind};
