//! Tracing of a program with all its threads and descendants, which run concurrently.

use super::attached::seize_new_threads;
use super::events::wait_for_any;
use super::ptrace::{self, PtraceRestartMode, event_of};
use super::thread::{PTRACE_OPTIONS, read_launch_error, report_launch_error};
use super::{Tracee, TraceeEvent, TraceeSet, TraceeStop};
use crate::process::{self, ANY_CHILD, Pid};
use crate::status::ProcStatus;
use anyhow::{Context, Result};
use libc::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

const FOLLOW_FORK_OPTIONS: i32 = PTRACE_OPTIONS | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK;

/// A traced program with all its threads and descendants. Dropping the tree kills them all. The caller must have no
/// other children while it exists, because waiting for the tree would reap them.
pub struct TracedProcessTree {
    /// The init process above the program, which adopts orphans and runs none of the program's code.
    init: Pid,
    tracees: FxHashMap<Pid, Tracee>,
    /// Children whose first stop arrived before their parent's fork event. They wait for that event.
    early_children: FxHashSet<Pid>,
    /// Exits that are still to be reported although `waitpid` will not return them, with their raw statuses.
    pending_exits: Vec<(Pid, i32)>,
    /// Carries the reason if the program cannot be started.
    error_pipe: PipeReader,
}

impl TracedProcessTree {
    /// Starts an init process that runs `prepare` and then forks a child that runs `exec`. `namespaces` holds the
    /// `CLONE_NEW*` flags for the init process.
    pub fn launch(
        namespaces: i32,
        prepare: impl FnOnce() -> Result<()>,
        exec: impl FnOnce() -> anyhow::Error,
    ) -> Result<Self> {
        process::block_sigchld()?;
        let (error_reader, error_writer) = io::pipe()?;
        // The init process waits on this pipe until it is traced.
        let (mut go_reader, mut go_writer) = io::pipe()?;
        let init = process::fork_in_namespaces(namespaces, move || {
            let give_up = |error: anyhow::Error| report_launch_error(&error_writer, &error);
            let start = || {
                process::reset_signals()?;
                go_reader.read_exact(&mut [0])?;
                nix::sys::prctl::set_child_subreaper(true)?;
                prepare()?;
                process::fork(|| give_up(exec()))
            };
            start().map_or_else(give_up, |_| process::run_as_init())
        })?;
        let tree = Self::new(init, error_reader);
        ptrace::seize(init, FOLLOW_FORK_OPTIONS).context("ptrace is not allowed")?;
        go_writer.write_all(&[0])?;
        Ok(tree)
    }

    /// Traces an existing single-threaded process that is not a child of this one, and all that it goes on to start.
    /// They get no namespaces, and are killed when this process exits.
    pub fn adopt(pid: Pid) -> Result<Self> {
        let mut tree = Self::empty()?;
        ptrace::seize(pid, FOLLOW_FORK_OPTIONS).context("ptrace is not allowed")?;
        tree.tracees.insert(pid, Tracee::from_stopped(pid));
        Ok(tree)
    }

    /// Makes a tree without any process, for [`Self::adopt_running`].
    pub fn empty() -> Result<Self> {
        process::block_sigchld()?;
        Ok(Self::new(Pid::this(), io::pipe()?.0))
    }

    pub fn contains(&self, thread: Pid) -> bool {
        self.tracees.contains_key(&thread)
    }

    /// Adds a running process as [`Self::adopt`] does, and [interrupts](Self::interrupt) each of its threads. Returns
    /// false if it has ended, or if it is traced already because the tree has just started it.
    pub fn adopt_running(&mut self, pid: Pid) -> Result<bool> {
        let mut is_new = false;
        loop {
            // A thread that was not traced yet may have created another since the list was read.
            let seized = seize_new_threads(&[pid], FOLLOW_FORK_OPTIONS)?;
            if seized.is_empty() {
                return Ok(is_new);
            }
            is_new |= seized.contains(&pid);
            for thread in seized {
                self.tracees.entry(thread).or_insert_with(|| Tracee::from_stopped(thread));
            }
        }
    }

    fn new(init: Pid, error_pipe: PipeReader) -> Self {
        Self {
            init,
            tracees: FxHashMap::default(),
            early_children: FxHashSet::default(),
            pending_exits: Vec::new(),
            error_pipe,
        }
    }

    /// Returns the reason why the program ended before its exec.
    pub fn launch_error(&mut self) -> anyhow::Error {
        read_launch_error(&mut self.error_pipe)
    }

    /// Keeps track of forks, clones and execs, and returns the event that a stop amounts to, if any.
    fn handle_stop(&mut self, pid: Pid, status: i32) -> Result<Option<TraceeEvent>> {
        let related_pid = || ptrace::event_message(pid).map(|number| Pid::from_raw(number as i32));
        let has_spawned = matches!(event_of(status), PTRACE_EVENT_CLONE | PTRACE_EVENT_FORK | PTRACE_EVENT_VFORK);
        let mut spawned = None;
        if has_spawned {
            spawned = self.add_child(pid, related_pid()?);
        } else if event_of(status) == PTRACE_EVENT_EXEC {
            // A thread that execs takes over the id of its process, and its former id is never reported as exited.
            let former_id = related_pid()?;
            if former_id != pid {
                self.pending_exits.push((former_id, 0));
            }
        } else if ptrace::is_group_stop(status) {
            ptrace::listen(pid)?;
            return Ok(None);
        }
        match self.tracees.get_mut(&pid) {
            Some(tracee) => {
                let stop = tracee.decode_status(status)?;
                Ok(spawned.or(Some(TraceeEvent::Stopped(pid, if has_spawned { TraceeStop::Paused } else { stop }))))
            }
            None if pid == self.init => {
                ptrace::restart(pid, PtraceRestartMode::Continue, 0)?;
                Ok(spawned)
            }
            None => {
                self.early_children.insert(pid);
                Ok(None)
            }
        }
    }

    /// Registers a new thread or process. Returns `None` for one that was killed at once and has been reaped already.
    fn add_child(&mut self, parent: Pid, child: Pid) -> Option<TraceeEvent> {
        let leader = ProcStatus::for_pid(child).and_then(|status| status.number("Tgid", 10));
        if self.early_children.remove(&child) {
            // This fails only if the child has been killed, and its exit is then reported.
            let _ = ptrace::restart(child, PtraceRestartMode::Continue, 0);
        }
        let is_thread = leader.ok()? != child.as_raw() as u64;
        self.tracees.insert(child, Tracee::from_stopped(child));
        Some(TraceeEvent::Spawned { parent: (parent != self.init).then_some(parent), child, is_thread })
    }

    /// Forgets a thread that has exited, and returns whether it was known.
    fn remove(&mut self, pid: Pid) -> bool {
        let Some(mut tracee) = self.tracees.remove(&pid) else { return false };
        // Without a status, dropping the tracee would kill whichever process has its id by then.
        tracee.exit_status = Some(0);
        true
    }

    /// Makes a running thread stop soon. It is reported as [`TraceeStop::Paused`] unless it has another reason to stop.
    pub fn interrupt(&self, pid: Pid) {
        // This fails only if the thread has just exited, which is reported as an event of its own.
        let _ = ptrace::interrupt(pid);
    }
}

impl TraceeSet for TracedProcessTree {
    fn next_event(&mut self, timeout: Duration) -> Result<Option<TraceeEvent>> {
        let change = match self.pending_exits.pop() {
            Some(exit) => Some(exit),
            None => wait_for_any(timeout)?,
        };
        let Some((pid, status)) = change else { return Ok(None) };
        if !WIFSTOPPED(status) {
            if pid == self.init {
                return Err(self.launch_error());
            }
            self.early_children.remove(&pid);
            return Ok(self.remove(pid).then(|| TraceeEvent::Exited(pid, ExitStatus::from_raw(status))));
        }
        match self.handle_stop(pid, status) {
            Err(_) if self.has_died(pid) => Ok(None),
            event => event,
        }
    }

    fn tracee_mut(&mut self, pid: Pid) -> Result<&mut Tracee> {
        self.tracees.get_mut(&pid).context("a thread of the run went unnoticed")
    }

    fn has_died(&mut self, pid: Pid) -> bool {
        if let Some(status) = self.tracees.get(&pid).and_then(|tracee| tracee.exit_status) {
            self.pending_exits.push((pid, status));
            return true;
        }
        !ptrace::is_stopped(pid)
    }
}

impl Drop for TracedProcessTree {
    fn drop(&mut self) {
        // Without a PID namespace, killing the init process does not kill the others. Killing fails only for a process
        // that has already ended.
        let kill = |pid| drop(process::send_signal(pid, SIGKILL));
        for tracee in self.tracees.values_mut() {
            // With a status, the tracee's own `drop` leaves the waiting to the loop below.
            if tracee.exit_status.replace(0).is_none() {
                kill(tracee.pid);
            }
        }
        self.early_children.drain().for_each(kill);
        let is_alive = process::wait_for_change(self.init, WNOHANG)
            .is_ok_and(|change| change.is_none_or(|(_, status)| WIFSTOPPED(status)));
        if is_alive {
            kill(self.init);
        }
        while let Ok(Some((pid, status))) = process::wait_for_change(ANY_CHILD, 0) {
            // A process that is only stopped was created after the others were killed.
            if WIFSTOPPED(status) {
                kill(pid);
            }
        }
    }
}
