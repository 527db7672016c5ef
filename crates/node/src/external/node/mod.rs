//! What a keeper does differently for a node that was there already: it watches what it did not start, goes through the
//! node's manager, and journals each change before it is made.

mod jobs;
mod log;
mod network;
mod resources;

use super::discovery;
use super::discovery::DiscoveredNode;
use super::journal::UndoJournal;
use super::manager::{ExternalNodeHandle, ProcessIdentity};
use super::subprocess::ShellCommand;
use super::undo::UndoAction;
use crate::external::ExternalNodesConfig;
use crate::jobs::{ProcessLauncher, UNKNOWN_STATUS};
use crate::limits::NodeLimits;
use crate::processes::NodeProcesses;
use crate::protocol::{NodeAgentEvent, NodeAgentRequest, NodeJob};
use crate::{HostResources, processes};
use anyhow::{Context, Result};
use ipnet::IpNet;
use linux::netlink::NetlinkSocket;
use linux::process;
use linux::process::Pid;
use log::LogFollower;
use network::{ExternalNodeNetwork, NetworkAttachment};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use resources::ExternalNodeLimits;
use sandbox::cgroup::Cgroup;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How often the manager is asked about a node that is down, in milliseconds.
const POLL_INTERVAL_MS: u16 = 200;

// The keys of the journal's entries.
const PAUSE_KEY: &str = "pause";
const START_KEY: &str = "start";

/// From a start of the node to its end.
struct NodeGeneration {
    process: ProcessIdentity,
    /// It can be read from when that has ended.
    pidfd: OwnedFd,
    members: NodeProcesses,
    connection: NetworkAttachment,
    cgroup: Option<Cgroup>,
    /// The keeper's children in that cgroup, which have no use afterwards.
    stressors: Vec<ProcessIdentity>,
}

pub struct ExternalNode {
    /// The experiment's, in which the user's commands run.
    pub directory: PathBuf,
    /// Whom they run as.
    user: Option<String>,
    handle: ExternalNodeHandle,
    is_transient: bool,
    /// Its manager starts it again when it fails.
    auto_restarts: bool,
    journal: UndoJournal,
    resources: ExternalNodeLimits,
    network: ExternalNodeNetwork,
    log: LogFollower,
    generation: Option<NodeGeneration>,
    has_attached: bool,
    /// The manager is to be told of the next signal that ends it, and it stays down until it is started.
    is_kept_down: bool,
    /// How it has ended, if it was down when it was to be taken over.
    unreported_exit: Option<i32>,
    next_poll: Option<Instant>,
}

impl ExternalNode {
    pub fn new(
        found: DiscoveredNode,
        config: &ExternalNodesConfig,
        resources: &HostResources,
        directory: &Path,
        journal: &UndoJournal,
    ) -> Result<Self> {
        let DiscoveredNode { host, handle, is_transient, .. } = found;
        let place = &config.layout.hosts[host];
        let (group, journal) = (&config.groups[&place.group], journal.for_node(&place.name));
        Ok(Self {
            directory: directory.into(),
            user: group.user.clone(),
            handle,
            is_transient,
            auto_restarts: place.external.is_some_and(|nature| nature.restarts_on_failure),
            resources: ExternalNodeLimits::new(config, host, resources, journal.clone())?,
            journal,
            network: ExternalNodeNetwork::new(config, host)?,
            log: LogFollower::new(is_transient || group.ready.as_ref().is_some_and(|ready| ready.log.is_some())),
            generation: None,
            has_attached: false,
            is_kept_down: false,
            unreported_exit: None,
            next_poll: None,
        })
    }

    fn generation(&self) -> Result<&NodeGeneration> {
        self.generation.as_ref().context("it is not running")
    }

    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.generation.as_ref().map(|generation| generation.pidfd.as_fd())
    }

    /// In milliseconds, until there may be news that no descriptor tells of.
    pub fn poll_timeout(&self) -> Option<u16> {
        self.unreported_exit.map(|_| 0).or(self.next_poll.map(|_| POLL_INTERVAL_MS))
    }

    pub fn addresses(&self) -> Vec<IpNet> {
        self.generation.as_ref().map(|generation| generation.connection.addresses.clone()).unwrap_or_default()
    }

    pub fn network_owner(&self) -> Option<Pid> {
        self.generation.as_ref().filter(|_| !self.network.is_shared).map(|generation| generation.process.pid())
    }

    fn has_exited(&self) -> bool {
        let is_due = |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        self.pidfd().is_some_and(is_due)
    }

    fn schedule_poll(&mut self) {
        // To ask Docker takes processor time from the experiment, so that is seldom done unless it is due to act.
        let is_due = self.auto_restarts && !self.is_kept_down;
        let rounds = if !is_due && matches!(self.handle, ExternalNodeHandle::Container(_)) { 5 } else { 1 };
        let time = Instant::now() + rounds * Duration::from_millis(POLL_INTERVAL_MS.into());
        self.next_poll = (!matches!(self.handle, ExternalNodeHandle::Process(_))).then_some(time);
    }

    /// That it has ended, or that somebody else has started it.
    pub fn poll_event(&mut self, limits: &mut NodeLimits) -> Result<Option<NodeAgentEvent>> {
        let has_ended = self.has_exited();
        if let Some(generation) = self.generation.take_if(|_| has_ended) {
            self.end_generation(generation, limits)?;
        }
        if let Some(status) = self.unreported_exit.take() {
            self.schedule_poll();
            return Ok(Some(NodeAgentEvent::Exited(status)));
        }
        if self.next_poll.take_if(|time| *time <= Instant::now()).is_none() {
            return Ok(None);
        }
        // Its manager may have started it once more before it was told not to.
        if self
            .handle
            .inspect()
            .is_ok_and(|info| info.process().is_some() && !(self.is_kept_down && info.is_transitioning))
        {
            return Ok(Some(NodeAgentEvent::Restarted { was_kept_down: self.is_kept_down }));
        }
        self.schedule_poll();
        Ok(None)
    }

    /// Gives its processes, unless it has ended already.
    pub fn attach(&mut self, launcher: &mut ProcessLauncher) -> Result<Option<NodeProcesses>> {
        let is_first = !std::mem::replace(&mut self.has_attached, true);
        if is_first {
            const LOOPBACK: u32 = 1;
            NetlinkSocket::open()?.set_link_up(LOOPBACK)?;
            launcher.account.variables.extend(self.handle.environment_variable());
            launcher.account.variables.push(("NODE_DIR".into(), self.directory.display().to_string()));
        }
        let info = if is_first { self.handle.inspect() } else { self.handle.start(&self.network.host_namespace) }?;
        (self.is_kept_down, self.next_poll) = (false, None);
        self.log.follow(&self.handle, &info, launcher.log.as_fd())?;
        let Some(process) = info.process() else {
            self.unreported_exit = Some(info.exit_status.filter(|_| info.pid.is_none()).unwrap_or(UNKNOWN_STATUS));
            return Ok(None);
        };
        launcher.account.variables.retain(|(name, _)| name != "NODE_PID");
        launcher.account.variables.push(("NODE_PID".into(), process.pid().to_string()));
        if let Err(error) = self.begin_generation(process.clone(), &mut launcher.limits) {
            if !process.exits_soon() {
                return Err(error);
            }
            self.unreported_exit = self.generation.is_none().then(|| self.handle.exit_status(&process).0);
        }
        Ok(self.generation.as_ref().map(|generation| generation.members.clone()))
    }

    fn begin_generation(&mut self, process: ProcessIdentity, limits: &mut NodeLimits) -> Result<()> {
        let pid = process.pid();
        let generation = NodeGeneration {
            process,
            pidfd: process::open_pidfd(pid)?,
            members: discovery::validate_target(&self.handle, pid)?,
            cgroup: self.resources.open_cgroup(&self.handle, pid)?,
            connection: self.network.connect(pid)?,
            stressors: Vec::new(),
        };
        self.resources.reapply_limits(&self.handle, self.generation.insert(generation), limits)
    }

    fn end_generation(
        &mut self,
        NodeGeneration { process, connection, stressors, .. }: NodeGeneration,
        limits: &mut NodeLimits,
    ) -> Result<()> {
        stressors.iter().for_each(|load| load.signal(libc::SIGTERM));
        drop(connection);
        limits.detach_cgroup(|| {
            let (status, was_oom_killed) = self.handle.exit_status(&process);
            self.unreported_exit = Some(status);
            was_oom_killed
        });
        // What cannot be put back now stays in the journal, and the run goes on.
        resources::JOURNAL_KEYS
            .into_iter()
            .chain([network::JOURNAL_KEY, PAUSE_KEY])
            .for_each(|key| drop(self.journal.undo_entry(key)));
        // It may have failed for a fault of its links, or of another node.
        if self.unreported_exit != Some(0) && !self.journal.contains(START_KEY) {
            self.journal_restart(None)
        } else {
            Ok(())
        }
    }

    pub fn update_routes(&mut self, table: &[Vec<IpNet>]) -> Result<()> {
        let Some(NodeGeneration { connection, process, .. }) = &mut self.generation else { return Ok(()) };
        let done = self.network.update_routes(connection, process, table, &self.journal);
        if done.is_err() && process.exits_soon() { Ok(()) } else { done }
    }

    /// Journals what the request is about to change.
    pub fn journal_request(&mut self, request: &NodeAgentRequest) -> Result<()> {
        let Some(generation) = &self.generation else { return Ok(()) };
        let may_end_it = matches!(
            request,
            NodeAgentRequest::Signal(_)
                | NodeAgentRequest::Limit(_, _, Some(_))
                | NodeAgentRequest::Run(NodeJob::Flip(..) | NodeJob::FailCalls(..))
        );
        if may_end_it && !self.journal.contains(START_KEY) {
            self.journal_restart(None)?;
        }
        match request {
            NodeAgentRequest::Limit(_, resource, Some(_)) => self.resources.prepare(*resource, generation),
            _ => Ok(()),
        }
    }

    pub fn restore_unused_limits(&self, limits: &NodeLimits) -> Result<()> {
        self.resources.restore_unused_limits(limits)
    }

    fn journal_restart(&self, stopping: Option<ProcessIdentity>) -> Result<()> {
        let is_wanted = self.handle.can_start() && !self.is_transient;
        if is_wanted {
            self.journal.write(START_KEY, &UndoAction::Start(self.handle.clone(), stopping))
        } else {
            Ok(())
        }
    }

    pub fn journal_undo_command(
        &self,
        firing: u64,
        command: Option<String>,
        variables: Vec<(String, String)>,
    ) -> Result<()> {
        let key = format!("command-{firing}");
        let Some(line) = command else { return self.journal.remove(&key) };
        let shell = ShellCommand { line, directory: self.directory.clone(), variables, user: self.user.clone() };
        self.journal.write(&key, &UndoAction::Command(shell, self.network_owner().and_then(ProcessIdentity::for_pid)))
    }

    pub fn keep_down(&mut self) {
        self.is_kept_down = true;
    }

    /// Returns how many got it.
    pub fn signal(&self, signal: i32) -> Result<usize> {
        let NodeGeneration { members, process, .. } = self.generation()?;
        if matches!(signal, libc::SIGSTOP | libc::SIGKILL) {
            self.journal.write(
                PAUSE_KEY,
                &UndoAction::Resume(members.pids().into_iter().filter_map(ProcessIdentity::for_pid).collect()),
            )?;
        }
        if matches!(signal, libc::SIGTERM | libc::SIGKILL) {
            self.journal_restart(Some(process.clone()))?;
        }
        let (send, stop) = (|| processes::signal_all(members, signal), || self.handle.stop(signal == libc::SIGKILL));
        match (signal, &self.handle) {
            (libc::SIGCONT, _) => send().and_then(|count| self.journal.remove(PAUSE_KEY).map(|()| count)),
            _ if !self.is_kept_down || !self.handle.is_managed() => send(),
            (libc::SIGTERM, _) => stop().map(|()| 1),
            // To be told first, systemd would wake it and let it shut down in good order.
            (libc::SIGKILL, ExternalNodeHandle::Unit(_)) => send().and_then(|count| stop().map(|()| count)),
            (libc::SIGKILL, _) => {
                // It is as good as dead from now, however long Docker takes.
                let count = processes::freeze(members)?.len();
                stop()?;
                Ok(if process.is_alive() { send().unwrap_or(count) } else { count })
            }
            _ => send(),
        }
    }
}
