//! What a stop loop needs from the threads that it traces.

use super::ptrace::PtraceRestartMode;
use super::{Tracee, TraceeStop};
use crate::process::{self, ANY_CHILD, Pid};
use anyhow::{Context, Result};
use std::fmt;
use std::process::ExitStatus;
use std::time::Duration;

/// A change in the state of a traced thread.
pub enum TraceeEvent {
    /// The thread has stopped, and stays stopped until it is resumed.
    Stopped(Pid, TraceeStop),
    /// A thread or process was created. The child runs, and the parent is stopped. The traced program itself is
    /// reported without a parent.
    Spawned {
        parent: Option<Pid>,
        child: Pid,
        is_thread: bool,
    },
    Exited(Pid, ExitStatus),
}

/// One or more threads under ptrace, whose stops can be awaited together.
pub trait TraceeSet {
    /// Waits for the next event. Returns `None` after `timeout`, or after a change that needs no handling.
    fn next_event(&mut self, timeout: Duration) -> Result<Option<TraceeEvent>>;

    /// Gives access to the registers and memory of a stopped thread.
    fn tracee_mut(&mut self, thread: Pid) -> Result<&mut Tracee>;

    /// Whether a thread that was stopped has since been killed, which explains any error in handling its stop.
    fn has_died(&mut self, thread: Pid) -> bool;

    /// Resumes a stopped thread, and delivers `signal` unless that is 0. With `stop_at_syscalls`, the thread stops
    /// again when it next leaves or enters a system call.
    fn resume_thread(&mut self, thread: Pid, signal: i32, stop_at_syscalls: bool) -> Result<()> {
        let mode = if stop_at_syscalls { PtraceRestartMode::UntilSyscall } else { PtraceRestartMode::Continue };
        self.tracee_mut(thread)?.restart(mode, signal).context("ptrace")
    }
}

/// The error of [`TraceeSet::next_event`] when no thread is left to wait for.
#[derive(Debug)]
pub struct AllTraceesExited;

impl fmt::Display for AllTraceesExited {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("its processes have ended")
    }
}

impl std::error::Error for AllTraceesExited {}

/// Waits up to `timeout` for any tracee or child to change state, and returns its id and raw wait status.
pub(super) fn wait_for_any(timeout: Duration) -> Result<Option<(Pid, i32)>> {
    match process::wait_raw_timeout(ANY_CHILD, timeout) {
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => Err(error).context(AllTraceesExited),
        change => Ok(change?),
    }
}

/// Lets the stop loop serve a single thread. The thread's watchdog limits each wait, and the timeout is ignored.
impl TraceeSet for Tracee {
    fn next_event(&mut self, _: Duration) -> Result<Option<TraceeEvent>> {
        Ok(Some(TraceeEvent::Stopped(self.pid(), self.wait_for_stop()?)))
    }

    fn tracee_mut(&mut self, _: Pid) -> Result<&mut Tracee> {
        Ok(self)
    }

    /// Always false: no other thread of the run can kill a single tracee, so its death is an error to report.
    fn has_died(&mut self, _: Pid) -> bool {
        false
    }
}
