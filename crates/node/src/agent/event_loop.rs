//! The node agent's main loop, which waits for requests, for log output and for its children to end.

use super::log::NodeLogReader;
use super::pause::NodePause;
use crate::child::{CapturedOutput, shell_status};
use crate::disk::{DiskFaultCommand, DiskFaultKind, FuseDiskFaultRule, FuseDiskHandle};
use crate::external::ExternalNode;
use crate::jobs::{ForkedNodeJob, NodeProcessLauncher};
use crate::limits::LimitedResource;
use crate::processes::{self, NodeProcessScope};
use crate::protocol::{
    NodeAgentEvent, NodeAgentJob, NodeAgentMessage, NodeAgentRequest, NodeAgentRequestWithId, NodeAgentResponse,
    ShellCommandResult,
};
use crate::resolver::NodeResolver;
use crate::{data_location, tracing};
use anyhow::{Context, Result, bail, ensure};
use channel::JsonLinesChannel;
use dns::DnsServer;
use linux::process::{self, Pid};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::PipeReader;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

/// How often a limit on open files is put on the node's processes again, in milliseconds.
const REAPPLY_INTERVAL_MS: u16 = 20;
/// How often a pause or a limit on open files is put on a container or a unit again, in milliseconds. Processes can
/// enter those from outside, and inherit nothing from the node.
const CGROUP_REAPPLY_INTERVAL_MS: u16 = 4;
/// How long the system calls of a node with a FUSE disk get to end before the node is killed.
const MAX_WAIT_FOR_CALLS: Duration = Duration::from_secs(1);

/// The state of a node agent whose host is set up.
pub struct NodeAgent<'a> {
    channel: &'a mut JsonLinesChannel,
    launcher: NodeProcessLauncher,
    disk: Option<FuseDiskHandle>,
    resolver: Option<NodeResolver>,
    log: NodeLogReader,
    /// The node's processes, or `None` while the node is down.
    members: Option<NodeProcessScope>,
    /// The state that only the agent of an external node has.
    external: Option<ExternalNode>,
    jobs: FxHashMap<Pid, RunningNodeJob>,
    /// The subreapers of all fault commands, for as long as they live.
    command_subreapers: Vec<Pid>,
    /// The node's pause, while it is paused.
    pause: Option<NodePause>,
}

/// A job whose process has not been reaped yet.
struct RunningNodeJob {
    /// The id of the request that started the job, which is answered when the job ends.
    id: u64,
    output: CapturedOutput,
    /// For a fault command, the subreaper of its processes.
    subreaper: Option<Pid>,
    /// For a job that fails system calls, the socket on which it is told which processes to trace.
    tracer_socket: Option<UnixStream>,
    /// Whether the reply is to hold the job's exit status, where a job that fails is otherwise an error.
    is_check: bool,
}

/// Which of the agent's inputs can be read without blocking.
struct ReadableAgentInputs {
    has_request: bool,
    has_log: bool,
    has_sigchld: bool,
    has_watch_match: bool,
}

/// Answers the request that has this `id`.
pub fn reply(channel: &JsonLinesChannel, id: u64, result: Result<NodeAgentResponse>) -> Result<()> {
    Ok(channel.send(&NodeAgentMessage::Reply { id, result: result.map_err(|error| format!("{error:#}")) })?)
}

/// Removes a device file from the host or puts it back, and returns the evidence of a removal.
fn set_device_present(path: &str, is_present: bool) -> Result<String> {
    if is_present {
        nix::mount::umount2(path, nix::mount::MntFlags::MNT_DETACH)?;
        return Ok(String::new());
    }
    sandbox::unplug_device(path.as_ref())?;
    let error = File::open(path).err().context("it can still be opened")?;
    Ok(format!("opening {path} gives: {error}"))
}

impl<'a> NodeAgent<'a> {
    pub fn new(
        channel: &'a mut JsonLinesChannel,
        launcher: NodeProcessLauncher,
        disk: Option<FuseDiskHandle>,
        resolver: Option<NodeResolver>,
        log: PipeReader,
        external: Option<ExternalNode>,
    ) -> Self {
        Self {
            channel,
            launcher,
            disk,
            resolver,
            log: NodeLogReader::new(log),
            members: None,
            external,
            jobs: FxHashMap::default(),
            command_subreapers: Vec::new(),
            pause: None,
        }
    }

    fn disk(&mut self) -> Result<&mut FuseDiskHandle> {
        self.disk.as_mut().context("it has no disk of its own, as the file has no such fault for it")
    }

    fn external(&mut self) -> Result<&mut ExternalNode> {
        self.external.as_mut().context("that is for a node which was there already")
    }

    /// Serves the runner until it hangs up.
    pub fn run(&mut self) -> Result<()> {
        process::block_sigchld()?;
        let signals = SignalFd::new(&SigSet::from(Signal::SIGCHLD))?;
        let mut last_reapplied = Instant::now();
        loop {
            let reapply_timeout = self.reapply_interval_ms();
            let external_timeout = self.external.as_ref().and_then(ExternalNode::poll_timeout);
            let dns_timeout = self.resolver.as_ref().and_then(NodeResolver::poll_timeout);
            let timeout = external_timeout.into_iter().chain(reapply_timeout).chain(dns_timeout).min();
            let ready = self.wait_for_input(&signals, timeout.into())?;
            self.resolver.iter_mut().for_each(NodeResolver::serve);
            if reapply_timeout.is_some_and(|interval| last_reapplied.elapsed().as_millis() >= interval.into()) {
                last_reapplied = Instant::now();
                self.reapply_faults();
            }
            if ready.has_log {
                self.forward_log()?;
            }
            if ready.has_sigchld {
                signals.read_signal()?;
                self.reap_children(&signals)?;
            }
            if ready.has_watch_match {
                match self.disk()?.receive_watch_match()? {
                    Some(id) => reply(self.channel, id, Ok(NodeAgentResponse::Done))?,
                    // A container's disk server is no child of the agent, and so is never reaped here.
                    None => ensure!(self.external.is_none(), "its disk's server has ended"),
                }
            }
            self.poll_external_node()?;
            let mut has_request = ready.has_request;
            while has_request {
                let Some(NodeAgentRequestWithId { id, request }) = self.channel.receive()? else { return Ok(()) };
                if let Some(result) = self.handle_request(id, request).transpose() {
                    reply(self.channel, id, result)?;
                }
                has_request = self.channel.has_buffered_input();
            }
        }
    }

    /// How often the faults in force have to be put on the node's processes again, if at all.
    fn reapply_interval_ms(&self) -> Option<u16> {
        let limits_open_files = self.launcher.limits.needs_reapply();
        if self.members.as_ref().is_some_and(|members| members.cgroup().is_some()) {
            (limits_open_files || self.pause.is_some()).then_some(CGROUP_REAPPLY_INTERVAL_MS)
        } else {
            limits_open_files.then_some(REAPPLY_INTERVAL_MS)
        }
    }

    /// Puts a pause and a limit on open files on the processes that lack them.
    fn reapply_faults(&mut self) {
        if self.launcher.limits.needs_reapply() {
            self.launcher.limits.reapply(self.members.as_ref());
        }
        if let Some(members) = &self.members
            && let Some(mut pause) = self.pause.take()
        {
            pause.reapply(members, || self.send_signal(members, libc::SIGSTOP));
            self.pause = Some(pause);
        }
    }

    /// Has the job that fails system calls, if there is one, attach to the node's new processes.
    fn update_tracer(&self) {
        let Some(members) = &self.members else { return };
        for socket in self.jobs.values().filter_map(|job| job.tracer_socket.as_ref()) {
            // A job that cannot attach ends with that error, which fails its fault.
            let _ = self.attach_tracer(socket, members);
        }
    }

    fn attach_tracer(&self, socket: &UnixStream, members: &NodeProcessScope) -> Result<()> {
        tracing::attach_tracer(socket, members, self.external.as_ref().is_some_and(ExternalNode::has_interceptor))
    }

    fn wait_for_input(&self, signals: &SignalFd, timeout: PollTimeout) -> Result<ReadableAgentInputs> {
        let inputs = [self.channel.socket().as_fd(), self.log.as_fd(), signals.as_fd()];
        let inputs = inputs.into_iter().chain(self.disk.as_ref().map(FuseDiskHandle::watch_matches));
        let inputs = inputs.chain(self.external.as_ref().and_then(ExternalNode::pidfd));
        let inputs = inputs.chain(self.external.as_ref().and_then(ExternalNode::interceptor_failures));
        let inputs =
            inputs.chain(self.resolver.iter().flat_map(|resolver| &resolver.servers).flat_map(DnsServer::sockets));
        let mut inputs: Vec<_> = inputs.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut inputs, timeout) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let [has_request, has_log, has_sigchld] = std::array::from_fn(|index| inputs[index].any() == Some(true));
        let has_watch_match = self.disk.is_some() && inputs[3].any() == Some(true);
        Ok(ReadableAgentInputs { has_request, has_log, has_sigchld, has_watch_match })
    }

    fn send_event(&self, event: NodeAgentEvent) -> Result<()> {
        Ok(self.channel.send(&NodeAgentMessage::Event(event))?)
    }

    fn poll_external_node(&mut self) -> Result<()> {
        let Some(external) = &mut self.external else { return Ok(()) };
        let Some(event) = external.poll_event(&mut self.launcher.limits)? else { return Ok(()) };
        self.members = None;
        self.pause = None;
        if let Some(resolver) = &mut self.resolver {
            resolver.servers.clear();
        }
        self.send_event(event)
    }

    fn forward_log(&mut self) -> Result<()> {
        let lines = self.log.read_lines()?;
        self.send_log(lines)
    }

    fn send_log(&self, text: String) -> Result<()> {
        if text.is_empty() { Ok(()) } else { self.send_event(NodeAgentEvent::Log(text)) }
    }

    fn reap_children(&mut self, signals: &SignalFd) -> Result<()> {
        while let Some((pid, status)) = process::reap(false) {
            // A child's last output is sent before the news that it has ended.
            if self.wait_for_input(signals, PollTimeout::ZERO)?.has_log {
                self.forward_log()?;
            }
            if matches!(self.members, Some(NodeProcessScope::Descendants { main, .. }) if main == pid) {
                self.members = None;
                self.pause = None;
                let rest = self.log.take_unfinished_line();
                self.send_log(rest)?;
                self.send_event(NodeAgentEvent::Exited(shell_status(status)))?;
            } else if let Some(RunningNodeJob { id, output, subreaper, is_check, .. }) = self.jobs.remove(&pid) {
                if let Some(subreaper) = subreaper {
                    self.adopt_leftover_processes(subreaper)?;
                }
                let response = if is_check {
                    let status = shell_status(status);
                    output.into_tails().map(|output| NodeAgentResponse::Checked(ShellCommandResult { status, output }))
                } else {
                    output.into_result(status).map(NodeAgentResponse::Text)
                };
                reply(self.channel, id, response)?;
            } else if let Some(disk) = self.disk.as_mut().filter(|disk| disk.server_pid() == pid) {
                // The node would be blamed for the I/O errors that follow.
                return Err(disk.server_failure(status));
            } else {
                self.command_subreapers.retain(|&subreaper| subreaper != pid);
                self.update_adopted_subreapers();
            }
        }
        Ok(())
    }

    /// Makes the processes that a fault command has left running part of the node, under the faults that are in force.
    fn adopt_leftover_processes(&mut self, subreaper: Pid) -> Result<()> {
        if processes::descendants(subreaper).is_empty() {
            return Ok(());
        }
        self.launcher.limits.adopt_descendants(subreaper)?;
        self.update_adopted_subreapers();
        self.update_tracer();
        self.reapply_faults();
        Ok(())
    }

    /// Makes the node's scope list the subreapers of the fault commands that have ended.
    fn update_adopted_subreapers(&mut self) {
        let has_ended = |subreaper: &Pid| self.jobs.values().all(|job| job.subreaper != Some(*subreaper));
        if let Some(NodeProcessScope::Descendants { adopted, .. }) = &mut self.members {
            *adopted = self.command_subreapers.iter().copied().filter(has_ended).collect();
        }
    }

    /// Carries out a request. Returns `None` for a job or a watch, which is answered when it ends or matches.
    fn handle_request(&mut self, id: u64, request: NodeAgentRequest) -> Result<Option<NodeAgentResponse>> {
        use NodeAgentResponse::{Done, Signalled, Text, Usage};
        if let Some(external) = &mut self.external {
            external.journal_request(&request)?;
        }
        Ok(Some(match request {
            NodeAgentRequest::SetUp(_) => bail!("the host is set up already"),
            NodeAgentRequest::Start(command) => self.start_node(&command)?,
            NodeAgentRequest::Signal(signal) => Signalled { processes: self.signal_node(signal)? },
            NodeAgentRequest::KeepDown => {
                self.external()?.keep_down();
                Done
            }
            NodeAgentRequest::UpdateRoutes(table) => {
                self.external()?.update_routes(&table)?;
                Done
            }
            NodeAgentRequest::SetUndoCommand { firing, command } => {
                let variables = self.launcher.account.variables.clone();
                self.external()?.journal_undo_command(firing, command, variables)?;
                Done
            }
            NodeAgentRequest::Wipe => {
                match &mut self.disk {
                    Some(disk) => disk.execute(DiskFaultCommand::Format).map(drop)?,
                    None => self.launcher.account.wipe()?,
                }
                Done
            }
            NodeAgentRequest::SetLimit { firing, resource, value } => Text(self.set_limit(firing, resource, value)?),
            NodeAgentRequest::SetClock { firing, change } => {
                let clock = self.external.as_mut().map_or(self.launcher.clock.as_mut(), ExternalNode::clock);
                let clock = clock.context("it has no clock of its own, as the file has no such fault for it")?;
                Text(clock.apply_change(firing, change)?)
            }
            NodeAgentRequest::SetDnsRule { firing, rule } => {
                let resolver = self.resolver.as_mut();
                let resolver =
                    resolver.context("it has no DNS server of its own, as the file has no such fault for it")?;
                Text(match rule {
                    Some(rule) => resolver.faults.activate(firing, rule).map(|()| String::new()),
                    None => resolver.faults.deactivate(firing),
                }?)
            }
            NodeAgentRequest::Disk(command) => {
                let loses_power = matches!(command, DiskFaultCommand::LosePower { .. });
                let evidence = self.disk()?.execute(command)?;
                self.external.iter().filter(|_| loses_power).try_for_each(ExternalNode::remount_volumes)?;
                Text(evidence)
            }
            NodeAgentRequest::WatchDisk(spec) => {
                self.disk()?.execute(DiskFaultCommand::Watch { id, spec })?;
                return Ok(None);
            }
            NodeAgentRequest::CountDiskOperations => {
                NodeAgentResponse::DiskOperations(self.disk()?.count_operations()?)
            }
            NodeAgentRequest::SetDevice { path, is_present } => Text(set_device_present(&path, is_present)?),
            NodeAgentRequest::MeasureUsage => {
                let network_owner = self.external.as_ref().and_then(ExternalNode::network_owner);
                Usage(processes::usage(self.members.as_ref(), network_owner)?)
            }
            NodeAgentRequest::Run(job) => {
                self.start_job(id, &job, false)?;
                return Ok(None);
            }
            NodeAgentRequest::RunCheck(command) => {
                self.start_job(id, &NodeAgentJob::Shell(command), true)?;
                return Ok(None);
            }
            NodeAgentRequest::AttachTracer { job_id } => {
                let job = self.jobs.values().find(|job| job.id == job_id);
                let socket = job.and_then(|job| job.tracer_socket.as_ref()).context("its tracer has ended")?;
                self.attach_tracer(socket, self.members.as_ref().context("it is not running")?)?;
                Done
            }
            NodeAgentRequest::SignalJob { job_id, signal } => {
                let jobs = self.jobs.iter().filter(|(_, job)| job.id == job_id);
                for pid in jobs.flat_map(|(&pid, job)| job.subreaper.into_iter().chain([pid])) {
                    // The job may not have made its process group yet, or may just have ended.
                    let _ = process::send_signal(pid, signal);
                    let _ = process::send_signal(Pid::from_raw(-pid.as_raw()), signal);
                }
                Done
            }
        }))
    }

    fn start_node(&mut self, command: &str) -> Result<NodeAgentResponse> {
        ensure!(self.members.is_none(), "it is running already");
        if let Some(external) = &mut self.external {
            self.members = external.attach(&mut self.launcher)?;
            if let Some(resolver) = &mut self.resolver {
                resolver.servers = external.intercept_dns()?;
            }
            let start = external.describe_start();
            self.update_tracer();
            return Ok(NodeAgentResponse::Attached(start));
        }
        if self.disk.is_some() {
            File::create(data_location::START_MARKER)?.set_modified(SystemTime::now())?;
        }
        let held = self.launcher.start_node(command)?;
        self.members = Some(NodeProcessScope::Descendants { main: held.subreaper, adopted: Vec::new() });
        self.update_adopted_subreapers();
        self.update_tracer();
        held.release();
        Ok(NodeAgentResponse::Done)
    }

    /// Sends a signal to all of the node's processes, and returns how many got it. `SIGSTOP` begins a pause, and any
    /// other signal ends it.
    fn signal_node(&mut self, signal: i32) -> Result<usize> {
        let members = self.members.as_ref().context("it is not running")?;
        if signal == libc::SIGSTOP {
            let pause = self.pause.take().unwrap_or_else(|| NodePause::new(members));
            let count = self.send_signal(members, signal)?;
            self.pause = Some(pause);
            return Ok(count);
        }
        if let Some(disk) = self.disk.as_mut().filter(|_| signal == libc::SIGKILL) {
            let frozen = processes::freeze(members)?;
            processes::stop_each_thread(&frozen);
            disk.execute(DiskFaultCommand::AbortHeld)?;
            if disk.is_cached() {
                // The kernel keeps the error of a write-back that a kill cuts short, and the restarted node would get it.
                processes::wait_for_system_calls(&frozen, MAX_WAIT_FOR_CALLS);
            }
        }
        let pause = self.pause.take();
        let count = self.send_signal(members, signal)?;
        if let Some(disk) = self.disk.as_mut().filter(|_| signal == libc::SIGKILL) {
            // Another watch may have caught a call that was waiting behind the first.
            disk.execute(DiskFaultCommand::AbortHeld)?;
        }
        pause.filter(|_| signal == libc::SIGCONT).map_or(Ok(()), NodePause::finish).map(|()| count)
    }

    fn send_signal(&self, members: &NodeProcessScope, signal: i32) -> Result<usize> {
        match &self.external {
            Some(external) => external.signal(signal),
            None => processes::signal_all(members, signal),
        }
    }

    fn set_limit(&mut self, firing: u64, resource: LimitedResource, value: Option<f64>) -> Result<String> {
        if resource == LimitedResource::Transfer {
            return self.disk()?.execute(match value.map(DiskFaultKind::Throttled) {
                Some(kind) => DiskFaultCommand::Activate { firing, fault: FuseDiskFaultRule::for_all_files(kind) },
                None => DiskFaultCommand::Deactivate { firing },
            });
        }
        let evidence = self.launcher.limits.update(firing, resource, value, self.members.as_ref())?;
        if let Some(external) = &self.external {
            external.restore_unused_limits(&self.launcher.limits)?;
        }
        self.launcher.limits.restore_raised_limits();
        if resource == LimitedResource::OpenFiles && value.is_none() {
            self.launcher.limits.check_reapplied()?;
        }
        Ok(evidence)
    }

    fn start_job(&mut self, id: u64, job: &NodeAgentJob, is_check: bool) -> Result<()> {
        let traces_node = matches!(job, NodeAgentJob::FailSyscalls { .. });
        let (tracer_socket, job_socket) = traces_node.then(UnixStream::pair).transpose()?.unzip();
        let agent = Pid::this();
        let run_here = |job: &NodeAgentJob| match (job, &job_socket) {
            (NodeAgentJob::FailSyscalls { fault, seed }, Some(socket)) => {
                let directory = self.external.as_ref().map(ExternalNode::working_directory).transpose()?;
                tracing::fail_syscalls(
                    fault,
                    *seed,
                    directory.as_ref().unwrap_or(&self.launcher.account.directory),
                    socket,
                )
            }
            _ => self.launcher.run_job(job, self.members.as_ref()),
        };
        let ForkedNodeJob { pid, subreaper, output } = match (job, &self.external) {
            (_, Some(external)) => self.launcher.fork_job(job, || external.run_job(job, agent, run_here))?,
            (NodeAgentJob::FaultCommand(command), None) => self.launcher.fork_fault_command(command)?,
            (_, None) => self.launcher.fork_job(job, || run_here(job))?,
        };
        if let Some(external) = &mut self.external {
            external.track_job(job, pid);
        }
        self.command_subreapers.extend(subreaper);
        self.jobs.insert(pid, RunningNodeJob { id, output, subreaper, tracer_socket, is_check });
        Ok(())
    }
}
