//! A proxy that injects faults into connections and into single messages.
//!
//! The [`engine`] moves bytes between sockets. On their way they pass a [`conversation`], in which [`codecs`] cut them
//! into messages for [`rules`] to strike, and then a chain of [`toxics`]. Those four do no I/O: they are handed bytes
//! and the time. The [`api`] is Toxiproxy's, with rules added.

#![forbid(unsafe_code)]

mod api;
mod codecs;
mod direction;
mod engine;
mod interceptor;
mod rules;
mod server;
mod toxics;

pub use codecs::ProxyProtocol;
pub use direction::StreamDirection;
pub use engine::{HttpApiError, ProxyEngineHandle, ProxyRegistry, ProxySpec, ProxyTrafficStats};
pub use rules::{MessageFaultAction, MessageMatchPatterns, MessageRuleSpec, RuleHitCounts};
pub use server::ProxyApiServer;
