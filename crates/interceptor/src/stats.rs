//! The traffic counters of a proxy.

use crate::direction::PerDirection;
use serde::Serialize;

/// Counters of the connections, messages and bytes that one proxy has handled.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ProxyTrafficStats {
    pub connections: u64,
    /// The number of clients for which the upstream server could not be reached.
    pub failed_dials: u64,
    /// The number of requests and replies that were parsed.
    pub messages: u64,
    /// The number of connections on which parsing failed, after which rules cannot affect that direction.
    pub unparsed_connections: u64,
    pub unparsed_bytes: u64,
    /// The number of datagrams that were lost although no fault asked for it.
    pub lost_datagrams: u64,
    /// The number of clients whose TLS handshake with the proxy was completed.
    pub tls_connections: u64,
    /// The number of connections that an error of TLS has ended although no fault asked for it.
    pub tls_failures: u64,
    #[serde(skip)]
    pub received: PerDirection<u64>,
    #[serde(skip)]
    pub sent: PerDirection<u64>,
}
