//! Nodes that are there already, and outlive the run.
//!
//! Each is the [`Ward`] of an ordinary keeper, which stays outside the sandbox but for its network. That network is a
//! [`gateway`] between the node and the switch. Whatever is changed outside goes into a [`journal`] first, as an
//! [`undo`] that a [`watchdog`] carries out when the run has ended, however it has.

mod compose;
mod config;
mod discovery;
mod gateway;
mod journal;
mod manager;
mod node;
mod relay;
mod scaffold;
mod subprocess;
mod undo;
mod watchdog;

pub use self::node::ExternalNode;
pub use compose::ComposeProject;
pub use config::{ExternalNodeNeeds, ExternalNodesConfig};
pub use journal::{UndoOutcome, clean};
pub use scaffold::scaffold_experiment;

use super::{HostResources, SpawnedHost, agent};
use anyhow::{Context, Result, ensure};
use linux::process::{self, Pid};
use spec::layout::HostLayout;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::UnixStream;
use watchdog::UndoWatchdog;

fn has_external_nodes(config: &ExternalNodesConfig) -> bool {
    config.layout.hosts.iter().any(|place| place.external.is_some())
}

/// Refuses what can be refused before a Compose project is up.
pub fn validate(config: &mut ExternalNodesConfig) -> Result<()> {
    if !has_external_nodes(config) {
        return Ok(());
    }
    ensure!(
        nix::unistd::geteuid().is_root(),
        "{} has nodes that are there already, which needs root; use sudo",
        config.name
    );
    ensure!(
        !journal::has_abandoned()?,
        "an earlier run was killed before it had undone its faults; run: faultload clean"
    );
    discovery::discover_all(config, None).map(drop)
}

/// One run's hold on its nodes that were there already.
#[derive(Default)]
pub struct ExternalNodesGuard {
    agents: Vec<Pid>,
    watchdog: Option<UndoWatchdog>,
    /// They keep other runs off the same nodes.
    locks: Vec<File>,
}

impl ExternalNodesGuard {
    /// Also gives the keepers, by their hosts, and fills in the nodes' natures. The caller must have one thread.
    pub fn acquire(
        config: &mut ExternalNodesConfig,
        resources: &HostResources,
        validate_faults: impl FnOnce(&HostLayout) -> Result<()>,
    ) -> Result<(Self, BTreeMap<usize, SpawnedHost>)> {
        let (mut guard, mut spawned) = (Self::default(), BTreeMap::new());
        if !has_external_nodes(config) {
            return Ok((guard, spawned));
        }
        let journal = guard.watchdog.insert(UndoWatchdog::start()?).journal.clone();
        let project = ComposeProject::new(&config.compose, config.directory, &config.vars);
        let members = project.map(|project| project.attach_or_start(&config.groups, &journal)).transpose();
        let members = members.map_err(|error| config.error_at_key("compose", format!("{error:#}")))?;
        let discovered = discovery::discover_all(config, members.as_ref())?;
        validate_faults(&config.layout)?;
        for found in discovered {
            let (host, (ours, theirs), tool) = (found.host, UnixStream::pair()?, Pid::this());
            guard.locks.extend(found.lock(config)?);
            let external = ExternalNode::new(found, config, resources, config.directory, &journal)?;
            let (mut ours, inherited) = (Some(ours), &mut spawned);
            let agent = process::fork_in_namespaces(libc::CLONE_NEWNET, || {
                drop((ours.take(), std::mem::take(inherited)));
                subprocess::set_parent_death_signal(tool, nix::sys::signal::SIGKILL)
                    .map_or(1, |()| agent::serve_external(theirs, external))
            });
            let agent = agent.context("cannot make a network namespace")?;
            guard.agents.push(agent);
            let network = process::open_network_namespace(agent)?.into();
            spawned.extend(ours.map(|socket| (host, SpawnedHost { network, socket })));
        }
        Ok((guard, spawned))
    }

    /// Returns when all is as it was, and fails if something could not be put back.
    pub fn finish(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        for agent in self.agents.drain(..) {
            let _ = process::send_signal(agent, libc::SIGKILL).and_then(|()| process::wait(agent));
        }
        self.watchdog.take().map_or(Ok(()), UndoWatchdog::finish)
    }
}

impl Drop for ExternalNodesGuard {
    fn drop(&mut self) {
        // Another error is on its way, and the next run tells of what is left.
        let _ = self.release();
    }
}
