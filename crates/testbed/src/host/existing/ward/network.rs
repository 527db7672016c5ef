//! How the experiment's hosts reach the node: by a gateway if it has a network of its own, and otherwise by a relay.

use crate::faults;
use crate::file::Variant;
use crate::host::existing::gateway::{self, Gateway};
use crate::host::existing::journal::Journal;
use crate::host::existing::manager::Life;
use crate::host::existing::undo::Undo;
use crate::host::existing::{relay, tools};
use crate::layout::Layout;
use anyhow::{Result, ensure};
use ipnet::IpNet;
use linux::process::{self, Pid};
use nix::sys::signal::SIGKILL;
use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

/// Of the journal's entry.
pub const KEY: &str = "network";

pub struct Wiring {
    /// The node has no network of its own.
    pub is_shared: bool,
    /// The network that the tool was started in.
    pub machine: File,
    host: usize,
    layout: Layout,
    /// Those that a relay would have to pass on.
    ports: BTreeSet<u16>,
}

/// For one life of the node. Dropping it disconnects that.
pub struct Connection {
    pub network: File,
    pub addresses: Vec<IpNet>,
    pub gateway: Option<Gateway>,
    relay: Option<Life>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.relay.take().inspect(|relay| relay.end(libc::SIGTERM));
    }
}

impl Wiring {
    pub fn new(Variant { experiment, layout, .. }: &Variant, host: usize) -> Result<Self> {
        let fronted = faults::message::fronted_ports(experiment, layout).remove(&host).unwrap_or_default();
        let of_workload = experiment.workload.iter().flat_map(|workload| workload.ports_on(host, layout));
        Ok(Self {
            is_shared: layout.hosts[host].existing.is_some_and(|nature| nature.shares_network),
            machine: process::network_of("self")?,
            host,
            layout: layout.clone(),
            ports: of_workload.chain(fronted.into_keys()).collect(),
        })
    }

    /// It gets its gateway with its first routes.
    pub fn connect(&self, pid: Pid) -> Result<Connection> {
        let network = process::network_of(pid)?;
        if self.is_shared {
            let relay = if self.ports.is_empty() { None } else { self.start_relay(&network)? };
            return Ok(Connection { network, addresses: Vec::new(), gateway: None, relay });
        }
        ensure!(
            network.metadata()?.ino() != self.machine.metadata()?.ino(),
            "it has started in the host's own network"
        );
        Ok(Connection { addresses: gateway::addresses_in(&network)?, network, gateway: None, relay: None })
    }

    fn start_relay(&self, network: &File) -> Result<Option<Life>> {
        let (listeners, keeper) = (relay::listen(&self.ports)?, Pid::this());
        let serve = || {
            process::reset_signals()
                .and_then(|()| tools::die_with(keeper, SIGKILL))
                .and_then(|()| relay::serve(listeners, network))
        };
        Ok(Life::of(process::fork(|| i32::from(serve().is_err()))?))
    }

    /// `table` has the addresses of each host.
    pub fn route(&self, to: &mut Connection, life: &Life, table: &[Vec<IpNet>], journal: &Journal) -> Result<()> {
        if to.gateway.is_none() && !self.is_shared {
            journal.write(KEY, &Undo::Disconnect(life.clone(), to.network.metadata()?.ino()))?;
            to.gateway = Some(Gateway::open(&to.network, to.addresses.clone(), self.host, &self.layout)?);
        }
        to.gateway.iter_mut().try_for_each(|gateway| gateway.route(table))
    }
}
