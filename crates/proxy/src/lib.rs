//! A proxy that injects faults into connections and into single messages.
//!
//! The [`engine`] moves bytes between sockets. On their way they pass a [`conversation`], in which [`codecs`] cut them
//! into messages for [`rules`] to strike, and then a chain of [`toxics`]. Those four do no I/O: they are handed bytes
//! and the time. The [`api`] is Toxiproxy's, with rules added.

#![forbid(unsafe_code)]

mod api;
mod codecs;
mod conversation;
mod engine;
mod rules;
mod server;
mod toxics;
mod way;
pub mod web;

pub use codecs::Protocol;
pub use engine::{Engine, Proxies, ProxySpec, Refusal, Traffic};
pub use rules::{Action, Counts, Matching, RuleSpec};
pub use server::Server;
pub use way::Way;
