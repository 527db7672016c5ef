//! Proxies in front of nodes' ports. Each is there before its node starts, and so sees every connection from its start.

use crate::faults::message::proxied_ports;
use crate::file::ExperimentVariant;
use anyhow::{Context, Result, anyhow};
use linux::process;
use linux::redirect::PortRedirect;
use node::SpawnedHost;
use proxy::{ProxyEngineHandle, ProxyProtocol, ProxySpec};
use rustc_hash::FxHashMap;
use spec::layout::HostInfo;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::thread;

/// Above those that the kernel hands out, and none that a well-known server takes. Each proxy needs two.
const FIRST_PROXY_PORT: u16 = 64_900;

/// An engine for each host that has any proxy. A proxy is named after the port that it stands before.
pub struct NodeProxies(FxHashMap<usize, ProxyEngineHandle>);

impl NodeProxies {
    pub fn start(variant: &ExperimentVariant, hosts: &[SpawnedHost], seed: u64) -> Result<Self> {
        let start = |(host, ports): (usize, BTreeMap<u16, ProxyProtocol>)| {
            let (place, network) = (&variant.layout.hosts[host], &hosts[host].network);
            let started = thread::scope(|scope| scope.spawn(|| start_engine(network, place, ports, seed)).join());
            let engine = started.unwrap_or_else(|_| Err(anyhow!("its thread has failed")));
            Ok((host, engine.with_context(|| format!("cannot put a proxy in front of {}", place.name))?))
        };
        let ports = proxied_ports(&variant.experiment, &variant.layout);
        ports.into_iter().filter(|(host, _)| variant.layout.is_local(*host)).map(start).collect::<Result<_>>().map(Self)
    }

    pub fn engine(&self, host: usize) -> Result<&ProxyEngineHandle> {
        self.0.get(&host).context("it has no proxy")
    }
}

/// It leaves the calling thread in the host's network.
fn start_engine(
    network: &OwnedFd,
    place: &HostInfo,
    ports: BTreeMap<u16, ProxyProtocol>,
    seed: u64,
) -> Result<ProxyEngineHandle> {
    process::enter_network_namespace(network)?;
    let (engine, runtime) = (ProxyEngineHandle::start(seed)?, tokio::runtime::Builder::new_current_thread().build()?);
    for ((port, protocol), proxy_port) in ports.into_iter().zip((FIRST_PROXY_PORT..).step_by(2)) {
        let (name, upstream) = (port.to_string(), format!("{}:{port}", place.address));
        let listen = (Ipv4Addr::UNSPECIFIED, proxy_port).into();
        let spec =
            ProxySpec { name, listen, upstream, protocol: Some(protocol), is_transparent: place.external.is_none() };
        runtime.block_on(engine.call(|proxies| proxies.create(spec, true)))?;
        let diversion = PortRedirect { interface: node::ETH0_INDEX, port, proxy_port, closed_port: proxy_port + 1 };
        if place.external.is_some() { diversion.install_on_gateway() } else { diversion.install() }?;
    }
    Ok(engine)
}
