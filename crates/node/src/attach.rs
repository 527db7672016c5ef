//! Attaches a run to its external nodes, and releases them afterwards.

use crate::agent;
use crate::external::{self, ExternalNode, ExternalNodeDiscoveryContext, UndoWatchdog, set_parent_death_signal};
use crate::host_resources::CgroupAndFuseHandles;
use crate::spawn::SpawnedNodeAgent;
use anyhow::{Context, Result};
use linux::process::{self, Pid};
use nix::sys::signal::SIGKILL;
use spec::layout::ExperimentHostList;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::UnixStream;

/// One run's hold on its external nodes. Dropping it undoes every change that the run made to them.
#[derive(Default)]
pub struct ExternalNodesGuard {
    /// The disk servers and the node agents.
    children: Vec<Pid>,
    watchdog: Option<UndoWatchdog>,
    /// The helpers that intercept the system calls of containers, and are needed until those have been stopped.
    interceptors: Vec<Pid>,
    /// The file locks that keep other runs off the same nodes.
    locks: Vec<File>,
}

impl ExternalNodesGuard {
    /// Brings up the Compose project if necessary, discovers the external nodes, and forks an agent for each. Returns
    /// the guard and the nodes' hosts, by index. `validate_faults` sees the layout once discovery has completed it.
    ///
    /// The caller must have one thread.
    pub fn acquire(
        config: &mut ExternalNodeDiscoveryContext,
        resources: &CgroupAndFuseHandles,
        validate_faults: impl FnOnce(&ExperimentHostList) -> Result<()>,
    ) -> Result<(Self, BTreeMap<usize, SpawnedNodeAgent>)> {
        let mut guard = Self::default();
        let mut hosts = BTreeMap::new();
        if !config.has_external_nodes() {
            return Ok((guard, hosts));
        }
        let watchdog = guard.watchdog.insert(UndoWatchdog::start()?);
        let journal = watchdog.journal.clone();
        let discovered = external::start_and_discover(config, resources, watchdog)?;
        guard.interceptors.extend(discovered.iter().filter_map(|node| Some(node.interceptor.as_ref()?.pid)));
        guard.children.extend(discovered.iter().filter_map(|node| Some(node.disk.as_ref()?.handle.server_pid())));
        validate_faults(&config.layout)?;
        let parent = Pid::this();
        for node in discovered {
            let host = node.host;
            let (runner_end, agent_end) = UnixStream::pair()?;
            guard.locks.extend(node.lock(config)?);
            let node = ExternalNode::new(node, config, resources, &journal)?;
            let mut runner_end = Some(runner_end);
            let forked = process::fork_in_namespaces(libc::CLONE_NEWNET, || {
                // An agent would not notice the end of the runner if it kept copies of the runner's sockets.
                runner_end = None;
                hosts.clear();
                match set_parent_death_signal(parent, SIGKILL) {
                    Ok(()) => agent::serve_external(agent_end, node),
                    // The run has ended already.
                    Err(_) => 1,
                }
            });
            let agent = forked.context("cannot make a network namespace")?;
            guard.children.push(agent);
            let network = process::open_network_namespace(agent)?.into();
            hosts.extend(runner_end.map(|socket| (host, SpawnedNodeAgent { network, socket })));
        }
        Ok((guard, hosts))
    }

    /// Waits until every change has been undone, and fails if one could not be.
    pub fn finish(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        // The child may have ended already.
        let end = |child| drop(process::send_signal(child, libc::SIGKILL).and_then(|()| process::wait(child)));
        // The agents end first, or they would report the end of their disks.
        self.children.drain(..).rev().for_each(end);
        let undone = self.watchdog.take().map_or(Ok(()), UndoWatchdog::finish);
        self.interceptors.drain(..).for_each(end);
        undone
    }
}

impl Drop for ExternalNodesGuard {
    fn drop(&mut self) {
        // Another error is being reported, and the next run tells the user of any change that is left.
        let _ = self.release();
    }
}
