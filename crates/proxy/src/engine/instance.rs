//! One proxy: its settings, its listening socket and its faults.

use crate::toxics::ToxicConfig;
use interceptor::{MessageFaultRule, ProxyProtocol, ProxyTrafficStats};
use mio::net::{TcpListener, UdpSocket};
use rustc_hash::FxHashMap;
use std::net::SocketAddr;
use std::rc::Rc;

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
}

impl ProxySpec {
    pub fn is_udp(&self) -> bool {
        self.protocol == Some(ProxyProtocol::Datagram)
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
}
