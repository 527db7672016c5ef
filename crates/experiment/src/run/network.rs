//! What stands between the hosts of a run on this machine: the network emulator and the fault proxies.

use crate::file::ExperimentVariant;
use anyhow::{Context, Result, anyhow};
use linux::process;
use linux::redirect::PortRedirect;
use network::{EmulatedSwitch, EthernetFrameTunnel, NetworkEmulator};
use node::SpawnedNodeAgent;
use proxy::{ProxyEngineHandle, ProxyProtocol, ProxySpec};
use results::service::ExperimentRecorderHandle;
use rustc_hash::FxHashMap;
use spec::layout::ExperimentHost;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, MutexGuard};
use std::thread;
use std::time::Duration;

/// The first port that proxies listen on. It is above the kernel's ephemeral ports, and no well-known server takes it.
/// Each proxy needs two ports.
const FIRST_PROXY_PORT: u16 = 64_900;
/// The longest that the end of a run waits for frames that a fault has delayed.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(10);

/// The network emulator and the fault proxies of one machine in a run.
pub struct RunNetworkEmulation {
    emulator: Option<NetworkEmulator>,
    pub proxies: NodeProxies,
}

impl RunNetworkEmulation {
    /// Starts the emulator, if the experiment needs it. Frames for other machines go through the tunnel.
    pub fn start(
        variant: &ExperimentVariant,
        seed: u64,
        proxies: NodeProxies,
        tunnel: Option<Arc<dyn EthernetFrameTunnel>>,
    ) -> Result<Self> {
        let ExperimentVariant { experiment, layout, .. } = variant;
        let emulator = if experiment.is_network_emulated() {
            Some(NetworkEmulator::start(experiment.network.as_ref(), layout, seed, tunnel)?)
        } else {
            None
        };
        Ok(Self { emulator, proxies })
    }

    /// Locks the emulated switch. Fails if the network is not emulated.
    pub fn switch(&self) -> Result<MutexGuard<'_, EmulatedSwitch>> {
        self.emulator.as_ref().map(NetworkEmulator::switch).context("the network is not emulated")
    }

    /// Blocks until the emulator, if there is one, has delivered the frames that have been sent so far.
    pub fn drain(&self) {
        if let Some(emulator) = &self.emulator {
            emulator.drain(MAX_DRAIN_TIME);
        }
    }

    /// Leaves a note in the results if the emulator has lost frames for lack of room.
    pub fn note_overflow(&self, recorder: &ExperimentRecorderHandle) {
        let frames = self.emulator.as_ref().map_or(0, |emulator| emulator.switch().overflow);
        if frames > 0 {
            recorder.note(format!(
                "The network emulator could not keep up, and lost {frames} frames that no fault asked for."
            ));
        }
    }
}

/// The proxy engine of each host that has a proxied port. Each proxy is named after the port that it stands in front
/// of. It is there before its node starts, and so sees every connection from the beginning.
pub struct NodeProxies(FxHashMap<usize, ProxyEngineHandle>);

impl NodeProxies {
    /// Starts the proxies of the hosts on this machine.
    pub fn start(variant: &ExperimentVariant, hosts: &[SpawnedNodeAgent], seed: u64) -> Result<Self> {
        let layout = &variant.layout;
        let mut engines = FxHashMap::default();
        for (host, ports) in variant.experiment.proxied_ports(layout) {
            if !layout.is_local(host) {
                continue;
            }
            let info = &layout.hosts[host];
            let namespace = &hosts[host].network;
            let started = thread::scope(|scope| scope.spawn(|| start_engine(namespace, info, ports, seed)).join());
            let engine = started.unwrap_or_else(|_| Err(anyhow!("its thread has failed")));
            engines.insert(host, engine.with_context(|| format!("cannot put a proxy in front of {}", info.name))?);
        }
        Ok(Self(engines))
    }

    pub fn engine(&self, host: usize) -> Result<&ProxyEngineHandle> {
        self.0.get(&host).context("it has no proxy")
    }
}

/// Starts one host's proxies, and redirects its ports to them. This leaves the calling thread in the host's network
/// namespace.
fn start_engine(
    namespace: &OwnedFd,
    host: &ExperimentHost,
    ports: BTreeMap<u16, ProxyProtocol>,
    seed: u64,
) -> Result<ProxyEngineHandle> {
    process::enter_network_namespace(namespace)?;
    let engine = ProxyEngineHandle::start(seed)?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    for ((port, protocol), proxy_port) in ports.into_iter().zip((FIRST_PROXY_PORT..).step_by(2)) {
        let spec = ProxySpec {
            name: port.to_string(),
            listen: (Ipv4Addr::UNSPECIFIED, proxy_port).into(),
            upstream: format!("{}:{port}", host.address),
            protocol: Some(protocol),
            is_transparent: host.external.is_none(),
            tls: None,
            prints_tls_errors: false,
        };
        runtime.block_on(engine.call(|proxies| proxies.create(spec, true)))?;
        let redirect = PortRedirect { interface: node::ETH0_INDEX, port, proxy_port, closed_port: proxy_port + 1 };
        if host.external.is_some() { redirect.install_on_gateway() } else { redirect.install() }?;
    }
    Ok(engine)
}
