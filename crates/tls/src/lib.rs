//! The TLS settings that users give for a client or for the fault proxy, the rustls configurations that are built from
//! them, and the certificates that the proxy makes. It does no network I/O, so that blocking and asynchronous code can
//! share it.

#![forbid(unsafe_code)]

mod authority;
mod client;
mod pem;
mod settings;
mod terminator;
mod verifier;

pub use authority::CertificateAuthority;
pub use client::{TlsClient, TlsHandshakeRefusal};
pub use settings::{TlsClientKey, TlsClientSettings, TlsKey, TlsTerminationKey, TlsTerminationSettings};
pub use terminator::{CertificateFault, TlsTerminationContext, TlsTerminator};
