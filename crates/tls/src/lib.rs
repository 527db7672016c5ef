//! The TLS settings that users give for a client, and the rustls configuration that is built from them. It does no
//! network I/O, so that blocking and asynchronous clients can share it.

#![forbid(unsafe_code)]

mod client;
mod settings;
mod verifier;

pub use client::{TlsClient, TlsHandshakeRefusal};
pub use settings::{TlsClientKey, TlsClientSettings};
