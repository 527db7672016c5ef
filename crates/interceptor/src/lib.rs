//! Injects faults into the single messages of a connection, for the fault proxy.
//!
//! The `codecs` split bytes into messages, `rules` select among them, and the `interceptor` applies each rule's action.
//! None of them does I/O: they are given bytes and the current time.

#![forbid(unsafe_code)]

mod codecs;
mod direction;
mod interceptor;
mod message;
mod peers;
mod protocol;
mod rules;
mod stats;
mod status_codes;

pub use codecs::{CodecOutputBuffers, MAX_BUFFERED_BYTES, TlsStart, split_datagrams, wrap_datagram};
pub use direction::{PerDirection, ProxyStreamDirection};
pub use interceptor::{InterceptorContext, MessageInterceptor};
pub use peers::PeerFilter;
pub use protocol::ProxyProtocol;
pub use rules::{MessageFaultAction, MessageFaultRule, MessageMatchPatterns, MessageRuleSpec, ProxyRuleHitCounts};
pub use stats::ProxyTrafficStats;
