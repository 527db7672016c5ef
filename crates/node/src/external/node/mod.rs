//! What the agent of an external node does differently: it watches processes that it did not start, goes through the
//! node's manager, and journals each change before making it.

mod generation;
mod jobs;
mod log;
mod network;
mod resources;

use super::config::ExternalNodeDiscoveryContext;
use super::discovery::{self, DiscoveredExternalNode};
use super::gateway;
use super::interception::ContainerInterceptor;
use super::journal::ExternalNodeUndoJournal;
use super::manager::{ExternalNodeLocator, ExternalNodeStatus};
use super::process_identity::ProcessIdentity;
use super::subprocess::ExternalNodeShellCommand;
use super::undo::ExternalNodeUndoAction;
use super::volumes::ReplacedVolumes;
use crate::clock::NodeClock;
use crate::disk::FuseDiskHandle;
use crate::host_resources::CgroupAndFuseHandles;
use crate::jobs::NodeProcessLauncher;
use crate::limits::ActiveNodeResourceLimits;
use crate::processes::{self, NodeProcessScope};
use crate::protocol::{ExternalNodeStart, NodeAgentEvent, NodeAgentJob, NodeAgentRequest};
use crate::resolver;
use anyhow::{Context, Result, ensure};
use dns::DnsServer;
use generation::ExternalNodeIncarnation;
use ipnet::IpNet;
use linux::netlink::{LOOPBACK_INDEX, NetlinkSocket};
use linux::process::{self, Pid};
use log::ExternalNodeLogFollower;
use network::ExternalNodeNetwork;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use resources::ExternalNodeLimitPreparer;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How often the manager is asked about a node that is down, in milliseconds.
const POLL_INTERVAL_MS: u16 = 200;
/// How often the cgroup of a node that is down is read, in milliseconds. That is cheap, unlike asking the manager.
const CGROUP_POLL_INTERVAL_MS: u16 = 10;
/// The age in seconds up to which a process in the cgroup of a node that is down is a sign of a restart.
const NEW_PROCESS_AGE_S: f64 = 1.0;

// The keys of the journal entries that resume a paused node and start one that is down.
const PAUSE_KEY: &str = "pause";
const START_KEY: &str = "start";
/// The key of the journal entry that ends the redirection of the node's lookups.
const DNS_KEY: &str = "dns";

/// A node agent's view of a container, systemd unit or process that faultload did not start.
pub struct ExternalNode {
    /// The experiment's directory, in which the user's commands run.
    pub directory: PathBuf,
    /// The account that the user's commands run as.
    user: Option<String>,
    handle: ExternalNodeLocator,
    /// Whether the node is taken down when the run ends, so that it need not be restarted.
    is_transient: bool,
    /// Whether the node's manager starts it again when it fails.
    auto_restarts: bool,
    /// The disk that has taken the place of the node's volumes, until the agent takes it over.
    pub disk: Option<FuseDiskHandle>,
    volumes: Option<ReplacedVolumes>,
    interceptor: Option<ContainerInterceptor>,
    journal: ExternalNodeUndoJournal,
    resources: ExternalNodeLimitPreparer,
    network: ExternalNodeNetwork,
    log: ExternalNodeLogFollower,
    /// The node's current life, or `None` while it is down.
    generation: Option<ExternalNodeIncarnation>,
    has_attached: bool,
    /// The cgroup that held the node's processes in its latest life. Its next life has one at the same path.
    last_cgroup: Option<PathBuf>,
    /// Whether the next signal that ends the node goes through its manager, so that it stays down until it is started.
    is_kept_down: bool,
    /// The status of an exit that has not been sent to the runner yet.
    unreported_exit: Option<i32>,
    /// When to ask the manager next whether the node, which is down, has been restarted.
    next_poll: Option<Instant>,
}

impl ExternalNode {
    pub fn new(
        found: DiscoveredExternalNode,
        config: &ExternalNodeDiscoveryContext,
        resources: &CgroupAndFuseHandles,
        journal: &ExternalNodeUndoJournal,
    ) -> Result<Self> {
        let DiscoveredExternalNode { host, handle, is_transient, disk, interceptor, .. } = found;
        let (disk, volumes) = disk.map(|disk| (disk.handle, disk.volumes)).unzip();
        let host_info = &config.layout.hosts[host];
        let group = &config.groups[&host_info.group];
        let journal = journal.for_node(&host_info.name);
        Ok(Self {
            directory: config.directory.into(),
            user: group.user.clone(),
            handle,
            is_transient,
            auto_restarts: host_info.external.is_some_and(|traits| traits.restarts_on_failure),
            resources: ExternalNodeLimitPreparer::new(config, host, resources, journal.clone())?,
            disk,
            volumes,
            interceptor,
            journal,
            network: ExternalNodeNetwork::new(config, host)?,
            log: ExternalNodeLogFollower::new(
                is_transient || group.ready.as_ref().is_some_and(|ready| ready.log.is_some()),
            ),
            generation: None,
            has_attached: false,
            last_cgroup: None,
            is_kept_down: false,
            unreported_exit: None,
            next_poll: None,
        })
    }

    fn generation(&self) -> Result<&ExternalNodeIncarnation> {
        self.generation.as_ref().context("it is not running")
    }

    /// The node's clocks, if clock faults may hit it.
    pub fn clock(&mut self) -> Option<&mut NodeClock> {
        self.interceptor.as_mut()?.clock.as_mut()
    }

    /// Whether a helper traces each launcher that enters the node, so that no other tracer may.
    pub fn has_interceptor(&self) -> bool {
        self.interceptor.is_some()
    }

    /// Returns a descriptor that becomes readable when the node's interceptor has failed.
    pub fn interceptor_failures(&self) -> Option<BorrowedFd<'_>> {
        self.interceptor.as_ref().map(|interceptor| interceptor.failures.as_fd())
    }

    /// Returns a descriptor that becomes readable when the running node exits.
    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.generation.as_ref().map(|generation| generation.pidfd.as_fd())
    }

    /// Returns the milliseconds after which [`Self::poll_event`] may have news that the pidfd does not show.
    pub fn poll_timeout(&self) -> Option<u16> {
        let interval = if self.last_cgroup.is_some() { CGROUP_POLL_INTERVAL_MS } else { POLL_INTERVAL_MS };
        self.unreported_exit.map(|_| 0).or(self.next_poll.map(|_| interval))
    }

    /// Describes the node just after it has been attached to.
    pub fn describe_start(&self) -> ExternalNodeStart {
        let uptime_s = self.generation.as_ref().map_or(0.0, |generation| generation.process.age());
        ExternalNodeStart { addresses: self.addresses(), uptime_s }
    }

    /// Whether a program has just been started in the cgroup that the node had.
    fn has_new_process(&self) -> bool {
        let pids = self.last_cgroup.iter().flat_map(|group| processes::in_cgroup(group));
        let mut programs = pids.filter(|&pid| !processes::is_launcher(pid)).filter_map(ProcessIdentity::for_pid);
        programs.any(|process| process.age() < NEW_PROCESS_AGE_S)
    }

    fn addresses(&self) -> Vec<IpNet> {
        self.generation.as_ref().map(|generation| generation.connection.addresses.clone()).unwrap_or_default()
    }

    /// Returns the node's main process, if the node is running in a network namespace of its own.
    pub fn network_owner(&self) -> Option<Pid> {
        self.generation.as_ref().filter(|_| !self.network.is_shared).map(|generation| generation.process.pid())
    }

    fn has_exited(&self) -> bool {
        let is_due = |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        self.pidfd().is_some_and(is_due)
    }

    fn schedule_poll(&mut self) {
        // Asking Docker takes processor time from the experiment, so it is done seldom unless a restart is due.
        let is_due = self.auto_restarts && !self.is_kept_down;
        let rounds = if !is_due && matches!(self.handle, ExternalNodeLocator::Container(_)) { 5 } else { 1 };
        let time = Instant::now() + rounds * Duration::from_millis(POLL_INTERVAL_MS.into());
        self.next_poll = (!matches!(self.handle, ExternalNodeLocator::Process(_))).then_some(time);
    }

    /// Checks whether the node has exited, or whether somebody else has started it again.
    pub fn poll_event(&mut self, limits: &mut ActiveNodeResourceLimits) -> Result<Option<NodeAgentEvent>> {
        self.interceptor.iter().try_for_each(ContainerInterceptor::check)?;
        let has_ended = self.has_exited();
        if let Some(generation) = self.generation.take_if(|_| has_ended) {
            self.end_generation(generation, limits)?;
        }
        if let Some(status) = self.unreported_exit.take() {
            self.schedule_poll();
            return Ok(Some(NodeAgentEvent::Exited(status)));
        }
        if !self.next_poll.is_some_and(|time| time <= Instant::now() || self.has_new_process()) {
            return Ok(None);
        }
        self.next_poll = None;
        // The manager may have begun one more restart before it was told to keep the node down.
        let is_up =
            |status: ExternalNodeStatus| status.process().is_some() && !(self.is_kept_down && status.is_transitioning);
        // A node that cannot be inspected, such as a container that has been removed, stays down.
        if self.handle.inspect().is_ok_and(is_up) {
            return Ok(Some(NodeAgentEvent::Restarted { was_kept_down: self.is_kept_down }));
        }
        self.schedule_poll();
        Ok(None)
    }

    /// Attaches to the node, after starting it unless this is the first time. Returns its processes, or `None` if it
    /// has exited already.
    pub fn attach(&mut self, launcher: &mut NodeProcessLauncher) -> Result<Option<NodeProcessScope>> {
        let is_first = !std::mem::replace(&mut self.has_attached, true);
        if is_first {
            NetlinkSocket::open()?.set_link_up(LOOPBACK_INDEX)?;
            launcher.account.variables.extend(self.handle.environment_variable());
            launcher.account.variables.push(("NODE_DIR".into(), self.directory.display().to_string()));
        }
        let status = if is_first { self.handle.inspect() } else { self.handle.start(&self.network.host_namespace) }?;
        self.is_kept_down = false;
        self.next_poll = None;
        self.log.follow(&self.handle, &status, launcher.log.as_fd())?;
        let Some(process) = status.process() else {
            self.unreported_exit = Some(status.final_exit_status());
            return Ok(None);
        };
        launcher.account.variables.retain(|(name, _)| name != "NODE_PID");
        launcher.account.variables.push(("NODE_PID".into(), process.pid().to_string()));
        if let Err(error) = self.begin_generation(process.clone(), &mut launcher.limits) {
            if !process.exits_soon() {
                return Err(error);
            }
            self.unreported_exit = self.generation.is_none().then(|| self.handle.wait_for_exit(&process).status);
        }
        Ok(self.generation.as_ref().map(|generation| generation.members.clone()))
    }

    fn begin_generation(&mut self, process: ProcessIdentity, limits: &mut ActiveNodeResourceLimits) -> Result<()> {
        let pid = process.pid();
        self.volumes.iter().try_for_each(|volumes| volumes.mount_points(pid).map(drop))?;
        let generation = ExternalNodeIncarnation {
            process,
            pidfd: process::open_pidfd(pid)?,
            members: discovery::validate_target(&self.handle, pid)?,
            cgroup: self.resources.open_cgroup(&self.handle, pid)?,
            connection: self.network.connect(pid)?,
            stressors: Vec::new(),
        };
        self.last_cgroup = generation.members.cgroup().map(PathBuf::from);
        self.resources.reapply_limits(&self.handle, self.generation.insert(generation), limits)
    }

    fn end_generation(
        &mut self,
        ExternalNodeIncarnation { process, connection, stressors, .. }: ExternalNodeIncarnation,
        limits: &mut ActiveNodeResourceLimits,
    ) -> Result<()> {
        for stressor in &stressors {
            stressor.signal(libc::SIGTERM);
        }
        drop(connection);
        limits.detach_cgroup(|| {
            let exit = self.handle.wait_for_exit(&process);
            self.unreported_exit = Some(exit.status);
            exit.was_oom_killed
        });
        for key in resources::JOURNAL_KEYS.into_iter().chain([network::JOURNAL_KEY, PAUSE_KEY, DNS_KEY]) {
            // An entry that fails stays in the journal, and is tried again and reported when the run ends.
            let _ = self.journal.undo_entry(key);
        }
        // A fault on its links or on another node may have made it fail, so it is started again after the run.
        if self.unreported_exit != Some(0) && !self.journal.contains(START_KEY) {
            self.journal_restart(None)
        } else {
            Ok(())
        }
    }

    /// Updates the routes of a running node. `table` has each host's addresses.
    pub fn update_routes(&mut self, table: &[Vec<IpNet>]) -> Result<()> {
        let Some(ExternalNodeIncarnation { connection, process, .. }) = &mut self.generation else { return Ok(()) };
        let done = self.network.update_routes(connection, process, table, &self.journal);
        if done.is_err() && process.exits_soon() { Ok(()) } else { done }
    }

    /// Puts the disk in the place of the node's volumes again, after a power loss has given it a new mount.
    pub fn remount_volumes(&self) -> Result<()> {
        self.volumes.iter().try_for_each(ReplacedVolumes::mount_copies)
    }

    /// Starts the DNS servers that take over the lookups of the node's current life, if it is running.
    pub fn intercept_dns(&self) -> Result<Vec<DnsServer>> {
        let Some(ExternalNodeIncarnation { connection, process, .. }) = &self.generation else { return Ok(Vec::new()) };
        ensure!(!self.network.is_shared, "it has no network of its own, in which to redirect its lookups");
        let namespace_inode = connection.network.metadata()?.ino();
        self.journal
            .write(DNS_KEY, &ExternalNodeUndoAction::RestoreDns { process: process.clone(), namespace_inode })?;
        match gateway::with_network_namespace(&connection.network, || resolver::intercept(process.pid())) {
            Err(_) if process.exits_soon() => Ok(Vec::new()),
            started => started,
        }
    }

    /// Journals the undo of whatever a request is about to change.
    pub fn journal_request(&mut self, request: &NodeAgentRequest) -> Result<()> {
        let Some(generation) = &self.generation else { return Ok(()) };
        let may_end_it = matches!(
            request,
            NodeAgentRequest::Signal(_)
                | NodeAgentRequest::SetLimit { value: Some(_), .. }
                | NodeAgentRequest::Run(NodeAgentJob::FlipBits { .. } | NodeAgentJob::FailSyscalls { .. })
        );
        if may_end_it && !self.journal.contains(START_KEY) {
            self.journal_restart(None)?;
        }
        match request {
            NodeAgentRequest::SetLimit { resource, value: Some(_), .. } => {
                self.resources.prepare(*resource, generation)
            }
            _ => Ok(()),
        }
    }

    pub fn restore_unused_limits(&self, limits: &ActiveNodeResourceLimits) -> Result<()> {
        self.resources.restore_unused_limits(limits)
    }

    fn journal_restart(&self, stopping: Option<ProcessIdentity>) -> Result<()> {
        let is_wanted = self.handle.can_start() && !self.is_transient;
        if is_wanted {
            self.journal.write(START_KEY, &ExternalNodeUndoAction::Start { handle: self.handle.clone(), stopping })
        } else {
            Ok(())
        }
    }

    /// Journals the user's undo command for a firing, or removes the entry if `command` is `None`.
    pub fn journal_undo_command(
        &self,
        firing: u64,
        command: Option<String>,
        variables: Vec<(String, String)>,
    ) -> Result<()> {
        let key = format!("command-{firing}");
        let Some(line) = command else { return self.journal.remove(&key) };
        let shell =
            ExternalNodeShellCommand { line, directory: self.directory.clone(), variables, user: self.user.clone() };
        let network_owner = self.network_owner().and_then(ProcessIdentity::for_pid);
        self.journal.write(&key, &ExternalNodeUndoAction::Command { shell, network_owner })
    }

    pub fn keep_down(&mut self) {
        self.is_kept_down = true;
    }

    /// Signals the node's processes, through its manager if it is to stay down, and returns how many got the signal.
    pub fn signal(&self, signal: i32) -> Result<usize> {
        let ExternalNodeIncarnation { members, process, .. } = self.generation()?;
        if matches!(signal, libc::SIGSTOP | libc::SIGKILL) {
            self.journal.write(
                PAUSE_KEY,
                &ExternalNodeUndoAction::Resume(
                    members.pids().into_iter().filter_map(ProcessIdentity::for_pid).collect(),
                ),
            )?;
        }
        if matches!(signal, libc::SIGTERM | libc::SIGKILL) {
            self.journal_restart(Some(process.clone()))?;
        }
        let send = || processes::signal_all(members, signal);
        let stop = || self.handle.stop(signal == libc::SIGKILL);
        match (signal, &self.handle) {
            (libc::SIGCONT, _) => send().and_then(|count| self.journal.remove(PAUSE_KEY).map(|()| count)),
            _ if !self.is_kept_down || !self.handle.is_managed() => send(),
            (libc::SIGTERM, _) => stop().map(|()| 1),
            // The kill comes first, or systemd would wake the node and let it shut down cleanly. But systemd must hear
            // of it only after the request to stop, or it would restart the unit. The agent's loop reaps the process.
            (libc::SIGKILL, ExternalNodeLocator::Unit(_)) => {
                processes::freeze(members)?;
                // This fails if the process is traced already. A restart that comes too early then fails the fault.
                let _ = linux::tracee::delay_exit_notification(process.pid());
                send().and_then(|count| stop().map(|()| count))
            }
            (libc::SIGKILL, _) => {
                // Freezing makes the node as good as dead at once, however long Docker takes to kill it.
                let count = processes::freeze(members)?.len();
                stop()?;
                Ok(if process.is_alive() { send().unwrap_or(count) } else { count })
            }
            _ => send(),
        }
    }
}
