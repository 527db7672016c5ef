//! The operations on proxies: creating, changing and deleting them, and editing their toxics and rules.

use super::error::ProxyApiError;
use super::instance::{ProxyInstance, ProxyListenSocket, ProxySpec};
use super::registry::ProxyRegistry;
use super::resources::listener_token;
use super::{syn_filter, tcp};
use crate::toxics::ToxicConfig;
use interceptor::{
    MessageFaultRule, MessageRuleSpec, PeerFilter, ProxyProtocol, ProxyRuleHitCounts, ProxyTrafficStats,
};
use mio::Interest;
use mio::net::{TcpListener, UdpSocket};
use rng::derive_seed;
use rustc_hash::FxHashMap;
use socket2::SockRef;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

/// Opens a proxy's listening socket, and returns it with the address that it was bound to.
fn bind(ProxyInstance { spec, toxics, seed, .. }: &ProxyInstance) -> io::Result<(ProxyListenSocket, SocketAddr)> {
    if spec.is_udp() {
        let socket = UdpSocket::bind(spec.listen)?;
        return socket.local_addr().map(|address| (ProxyListenSocket::Udp(socket), address));
    }
    let socket = tcp::socket_for(spec.listen)?;
    socket.set_reuse_address(true)?;
    socket.bind(&spec.listen.into())?;
    syn_filter::update(SockRef::from(&socket), &[], toxics, *seed)?;
    socket.listen(i32::MAX)?;
    let listener = TcpListener::from_std(socket.into());
    listener.local_addr().map(|address| (ProxyListenSocket::Tcp(listener), address))
}

pub fn toxic_index(toxics: &[ToxicConfig], name: &str) -> Result<usize, ProxyApiError> {
    toxics.iter().position(|toxic| toxic.name == name).ok_or(ProxyApiError::new(404, "toxic not found"))
}

impl ProxyRegistry {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &ProxyInstance> {
        self.entries.iter().map(|(_, proxy)| proxy)
    }

    fn find_key(&self, name: &str) -> Result<usize, ProxyApiError> {
        let found = self.entries.iter().find(|(_, proxy)| proxy.spec.name == name);
        found.map(|(key, _)| key).ok_or(ProxyApiError::new(404, "proxy not found"))
    }

    pub(crate) fn get(&self, name: &str) -> Result<&ProxyInstance, ProxyApiError> {
        Ok(&self.entries[self.find_key(name)?])
    }

    /// Returns the traffic counters of the named proxy.
    pub fn traffic(&self, name: &str) -> Result<ProxyTrafficStats, ProxyApiError> {
        Ok(self.get(name)?.traffic)
    }

    /// Returns the reason for the named proxy's latest failure of TLS that no fault asked for.
    pub fn tls_error(&self, name: &str) -> Result<Option<String>, ProxyApiError> {
        Ok(self.get(name)?.tls_error.clone())
    }

    /// Closes the named proxy's connections with these clients.
    pub fn disconnect(&mut self, name: &str, peers: &PeerFilter) -> Result<(), ProxyApiError> {
        for key in self.link_keys(self.find_key(name)?) {
            if peers.includes(self.links[key].pipeline().selection_key.peer) {
                self.close_link(key);
            }
        }
        Ok(())
    }

    /// Adds a proxy, which starts to listen at once if it is enabled.
    pub fn create(&mut self, spec: ProxySpec, is_enabled: bool) -> Result<(), ProxyApiError> {
        if self.find_key(&spec.name).is_ok() {
            return Err(ProxyApiError::new(409, "proxy already exists"));
        } else if spec.is_udp() && spec.tls.is_some() {
            return Err(ProxyApiError::new(400, "tls is for TCP, and this proxy is for UDP"));
        } else if spec.protocol == Some(ProxyProtocol::Mysql)
            && spec.tls.as_ref().is_some_and(|tls| !tls.has_upstream_tls())
        {
            return Err(ProxyApiError::new(
                400,
                "a MySQL server has to offer TLS itself; leave out tls.upstream = false",
            ));
        }
        let key = self.entries.insert(ProxyInstance {
            seed: derive_seed(self.seed, &spec.name),
            spec,
            listener: None,
            toxics: Vec::new(),
            rules: Vec::new(),
            traffic: ProxyTrafficStats::default(),
            sessions: FxHashMap::default(),
            tls_error: None,
        });
        if is_enabled && let Err(error) = self.start_listening(key) {
            self.entries.remove(key);
            return Err(error);
        }
        Ok(())
    }

    /// Replaces a proxy's settings. Changing them, or disabling the proxy, closes its connections.
    pub(crate) fn update(&mut self, spec: ProxySpec, is_enabled: bool) -> Result<(), ProxyApiError> {
        let key = self.find_key(&spec.name)?;
        if self.entries[key].spec != spec || !is_enabled {
            self.stop_listening(key);
        }
        self.entries[key].spec = spec;
        if is_enabled { self.start_listening(key) } else { Ok(()) }
    }

    pub(crate) fn delete(&mut self, name: &str) -> Result<(), ProxyApiError> {
        let key = self.find_key(name)?;
        self.stop_listening(key);
        self.entries.remove(key);
        Ok(())
    }

    /// Enables every proxy, and removes every toxic and rule.
    pub(crate) fn reset(&mut self) -> Result<(), ProxyApiError> {
        let keys: Vec<_> = self.entries.iter().map(|(key, _)| key).collect();
        for &key in &keys {
            self.set_toxics(key, Vec::new())?;
            for rule in self.entries[key].rules.drain(..) {
                rule.is_removed.set(true);
            }
            self.refresh_links(key);
        }
        // Every proxy is tried, and the first error is returned.
        keys.into_iter().map(|key| self.start_listening(key)).fold(Ok(()), Result::and)
    }

    /// Lets `change` edit a proxy's toxics, and applies the result to its open connections. After an error, the toxics
    /// are as they were.
    pub(crate) fn change_toxics<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Vec<ToxicConfig>) -> Result<T, ProxyApiError>,
    ) -> Result<T, ProxyApiError> {
        let key = self.find_key(name)?;
        let mut toxics = self.entries[key].toxics.clone();
        let result = change(&mut toxics)?;
        self.set_toxics(key, toxics)?;
        self.refresh_links(key);
        Ok(result)
    }

    /// Adds a toxic to the named proxy.
    pub fn add_toxic(&mut self, name: &str, toxic: ToxicConfig) -> Result<(), ProxyApiError> {
        let proxy = self.get(name)?;
        if proxy.toxics.iter().any(|other| other.name == toxic.name) {
            return Err(ProxyApiError::new(409, "toxic already exists"));
        } else if proxy.spec.is_udp() && toxic.kind.is_tcp_only() {
            return Err(ProxyApiError::new(
                400,
                format!("{} is for TCP, and this proxy is for UDP", toxic.kind.name()),
            ));
        }
        let settings = proxy.spec.tls.as_ref().map(|tls| &tls.settings);
        toxic.kind.validate_for_tls(settings).map_err(|error| ProxyApiError::new(400, error))?;
        self.change_toxics(name, |toxics| {
            toxics.push(toxic);
            Ok(())
        })
    }

    /// Removes a toxic from the named proxy, and returns it.
    pub fn remove_toxic(&mut self, name: &str, toxic: &str) -> Result<ToxicConfig, ProxyApiError> {
        self.change_toxics(name, |toxics| Ok(toxics.remove(toxic_index(toxics, toxic)?)))
    }

    fn set_toxics(&mut self, key: usize, toxics: Vec<ToxicConfig>) -> Result<(), ProxyApiError> {
        let proxy = &mut self.entries[key];
        if let Some(ProxyListenSocket::Tcp(listener)) = &proxy.listener {
            syn_filter::update(SockRef::from(listener), &proxy.toxics, &toxics, proxy.seed).map_err(|error| {
                ProxyApiError::new(500, format!("the kernel refuses the socket filter of connect_timeout: {error}"))
            })?;
        }
        proxy.toxics = toxics;
        Ok(())
    }

    /// Validates a rule and adds it to the named proxy.
    pub fn add_rule(&mut self, name: &str, spec: MessageRuleSpec) -> Result<(), ProxyApiError> {
        let key = self.find_key(name)?;
        let proxy = &mut self.entries[key];
        let advice = "rules need a proxy that was made with a protocol: http, redis, postgres, mysql, giop or udp";
        let protocol = proxy.spec.protocol.ok_or(ProxyApiError::new(400, advice))?;
        let rule = MessageFaultRule::new(spec, protocol, proxy.seed).map_err(|error| ProxyApiError::new(400, error))?;
        if proxy.rules.iter().any(|other| other.spec.name == rule.spec.name) {
            return Err(ProxyApiError::new(409, "rule already exists"));
        }
        proxy.rules.push(rule);
        Ok(())
    }

    pub(crate) fn rule(&self, name: &str, rule: &str) -> Result<&Rc<MessageFaultRule>, ProxyApiError> {
        self.get(name)?
            .rules
            .iter()
            .find(|other| other.spec.name == rule)
            .ok_or(ProxyApiError::new(404, "rule not found"))
    }

    /// Removes a rule, releases the messages that it is holding back, and returns its final counts.
    pub fn remove_rule(&mut self, name: &str, rule: &str) -> Result<ProxyRuleHitCounts, ProxyApiError> {
        let key = self.find_key(name)?;
        let rule = self.rule(name, rule)?.clone();
        self.entries[key].rules.retain(|other| !Rc::ptr_eq(other, &rule));
        rule.is_removed.set(true);
        self.refresh_links(key);
        Ok(rule.counts.get())
    }

    fn start_listening(&mut self, key: usize) -> Result<(), ProxyApiError> {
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
                |error: io::Error| ProxyApiError::new(500, format!("listen {endpoint}: bind: {error}").to_lowercase());
            (proxy.listener, proxy.spec.listen) = bind(proxy).and_then(watch).map_err(api_error)?;
        }
        Ok(())
    }

    fn stop_listening(&mut self, key: usize) {
        self.entries[key].listener = None;
        for link in self.link_keys(key) {
            self.close_link(link);
        }
    }
}
