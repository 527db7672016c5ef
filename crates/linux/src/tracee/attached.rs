//! Tracing of processes that were already running, with the threads and children that they go on to create.

use super::events::wait_for_any;
use super::ptrace::{self, event_of};
use super::{Tracee, TraceeEvent, TraceeSet, TraceeStop};
use crate::process::{self, Pid};
use crate::status::ProcStatus;
use anyhow::{Context, Result, ensure};
use libc::*;
use rustc_hash::FxHashMap;
use std::mem::ManuallyDrop;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, io};

const ATTACH_OPTIONS: i32 =
    PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC;

/// Running processes that this process has attached to with ptrace. They are released, not killed, when it exits.
///
/// They have no seccomp filter that selects system calls, so they stop at every call or at none. Forks and execs are
/// reported as [`TraceeStop::Paused`].
pub struct AttachedProcesses {
    /// The threads that have stopped at least once. They are never dropped, since dropping a [`Tracee`] kills it.
    threads: FxHashMap<Pid, ManuallyDrop<Tracee>>,
}

/// Lists the threads of a process, or none if the process has ended.
fn threads_of(process: Pid) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

/// Attaches to the threads that are not traced yet with these `PTRACE_O_*` flags, interrupts them, and returns them.
pub(super) fn seize_new_threads(processes: &[Pid], options: i32) -> Result<Vec<Pid>> {
    let mut seized = Vec::new();
    for thread in processes.iter().copied().flat_map(threads_of) {
        if ptrace::seize(thread, options).and_then(|()| ptrace::interrupt(thread)).is_ok() {
            seized.push(thread);
            continue;
        }
        // The thread may just have ended, or this process may trace it already.
        let tracer = ProcStatus::for_pid(thread).and_then(|status| status.number("TracerPid", 10)).unwrap_or(0);
        ensure!([0, Pid::this().as_raw() as u64].contains(&tracer), "another fault is tracing its processes");
    }
    Ok(seized)
}

/// Keeps the parent of a process from learning of its death until the caller has reaped it, as the kernel tells a
/// tracer first. The process must be stopped, and about to be killed.
pub fn delay_exit_notification(process: Pid) -> io::Result<()> {
    ptrace::seize(process, 0)
}

impl AttachedProcesses {
    /// Makes a set without any process. The caller must have no children, because waiting for the threads would reap
    /// them.
    pub fn new() -> Result<Self> {
        process::block_sigchld()?;
        Ok(Self { threads: FxHashMap::default() })
    }

    /// Makes a set of `processes`. Fails if none of them can be traced.
    pub fn attach(processes: &[Pid]) -> Result<Self> {
        let mut attached = Self::new()?;
        ensure!(attached.add(processes)?, "its processes are ending, or cannot be traced");
        Ok(attached)
    }

    pub fn contains(&self, thread: Pid) -> bool {
        self.threads.contains_key(&thread)
    }

    /// Attaches to every thread of those `processes` that are not in the set, and returns whether there were any. Each
    /// thread is soon reported as [`TraceeStop::Paused`].
    pub fn add(&mut self, processes: &[Pid]) -> Result<bool> {
        let new: Vec<_> = processes.iter().copied().filter(|pid| !self.threads.contains_key(pid)).collect();
        let found_new = !seize_new_threads(&new, ATTACH_OPTIONS)?.is_empty();
        // A thread that was not traced yet may have created another since the list was read.
        while found_new && !seize_new_threads(&new, ATTACH_OPTIONS)?.is_empty() {}
        Ok(found_new)
    }

    fn decode_stop(&mut self, pid: Pid, status: i32) -> Result<Option<TraceeStop>> {
        if ptrace::is_group_stop(status) {
            ptrace::listen(pid)?;
            return Ok(None);
        }
        let thread = self.threads.entry(pid).or_insert_with(|| ManuallyDrop::new(Tracee::from_stopped(pid)));
        Ok(Some(match thread.decode_status(status)? {
            _ if event_of(status) != 0 => TraceeStop::Paused,
            // Entries and exits have the same status, but the kernel presets this result before it makes a call.
            TraceeStop::SyscallExit if thread.registers.syscall_result() == -i64::from(ENOSYS) => {
                TraceeStop::SyscallEntry { foreign: false }
            }
            stop => stop,
        }))
    }
}

impl TraceeSet for AttachedProcesses {
    fn next_event(&mut self, timeout: Duration) -> Result<Option<TraceeEvent>> {
        let Some((pid, status)) = wait_for_any(timeout)? else { return Ok(None) };
        if !WIFSTOPPED(status) {
            self.threads.remove(&pid);
            return Ok(Some(TraceeEvent::Exited(pid, ExitStatus::from_raw(status))));
        }
        match self.decode_stop(pid, status) {
            Err(_) if self.has_died(pid) => Ok(None),
            stop => Ok(stop?.map(|stop| TraceeEvent::Stopped(pid, stop))),
        }
    }

    fn tracee_mut(&mut self, thread: Pid) -> Result<&mut Tracee> {
        Ok(&mut **self.threads.get_mut(&thread).context("a traced thread went unnoticed")?)
    }

    fn has_died(&mut self, thread: Pid) -> bool {
        !ptrace::is_stopped(thread)
    }
}
