//! One proxy: its settings, its listening socket and its faults.

use crate::toxics::ToxicConfig;
use interceptor::{MessageFaultRule, ProxyProtocol, ProxyStreamDirection, ProxyTrafficStats};
use mio::net::{TcpListener, UdpSocket};
use rustc_hash::FxHashMap;
use std::io::Write;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use tls::TlsTerminator;

/// The settings of one proxy: where it listens, where it forwards to, and which protocol it parses.
#[derive(Clone, PartialEq)]
pub struct ProxySpec {
    pub name: String,
    /// The address to listen on. Once the socket is bound, port 0 is replaced by the port that the kernel chose.
    pub listen: SocketAddr,
    pub upstream: String,
    /// The protocol whose messages rules can match, or `None` for plain TCP. `Datagram` makes this a UDP proxy.
    pub protocol: Option<ProxyProtocol>,
    /// Whether the server sees each client's own address as the source. This needs `CAP_NET_ADMIN`, and a route that
    /// brings the replies back to the proxy.
    pub is_transparent: bool,
    /// How the proxy ends its clients' TLS. Without it, TLS passes through like any other bytes.
    pub tls: Option<Arc<TlsTerminator>>,
    /// Whether the proxy prints on stderr why TLS has failed.
    pub prints_tls_errors: bool,
}

impl ProxySpec {
    pub fn is_udp(&self) -> bool {
        self.protocol == Some(ProxyProtocol::Datagram)
    }

    /// Returns the upstream's name or address, without its port.
    pub fn upstream_host(&self) -> &str {
        let host = self.upstream.rsplit_once(':').map_or(&*self.upstream, |(host, _)| host).trim_matches(['[', ']']);
        if host.is_empty() { "localhost" } else { host }
    }
}

/// The socket on which a proxy accepts its clients.
pub enum ProxyListenSocket {
    Tcp(TcpListener),
    Udp(UdpSocket),
}

/// One running proxy, with its settings, listening socket, toxics, rules and counters.
pub struct ProxyInstance {
    pub spec: ProxySpec,
    pub seed: u64,
    /// The listening socket, or `None` while the proxy is disabled.
    pub listener: Option<ProxyListenSocket>,
    pub toxics: Vec<ToxicConfig>,
    pub rules: Vec<Rc<MessageFaultRule>>,
    pub traffic: ProxyTrafficStats,
    /// The key of each UDP client's link, by the client's address.
    pub sessions: FxHashMap<SocketAddr, usize>,
    /// The reason for the latest of the failures that `traffic.tls_failures` counts.
    pub tls_error: Option<String>,
}

impl ProxyInstance {
    /// Records that TLS has ended a connection although no fault asked for it.
    pub fn record_tls_failure(&mut self, reason: String) {
        self.traffic.tls_failures += 1;
        if self.spec.prints_tls_errors && self.tls_error.as_ref() != Some(&reason) {
            // A closed stderr is no reason to stop the proxy.
            let _ = writeln!(std::io::stderr(), "faultload: proxy {:?}: {reason}", self.spec.name);
        }
        self.tls_error = Some(reason);
    }

    /// Records a failure of TLS if that is the cause of an error on the socket that is read in this direction.
    pub fn record_if_tls_failure(&mut self, direction: ProxyStreamDirection, error: &std::io::Error) {
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        let Some((cause, terminator)) = cause.zip(self.spec.tls.as_ref()) else { return };
        self.record_tls_failure(match direction {
            ProxyStreamDirection::In => terminator.explain_client_error(cause),
            ProxyStreamDirection::Out => TlsTerminator::explain_upstream_error(cause),
        });
    }
}
