//! The protocol clients that the kinds of workload are built on. Each can use TLS.
//!
//! The HTTP and Redis clients are written here, not taken from a library, because a workload must see exactly when a
//! request was sent and what came back, must never retry, and must send as fast as a dedicated load tool.

#![forbid(unsafe_code)]

mod endpoint;
#[cfg(test)]
mod fuzzing;
pub mod http;
pub mod resp;
pub mod sql;
pub mod stream;

pub use endpoint::ServerEndpoint;
