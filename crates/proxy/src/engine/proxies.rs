//! The operations on proxies: creating, changing and deleting them, and editing their toxics and rules.

use super::{EventLoopResources, listener_token, tcp};
use crate::codecs::ProxyProtocol;
use crate::direction::PerDirection;
use crate::rules::{MessageFaultRule, MessageRuleSpec, RuleHitCounts};
use crate::toxics::ToxicConfig;
use mio::Interest;
use mio::net::{TcpListener, UdpSocket};
use rng::derive_seed;
use rustc_hash::FxHashMap;
use serde::Serialize;
use slab::Slab;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

/// Why something was not done, with the status that Toxiproxy gives.
#[derive(Debug)]
pub struct HttpApiError {
    pub status: u16,
    pub text: String,
}

impl HttpApiError {
    pub fn new(status: u16, text: impl fmt::Display) -> Self {
        Self { status, text: format!("{text:#}") }
    }
}

impl fmt::Display for HttpApiError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.text.fmt(output)
    }
}

impl std::error::Error for HttpApiError {}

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
    #[serde(skip)]
    pub(crate) received: PerDirection<u64>,
    #[serde(skip)]
    pub(crate) sent: PerDirection<u64>,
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

/// All proxies of an engine, with their open connections. A method that changes a proxy has applied the change to those
/// connections by the time it returns.
pub struct ProxyRegistry {
    pub(super) entries: Slab<ProxyInstance>,
    pub(super) links: Slab<super::links::ProxyClientLink>,
    pub(super) resources: EventLoopResources,
    pub(super) seed: u64,
}

/// Opens a proxy's listening socket, and returns it with the address that it was bound to.
fn bind(spec: &ProxySpec) -> io::Result<(ProxyListenSocket, SocketAddr)> {
    if spec.is_udp() {
        let socket = UdpSocket::bind(spec.listen)?;
        return socket.local_addr().map(|address| (ProxyListenSocket::Udp(socket), address));
    }
    let socket = tcp::socket_for(spec.listen)?;
    socket.set_reuse_address(true)?;
    socket.bind(&spec.listen.into())?;
    socket.listen(i32::MAX)?;
    let listener = TcpListener::from_std(socket.into());
    listener.local_addr().map(|address| (ProxyListenSocket::Tcp(listener), address))
}

impl ProxyRegistry {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &ProxyInstance> {
        self.entries.iter().map(|(_, proxy)| proxy)
    }

    fn find_key(&self, name: &str) -> Result<usize, HttpApiError> {
        let found = self.entries.iter().find(|(_, proxy)| proxy.spec.name == name);
        found.map(|(key, _)| key).ok_or(HttpApiError::new(404, "proxy not found"))
    }

    pub(crate) fn get(&self, name: &str) -> Result<&ProxyInstance, HttpApiError> {
        Ok(&self.entries[self.find_key(name)?])
    }

    /// Returns the traffic counters of the named proxy.
    pub fn traffic(&self, name: &str) -> Result<ProxyTrafficStats, HttpApiError> {
        Ok(self.get(name)?.traffic)
    }

    /// Adds a proxy, which starts to listen at once if it is enabled.
    pub fn create(&mut self, spec: ProxySpec, is_enabled: bool) -> Result<(), HttpApiError> {
        if self.find_key(&spec.name).is_ok() {
            return Err(HttpApiError::new(409, "proxy already exists"));
        }
        let (seed, (toxics, rules, traffic, sessions)) = (derive_seed(self.seed, &spec.name), Default::default());
        let key = self.entries.insert(ProxyInstance { spec, seed, listener: None, toxics, rules, traffic, sessions });
        if is_enabled {
            self.start_listening(key).inspect_err(|_| drop(self.entries.remove(key)))?;
        }
        Ok(())
    }

    /// Replaces a proxy's settings. Changing them, or disabling the proxy, closes its connections.
    pub(crate) fn update(&mut self, spec: ProxySpec, is_enabled: bool) -> Result<(), HttpApiError> {
        let key = self.find_key(&spec.name)?;
        if self.entries[key].spec != spec || !is_enabled {
            self.stop_listening(key);
        }
        self.entries[key].spec = spec;
        if is_enabled { self.start_listening(key) } else { Ok(()) }
    }

    pub(crate) fn delete(&mut self, name: &str) -> Result<(), HttpApiError> {
        let key = self.find_key(name)?;
        self.stop_listening(key);
        self.entries.remove(key);
        Ok(())
    }

    /// Enables every proxy, and removes every toxic and rule.
    pub(crate) fn reset(&mut self) -> Result<(), HttpApiError> {
        let keys: Vec<_> = self.entries.iter().map(|(key, _)| key).collect();
        for &key in &keys {
            self.entries[key].toxics.clear();
            self.entries[key].rules.drain(..).for_each(|rule| rule.is_removed.set(true));
            self.refresh_links(key);
        }
        // Every proxy is tried, and the first error is returned.
        keys.into_iter().map(|key| self.start_listening(key)).fold(Ok(()), Result::and)
    }

    /// Lets `change` edit a proxy's toxics, and applies the result to its open connections.
    pub(crate) fn change_toxics<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Vec<ToxicConfig>, &ProxySpec) -> Result<T, HttpApiError>,
    ) -> Result<T, HttpApiError> {
        let key = self.find_key(name)?;
        let ProxyInstance { toxics, spec, .. } = &mut self.entries[key];
        change(toxics, spec).inspect(|_| self.refresh_links(key))
    }

    /// Validates a rule and adds it to the named proxy.
    pub fn add_rule(&mut self, name: &str, spec: MessageRuleSpec) -> Result<(), HttpApiError> {
        let key = self.find_key(name)?;
        let proxy = &mut self.entries[key];
        let advice = "rules need a proxy that was made with a protocol: http, redis, postgres, giop or udp";
        let protocol = proxy.spec.protocol.ok_or(HttpApiError::new(400, advice))?;
        let rule = MessageFaultRule::new(spec, protocol, proxy.seed).map_err(|error| HttpApiError::new(400, error))?;
        if proxy.rules.iter().any(|other| other.spec.name == rule.spec.name) {
            return Err(HttpApiError::new(409, "rule already exists"));
        }
        proxy.rules.push(rule);
        Ok(())
    }

    pub(crate) fn rule(&self, name: &str, rule: &str) -> Result<&Rc<MessageFaultRule>, HttpApiError> {
        self.get(name)?.rules.iter().find(|other| other.spec.name == rule).ok_or(HttpApiError::new(404, "rule not found"))
    }

    /// Removes a rule, releases the messages that it is holding back, and returns its final counts.
    pub fn remove_rule(&mut self, name: &str, rule: &str) -> Result<RuleHitCounts, HttpApiError> {
        let (key, rule) = (self.find_key(name)?, self.rule(name, rule)?.clone());
        self.entries[key].rules.retain(|other| !Rc::ptr_eq(other, &rule));
        rule.is_removed.set(true);
        self.refresh_links(key);
        Ok(rule.counts.get())
    }

    fn start_listening(&mut self, key: usize) -> Result<(), HttpApiError> {
        let proxy = &mut self.entries[key];
        if proxy.listener.is_none() {
            let watch = |(mut listener, address)| {
                let source: &mut dyn mio::event::Source = match &mut listener {
                    ProxyListenSocket::Tcp(socket) => socket,
                    ProxyListenSocket::Udp(socket) => socket,
                };
                let registered = self.resources.registry.register(source, listener_token(key), Interest::READABLE);
                registered.map(|()| (Some(listener), address))
            };
            let endpoint = format!("{} {}", if proxy.spec.is_udp() { "udp" } else { "tcp" }, proxy.spec.listen);
            let api_error =
                |error: io::Error| HttpApiError::new(500, format!("listen {endpoint}: bind: {error}").to_lowercase());
            (proxy.listener, proxy.spec.listen) = bind(&proxy.spec).and_then(watch).map_err(api_error)?;
        }
        Ok(())
    }

    fn stop_listening(&mut self, key: usize) {
        self.entries[key].listener = None;
        self.link_keys(key).into_iter().for_each(|link| self.close_link(link));
    }
}
