//! Keeps a `syscall` fault on all of a node's processes, whenever and however they come to belong to it.
//!
//! One job traces the node for as long as the fault lasts. The node agent tells it of each start of the node, and waits
//! for its answer. A container or a unit also gains processes that descend from none of its own, so there the job
//! watches the cgroup.

use crate::processes::{self, NodeProcessScope};
use anyhow::{Context, Result, anyhow};
use linux::process::Pid;
use linux::tracee::{AllTraceesExited, AttachedProcesses, Tracee, TraceeEvent, TraceeSet};
use models::live::LiveSyscallFault;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How often the job looks for a request of the agent's, and for new processes in the node's cgroup.
const CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// A node agent's request that its tracing job attach to the node.
#[derive(Serialize, Deserialize)]
struct TracerAttachRequest {
    /// The node's processes. Those that they have forked since are attached to as well.
    pids: Vec<i32>,
    /// The node's cgroup, if every process in it belongs to the node.
    cgroup: Option<PathBuf>,
    /// Whether launchers are left to another tracer, and attached to only once they run their program.
    spares_launchers: bool,
}

/// Has the tracing job at the other end of `socket` attach to the node's processes, and waits until it has.
pub fn attach_tracer(socket: &UnixStream, members: &NodeProcessScope, spares_launchers: bool) -> Result<()> {
    let pids = members.pids().into_iter().map(Pid::as_raw).collect();
    channel::send(
        socket,
        &TracerAttachRequest { pids, cgroup: members.cgroup().map(PathBuf::from), spares_launchers },
    )?;
    let answer: Option<Result<(), String>> = channel::receive_unbuffered(socket)?;
    answer.context("its tracer has ended")?.map_err(|reason| anyhow!(reason))
}

/// Fails the system calls of the processes that the `agent` names, until `SIGTERM` arrives. Returns the evidence. The
/// calling process must be a job's own.
pub fn fail_syscalls(fault: &LiveSyscallFault, seed: u64, directory: &Path, agent: &UnixStream) -> Result<String> {
    let processes = TracedNodeProcesses {
        attached: AttachedProcesses::new()?,
        agent,
        cgroup: None,
        spares_launchers: false,
        next_check: Instant::now(),
    };
    fault.inject(processes, processes::is_launcher, directory, SeededRng::new(seed, 0))
}

/// The traced processes of a node. The set gains processes as the node does, and is empty while the node is down.
struct TracedNodeProcesses<'a> {
    attached: AttachedProcesses,
    agent: &'a UnixStream,
    /// The cgroup that is watched. Docker and systemd give it the same path after a restart.
    cgroup: Option<PathBuf>,
    spares_launchers: bool,
    next_check: Instant,
}

impl TracedNodeProcesses<'_> {
    fn attach_to_new_processes(&mut self) -> Result<()> {
        if poll(&mut [PollFd::new(self.agent.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1) {
            let request = channel::receive_unbuffered(self.agent)?.context("the node's agent has ended")?;
            let attached = self.attach(request);
            channel::send(self.agent, &attached.as_ref().map_err(|error| format!("{error:#}")))?;
            attached?;
        }
        if let Some(cgroup) = &self.cgroup {
            self.add(processes::in_cgroup(cgroup))?;
        }
        Ok(())
    }

    /// Attaches to those of `pids` that are new, and returns whether there were any.
    fn add(&mut self, mut pids: Vec<Pid>) -> Result<bool> {
        pids.retain(|&pid| !(self.spares_launchers && !self.attached.contains(pid) && processes::may_be_launcher(pid)));
        self.attached.add(&pids)
    }

    fn attach(&mut self, TracerAttachRequest { pids, cgroup, spares_launchers }: TracerAttachRequest) -> Result<()> {
        self.cgroup = cgroup;
        self.spares_launchers = spares_launchers;
        let with_descendants = |&pid: &i32| NodeProcessScope::Tree(Pid::from_raw(pid)).pids();
        // A process can fork unseen until it is traced.
        while self.add(pids.iter().flat_map(with_descendants).collect())? {}
        Ok(())
    }
}

impl TraceeSet for TracedNodeProcesses<'_> {
    fn next_event(&mut self, timeout: Duration) -> Result<Option<TraceeEvent>> {
        if self.next_check <= Instant::now() {
            self.attach_to_new_processes()?;
            self.next_check = Instant::now() + CHECK_INTERVAL;
        }
        let timeout = timeout.min(CHECK_INTERVAL);
        match self.attached.next_event(timeout) {
            Err(error) if error.is::<AllTraceesExited>() => {
                std::thread::sleep(timeout);
                Ok(None)
            }
            event => event,
        }
    }

    fn tracee_mut(&mut self, thread: Pid) -> Result<&mut Tracee> {
        self.attached.tracee_mut(thread)
    }

    fn has_died(&mut self, thread: Pid) -> bool {
        self.attached.has_died(thread)
    }
}
