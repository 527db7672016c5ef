//! How the experiment's hosts reach the node: by a gateway if it has a network of its own, and otherwise by a relay.

use crate::external::gateway::NodeGateway;
use crate::external::journal::UndoJournal;
use crate::external::manager::ProcessIdentity;
use crate::external::undo::UndoAction;
use crate::external::{ExternalNodesConfig, gateway, relay, subprocess};
use anyhow::{Result, ensure};
use ipnet::IpNet;
use linux::process;
use linux::process::Pid;
use nix::sys::signal::SIGKILL;
use spec::layout::HostLayout;
use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

/// Of the journal's entry.
pub const JOURNAL_KEY: &str = "network";

pub struct ExternalNodeNetwork {
    /// The node has no network of its own.
    pub is_shared: bool,
    /// The network that the tool was started in.
    pub host_namespace: File,
    host: usize,
    layout: HostLayout,
    /// Those that a relay would have to pass on.
    ports: BTreeSet<u16>,
}

/// For one life of the node. Dropping it disconnects that.
pub struct NetworkAttachment {
    pub network: File,
    pub addresses: Vec<IpNet>,
    pub gateway: Option<NodeGateway>,
    relay: Option<ProcessIdentity>,
}

impl Drop for NetworkAttachment {
    fn drop(&mut self) {
        self.relay.take().inspect(|relay| relay.signal(libc::SIGTERM));
    }
}

impl ExternalNodeNetwork {
    pub fn new(config: &ExternalNodesConfig, host: usize) -> Result<Self> {
        let layout = &config.layout;
        Ok(Self {
            is_shared: layout.hosts[host].external.is_some_and(|nature| nature.shares_network),
            host_namespace: process::open_network_namespace("self")?,
            host,
            layout: layout.clone(),
            ports: config.needs[&host].ports.clone(),
        })
    }

    /// It gets its gateway with its first routes.
    pub fn connect(&self, pid: Pid) -> Result<NetworkAttachment> {
        let network = process::open_network_namespace(pid)?;
        if self.is_shared {
            let relay = if self.ports.is_empty() { None } else { self.start_relay(&network)? };
            return Ok(NetworkAttachment { network, addresses: Vec::new(), gateway: None, relay });
        }
        ensure!(
            network.metadata()?.ino() != self.host_namespace.metadata()?.ino(),
            "it has started in the host's own network"
        );
        Ok(NetworkAttachment { addresses: gateway::addresses_in(&network)?, network, gateway: None, relay: None })
    }

    fn start_relay(&self, network: &File) -> Result<Option<ProcessIdentity>> {
        let (listeners, agent) = (relay::listen(&self.ports)?, Pid::this());
        let serve = || {
            process::reset_signals()
                .and_then(|()| subprocess::set_parent_death_signal(agent, SIGKILL))
                .and_then(|()| relay::serve(listeners, network))
        };
        Ok(ProcessIdentity::for_pid(process::fork(|| i32::from(serve().is_err()))?))
    }

    /// `table` has the addresses of each host.
    pub fn update_routes(
        &self,
        to: &mut NetworkAttachment,
        process: &ProcessIdentity,
        table: &[Vec<IpNet>],
        journal: &UndoJournal,
    ) -> Result<()> {
        if to.gateway.is_none() && !self.is_shared {
            journal.write(JOURNAL_KEY, &UndoAction::Disconnect(process.clone(), to.network.metadata()?.ino()))?;
            to.gateway = Some(NodeGateway::open(&to.network, to.addresses.clone(), self.host, &self.layout)?);
        }
        to.gateway.iter_mut().try_for_each(|gateway| gateway.update_routes(table))
    }
}
