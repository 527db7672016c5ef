//! The node agent's main loop, which waits for requests, for log output and for its children to end.

use super::log::NodeLogReader;
use crate::child::{CapturedOutput, shell_status};
use crate::data_location;
use crate::disk::{DiskFaultCommand, DiskFaultKind, FuseDiskFaultRule, FuseDiskHandle};
use crate::external::ExternalNode;
use crate::jobs::NodeProcessLauncher;
use crate::limits::LimitedResource;
use crate::processes::{self, NodeProcessScope};
use crate::protocol::{
    NodeAgentEvent, NodeAgentJob, NodeAgentMessage, NodeAgentRequest, NodeAgentRequestWithId, NodeAgentResponse,
};
use anyhow::{Context, Result, bail, ensure};
use channel::JsonLinesChannel;
use linux::process::{self, Pid};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::PipeReader;
use std::os::fd::AsFd;
use std::time::{Instant, SystemTime};

/// How often a limit on open files is put on the node's processes again, in milliseconds.
const REAPPLY_INTERVAL_MS: u16 = 20;

/// The state of a node agent whose host is set up.
pub struct NodeAgent<'a> {
    channel: &'a mut JsonLinesChannel,
    launcher: NodeProcessLauncher,
    disk: Option<FuseDiskHandle>,
    log: NodeLogReader,
    /// The node's processes, or `None` while the node is down.
    members: Option<NodeProcessScope>,
    /// The state that only the agent of an external node has.
    external: Option<ExternalNode>,
    jobs: FxHashMap<Pid, RunningNodeJob>,
}

/// A job whose process has not been reaped yet.
struct RunningNodeJob {
    /// The id of the request that started the job, which is answered when the job ends.
    id: u64,
    output: CapturedOutput,
}

/// Which of the agent's inputs can be read without blocking.
struct ReadableAgentInputs {
    has_request: bool,
    has_log: bool,
    has_sigchld: bool,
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
        log: PipeReader,
        external: Option<ExternalNode>,
    ) -> Self {
        Self {
            channel,
            launcher,
            disk,
            log: NodeLogReader::new(log),
            members: None,
            external,
            jobs: FxHashMap::default(),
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
            let reapply_timeout = self.launcher.limits.needs_reapply().then_some(REAPPLY_INTERVAL_MS);
            let external_timeout = self.external.as_ref().and_then(ExternalNode::poll_timeout);
            let timeout = external_timeout.into_iter().chain(reapply_timeout).min();
            let ready = self.wait_for_input(&signals, timeout.into())?;
            if reapply_timeout.is_some() && last_reapplied.elapsed().as_millis() >= REAPPLY_INTERVAL_MS.into() {
                last_reapplied = Instant::now();
                self.launcher.limits.reapply(self.members.as_ref());
            }
            if ready.has_log {
                self.forward_log()?;
            }
            if ready.has_sigchld {
                signals.read_signal()?;
                self.reap_children(&signals)?;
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

    fn wait_for_input(&self, signals: &SignalFd, timeout: PollTimeout) -> Result<ReadableAgentInputs> {
        let inputs = [self.channel.socket().as_fd(), self.log.as_fd(), signals.as_fd()];
        let inputs = inputs.into_iter().chain(self.external.as_ref().and_then(ExternalNode::pidfd));
        let mut inputs: Vec<_> = inputs.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut inputs, timeout) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let [has_request, has_log, has_sigchld] = std::array::from_fn(|index| inputs[index].any() == Some(true));
        Ok(ReadableAgentInputs { has_request, has_log, has_sigchld })
    }

    fn send_event(&self, event: NodeAgentEvent) -> Result<()> {
        Ok(self.channel.send(&NodeAgentMessage::Event(event))?)
    }

    fn poll_external_node(&mut self) -> Result<()> {
        let Some(external) = &mut self.external else { return Ok(()) };
        let Some(event) = external.poll_event(&mut self.launcher.limits)? else { return Ok(()) };
        self.members = None;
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
            if matches!(self.members, Some(NodeProcessScope::DescendantsOf(subreaper)) if subreaper == pid) {
                self.members = None;
                let rest = self.log.take_unfinished_line();
                self.send_log(rest)?;
                self.send_event(NodeAgentEvent::Exited(shell_status(status)))?;
            } else if let Some(RunningNodeJob { id, output }) = self.jobs.remove(&pid) {
                reply(self.channel, id, output.into_result(status).map(NodeAgentResponse::Text))?;
            } else if let Some(disk) = self.disk.as_mut().filter(|disk| disk.server_pid() == pid) {
                // The node would be blamed for the I/O errors that follow.
                return Err(disk.server_failure(status));
            }
        }
        Ok(())
    }

    /// Carries out a request. Returns `None` for a job, which is answered when it ends.
    fn handle_request(&mut self, id: u64, request: NodeAgentRequest) -> Result<Option<NodeAgentResponse>> {
        use NodeAgentResponse::{Done, Signalled, Text, Usage};
        if let Some(external) = &mut self.external {
            external.journal_request(&request)?;
        }
        Ok(Some(match request {
            NodeAgentRequest::SetUp(_) => bail!("the host is set up already"),
            NodeAgentRequest::Start(command) => self.start_node(&command)?,
            NodeAgentRequest::Signal(signal) => {
                let members = self.members.as_ref().context("it is not running")?;
                let processes = match &self.external {
                    Some(external) => external.signal(signal)?,
                    None => processes::signal_all(members, signal)?,
                };
                Signalled { processes }
            }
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
                let clock = self.launcher.clock.as_mut();
                let clock = clock.context("it has no clock of its own, as the file has no such fault for it")?;
                Text(clock.apply_change(firing, change)?)
            }
            NodeAgentRequest::Disk(command) => Text(self.disk()?.execute(command)?),
            NodeAgentRequest::SetDevice { path, is_present } => Text(set_device_present(&path, is_present)?),
            NodeAgentRequest::MeasureUsage => {
                let network_owner = self.external.as_ref().and_then(ExternalNode::network_owner);
                Usage(processes::usage(self.members.as_ref(), network_owner)?)
            }
            NodeAgentRequest::Run(job) => {
                self.start_job(id, &job)?;
                return Ok(None);
            }
            NodeAgentRequest::SignalJob { job_id, signal } => {
                for (&pid, _) in self.jobs.iter().filter(|(_, job)| job.id == job_id) {
                    // The job may not have made its process group yet, or may just have ended.
                    let _ = process::send_signal(Pid::from_raw(-pid.as_raw()), signal);
                    let _ = process::send_signal(pid, signal);
                }
                Done
            }
        }))
    }

    fn start_node(&mut self, command: &str) -> Result<NodeAgentResponse> {
        ensure!(self.members.is_none(), "it is running already");
        if let Some(external) = &mut self.external {
            self.members = external.attach(&mut self.launcher)?;
            return Ok(NodeAgentResponse::Addresses(external.addresses()));
        }
        if self.disk.is_some() {
            File::create(data_location::START_MARKER)?.set_modified(SystemTime::now())?;
        }
        self.members = Some(NodeProcessScope::DescendantsOf(self.launcher.start_node(command)?));
        Ok(NodeAgentResponse::Done)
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

    fn start_job(&mut self, id: u64, job: &NodeAgentJob) -> Result<()> {
        let agent = Pid::this();
        let run_here = |job: &NodeAgentJob| self.launcher.run_job(job, self.members.as_ref());
        let (pid, output) = self.launcher.fork_job(job, || match &self.external {
            Some(external) => external.run_job(job, agent, run_here),
            None => run_here(job),
        })?;
        if let Some(external) = &mut self.external {
            external.track_job(job, pid);
        }
        self.jobs.insert(pid, RunningNodeJob { id, output });
        Ok(())
    }
}
