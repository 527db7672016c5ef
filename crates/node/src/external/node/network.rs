//! How the experiment's hosts reach an external node: through a gateway if it has a network namespace of its own, and
//! otherwise through a relay.

use crate::external::gateway::{ExternalNodeGateway, ReversePathFilter};
use crate::external::journal::ExternalNodeUndoJournal;
use crate::external::process_identity::ProcessIdentity;
use crate::external::undo::ExternalNodeUndoAction;
use crate::external::{ExternalNodeDiscoveryContext, gateway, relay, subprocess};
use anyhow::{Result, ensure};
use ipnet::IpNet;
use linux::process;
use linux::process::Pid;
use nix::sys::signal::SIGKILL;
use spec::layout::ExperimentHostList;
use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

/// The key of the journal entry that disconnects the node.
pub const JOURNAL_KEY: &str = "network";

/// What a node agent needs in order to connect each life of an external node to the experiment's network.
pub struct ExternalNodeNetwork {
    /// Whether the node shares its network namespace with the machine or with another node.
    pub is_shared: bool,
    /// The network namespace that faultload was started in.
    pub host_namespace: File,
    host: usize,
    layout: ExperimentHostList,
    /// The ports that a relay has to forward.
    ports: BTreeSet<u16>,
}

/// The connection of one life of an external node to the experiment's network. Dropping it disconnects the node.
pub struct ExternalNodeNetworkAttachment {
    /// The node's network namespace.
    pub network: File,
    pub addresses: Vec<IpNet>,
    pub gateway: Option<ExternalNodeGateway>,
    relay: Option<ProcessIdentity>,
}

impl Drop for ExternalNodeNetworkAttachment {
    fn drop(&mut self) {
        if let Some(relay) = &self.relay {
            relay.signal(libc::SIGTERM);
        }
    }
}

impl ExternalNodeNetwork {
    pub fn new(config: &ExternalNodeDiscoveryContext, host: usize) -> Result<Self> {
        let layout = &config.layout;
        Ok(Self {
            is_shared: layout.hosts[host].external.is_some_and(|traits| traits.shares_network),
            host_namespace: process::open_network_namespace("self")?,
            host,
            layout: layout.clone(),
            ports: config.needs[&host].ports.clone(),
        })
    }

    /// Attaches the node whose main process is `pid`. Its gateway is made later, when its first routes arrive.
    pub fn connect(&self, pid: Pid) -> Result<ExternalNodeNetworkAttachment> {
        let network = process::open_network_namespace(pid)?;
        if self.is_shared {
            let relay = if self.ports.is_empty() { None } else { self.start_relay(&network)? };
            return Ok(ExternalNodeNetworkAttachment { network, addresses: Vec::new(), gateway: None, relay });
        }
        ensure!(
            network.metadata()?.ino() != self.host_namespace.metadata()?.ino(),
            "it has started in the host's own network"
        );
        Ok(ExternalNodeNetworkAttachment {
            addresses: gateway::addresses_in(&network)?,
            network,
            gateway: None,
            relay: None,
        })
    }

    fn start_relay(&self, network: &File) -> Result<Option<ProcessIdentity>> {
        let listeners = relay::listen(&self.ports)?;
        let agent = Pid::this();
        let serve = || {
            process::reset_signals()?;
            subprocess::set_parent_death_signal(agent, SIGKILL)?;
            relay::serve(listeners, network)
        };
        let relay = process::fork(|| {
            let Err(error) = serve() else { return 0 };
            // The agent of an external node shares faultload's own stderr.
            eprintln!("faultload: cannot relay connections to {}: {error:#}", self.layout.hosts[self.host].name);
            1
        })?;
        Ok(ProcessIdentity::for_pid(relay))
    }

    /// Updates the routes of the node's gateway, after making it if necessary. `table` has each host's addresses.
    pub fn update_routes(
        &self,
        attachment: &mut ExternalNodeNetworkAttachment,
        process: &ProcessIdentity,
        table: &[Vec<IpNet>],
        journal: &ExternalNodeUndoJournal,
    ) -> Result<()> {
        if attachment.gateway.is_none() && !self.is_shared {
            let namespace_inode = attachment.network.metadata()?.ino();
            let filters = ReversePathFilter::find_enabled(&attachment.network)?;
            journal.write(
                JOURNAL_KEY,
                &ExternalNodeUndoAction::Disconnect {
                    process: process.clone(),
                    namespace_inode,
                    filters: filters.clone(),
                },
            )?;
            attachment.gateway = Some(ExternalNodeGateway::open(
                &attachment.network,
                attachment.addresses.clone(),
                &filters,
                self.host,
                &self.layout,
            )?);
        }
        if let Some(gateway) = &mut attachment.gateway {
            gateway.update_routes(table)?;
        }
        Ok(())
    }
}
