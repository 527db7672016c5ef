//! The proxies, and all that can be done to them.

use super::{Tools, listener_token, tcp};
use crate::codecs::Protocol;
use crate::rules::{Counts, Rule, RuleSpec};
use crate::toxics::Toxic;
use crate::way::Ways;
use dice::seed_for;
use mio::Interest;
use mio::net::{TcpListener, UdpSocket};
use rustc_hash::FxHashMap;
use serde::Serialize;
use slab::Slab;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

/// Why something was not done, with the status that Toxiproxy gives.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    pub text: String,
}

impl Refusal {
    pub fn new(status: u16, text: impl fmt::Display) -> Self {
        Self { status, text: format!("{text:#}") }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.text.fmt(output)
    }
}

impl std::error::Error for Refusal {}

#[derive(Clone, PartialEq)]
pub struct ProxySpec {
    pub name: String,
    /// Once it is bound, with the port that was given.
    pub listen: SocketAddr,
    pub upstream: String,
    /// `Datagram` makes it a proxy for UDP.
    pub protocol: Option<Protocol>,
    /// The server sees each client's own address. This needs `CAP_NET_ADMIN`, and a route back.
    pub is_transparent: bool,
}

impl ProxySpec {
    pub fn is_udp(&self) -> bool {
        self.protocol == Some(Protocol::Datagram)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    pub connections: u64,
    pub failed_dials: u64,
    pub messages: u64,
    pub unparsed_connections: u64,
    pub unparsed_bytes: u64,
    pub lost_datagrams: u64,
    #[serde(skip)]
    pub(crate) received: Ways<u64>,
    #[serde(skip)]
    pub(crate) sent: Ways<u64>,
}

pub enum Listener {
    Tcp(TcpListener),
    Udp(UdpSocket),
}

pub struct Proxy {
    pub spec: ProxySpec,
    pub seed: u64,
    /// `None` while it is disabled.
    pub listener: Option<Listener>,
    pub toxics: Vec<Toxic>,
    pub rules: Vec<Rc<Rule>>,
    pub traffic: Traffic,
    /// The link of each client, with UDP.
    pub sessions: FxHashMap<SocketAddr, usize>,
}

/// Changes take effect on open connections before they return.
pub struct Proxies {
    pub(super) all: Slab<Proxy>,
    pub(super) links: Slab<super::links::Link>,
    pub(super) tools: Tools,
    pub(super) seed: u64,
}

fn bind(spec: &ProxySpec) -> io::Result<(Listener, SocketAddr)> {
    if spec.is_udp() {
        let socket = UdpSocket::bind(spec.listen)?;
        return socket.local_addr().map(|address| (Listener::Udp(socket), address));
    }
    let socket = tcp::socket_for(spec.listen)?;
    socket.set_reuse_address(true)?;
    socket.bind(&spec.listen.into())?;
    socket.listen(i32::MAX)?;
    let listener = TcpListener::from_std(socket.into());
    listener.local_addr().map(|address| (Listener::Tcp(listener), address))
}

impl Proxies {
    pub(crate) fn each(&self) -> impl Iterator<Item = &Proxy> {
        self.all.iter().map(|(_, proxy)| proxy)
    }

    fn find(&self, name: &str) -> Result<usize, Refusal> {
        let found = self.all.iter().find(|(_, proxy)| proxy.spec.name == name);
        found.map(|(key, _)| key).ok_or(Refusal::new(404, "proxy not found"))
    }

    pub(crate) fn get(&self, name: &str) -> Result<&Proxy, Refusal> {
        Ok(&self.all[self.find(name)?])
    }

    pub fn traffic(&self, name: &str) -> Result<Traffic, Refusal> {
        Ok(self.get(name)?.traffic)
    }

    pub fn create(&mut self, spec: ProxySpec, is_enabled: bool) -> Result<(), Refusal> {
        if self.find(&spec.name).is_ok() {
            return Err(Refusal::new(409, "proxy already exists"));
        }
        let (seed, (toxics, rules, traffic, sessions)) = (seed_for(self.seed, &spec.name), Default::default());
        let key = self.all.insert(Proxy { spec, seed, listener: None, toxics, rules, traffic, sessions });
        if is_enabled {
            self.start(key).inspect_err(|_| drop(self.all.remove(key)))?;
        }
        Ok(())
    }

    pub(crate) fn update(&mut self, spec: ProxySpec, is_enabled: bool) -> Result<(), Refusal> {
        let key = self.find(&spec.name)?;
        if self.all[key].spec != spec || !is_enabled {
            self.stop(key);
        }
        self.all[key].spec = spec;
        if is_enabled { self.start(key) } else { Ok(()) }
    }

    pub(crate) fn delete(&mut self, name: &str) -> Result<(), Refusal> {
        let key = self.find(name)?;
        self.stop(key);
        self.all.remove(key);
        Ok(())
    }

    /// Enables every proxy, and removes every toxic and rule.
    pub(crate) fn reset(&mut self) -> Result<(), Refusal> {
        let keys: Vec<_> = self.all.iter().map(|(key, _)| key).collect();
        for &key in &keys {
            self.all[key].toxics.clear();
            self.all[key].rules.drain(..).for_each(|rule| rule.is_lifted.set(true));
            self.refresh(key);
        }
        keys.into_iter().map(|key| self.start(key)).fold(Ok(()), Result::and)
    }

    pub(crate) fn change_toxics<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Vec<Toxic>, &ProxySpec) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let key = self.find(name)?;
        let Proxy { toxics, spec, .. } = &mut self.all[key];
        change(toxics, spec).inspect(|_| self.refresh(key))
    }

    pub fn add_rule(&mut self, name: &str, spec: RuleSpec) -> Result<(), Refusal> {
        let key = self.find(name)?;
        let proxy = &mut self.all[key];
        let advice = "rules need a proxy that was made with a protocol: http, redis, postgres, giop or udp";
        let protocol = proxy.spec.protocol.ok_or(Refusal::new(400, advice))?;
        let rule = Rule::new(spec, protocol, proxy.seed).map_err(|error| Refusal::new(400, error))?;
        if proxy.rules.iter().any(|other| other.spec.name == rule.spec.name) {
            return Err(Refusal::new(409, "rule already exists"));
        }
        proxy.rules.push(rule);
        Ok(())
    }

    pub(crate) fn rule(&self, name: &str, rule: &str) -> Result<&Rc<Rule>, Refusal> {
        self.get(name)?.rules.iter().find(|it| it.spec.name == rule).ok_or(Refusal::new(404, "rule not found"))
    }

    /// What the rule has been holding back goes on. Gives its counts.
    pub fn remove_rule(&mut self, name: &str, rule: &str) -> Result<Counts, Refusal> {
        let (key, rule) = (self.find(name)?, self.rule(name, rule)?.clone());
        self.all[key].rules.retain(|other| !Rc::ptr_eq(other, &rule));
        rule.is_lifted.set(true);
        self.refresh(key);
        Ok(rule.counts.get())
    }

    fn start(&mut self, key: usize) -> Result<(), Refusal> {
        let proxy = &mut self.all[key];
        if proxy.listener.is_none() {
            let watch = |(mut listener, address)| {
                let source: &mut dyn mio::event::Source = match &mut listener {
                    Listener::Tcp(socket) => socket,
                    Listener::Udp(socket) => socket,
                };
                let registered = self.tools.registry.register(source, listener_token(key), Interest::READABLE);
                registered.map(|()| (Some(listener), address))
            };
            let place = format!("{} {}", if proxy.spec.is_udp() { "udp" } else { "tcp" }, proxy.spec.listen);
            let refusal = |error: io::Error| Refusal::new(500, format!("listen {place}: bind: {error}").to_lowercase());
            (proxy.listener, proxy.spec.listen) = bind(&proxy.spec).and_then(watch).map_err(refusal)?;
        }
        Ok(())
    }

    fn stop(&mut self, key: usize) {
        self.all[key].listener = None;
        self.links_of(key).into_iter().for_each(|link| self.close(link));
    }
}
