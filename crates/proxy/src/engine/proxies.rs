//! The proxies, and all that can be done to them.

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

#[derive(Clone, PartialEq)]
pub struct ProxySpec {
    pub name: String,
    /// Once it is bound, with the port that was given.
    pub listen: SocketAddr,
    pub upstream: String,
    /// `Datagram` makes it a proxy for UDP.
    pub protocol: Option<ProxyProtocol>,
    /// The server sees each client's own address. This needs `CAP_NET_ADMIN`, and a route back.
    pub is_transparent: bool,
}

impl ProxySpec {
    pub fn is_udp(&self) -> bool {
        self.protocol == Some(ProxyProtocol::Datagram)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ProxyTrafficStats {
    pub connections: u64,
    pub failed_dials: u64,
    pub messages: u64,
    pub unparsed_connections: u64,
    pub unparsed_bytes: u64,
    pub lost_datagrams: u64,
    #[serde(skip)]
    pub(crate) received: PerDirection<u64>,
    #[serde(skip)]
    pub(crate) sent: PerDirection<u64>,
}

pub enum ProxyListenSocket {
    Tcp(TcpListener),
    Udp(UdpSocket),
}

pub struct ProxyInstance {
    pub spec: ProxySpec,
    pub seed: u64,
    /// `None` while it is disabled.
    pub listener: Option<ProxyListenSocket>,
    pub toxics: Vec<ToxicConfig>,
    pub rules: Vec<Rc<MessageFaultRule>>,
    pub traffic: ProxyTrafficStats,
    /// The link of each client, with UDP.
    pub sessions: FxHashMap<SocketAddr, usize>,
}

/// Changes take effect on open connections before they return.
pub struct ProxyRegistry {
    pub(super) entries: Slab<ProxyInstance>,
    pub(super) links: Slab<super::links::ProxyClientLink>,
    pub(super) resources: EventLoopResources,
    pub(super) seed: u64,
}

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

    pub fn traffic(&self, name: &str) -> Result<ProxyTrafficStats, HttpApiError> {
        Ok(self.get(name)?.traffic)
    }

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
        keys.into_iter().map(|key| self.start_listening(key)).fold(Ok(()), Result::and)
    }

    pub(crate) fn change_toxics<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Vec<ToxicConfig>, &ProxySpec) -> Result<T, HttpApiError>,
    ) -> Result<T, HttpApiError> {
        let key = self.find_key(name)?;
        let ProxyInstance { toxics, spec, .. } = &mut self.entries[key];
        change(toxics, spec).inspect(|_| self.refresh_links(key))
    }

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

    /// What the rule has been holding back goes on. Gives its counts.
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
