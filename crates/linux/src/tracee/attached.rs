//! Processes that were running already, with the threads and children that they go on to make.
//!
//! They stop before and after each system call, both as [`Stop::Returned`]. They go free when the tracer exits.

use super::{Tracee, TraceeStop, ptrace};
use crate::process::{self, ANY_CHILD, Pid};
use crate::status::ProcStatus;
use anyhow::{Context, Result, ensure};
use libc::*;
use rustc_hash::FxHashMap;
use std::fs;
use std::mem::ManuallyDrop;
use std::time::Duration;

/// Dropping a tracee would kill it.
pub struct AttachedProcesses(FxHashMap<Pid, ManuallyDrop<Tracee>>);

impl AttachedProcesses {
    /// Each thread is soon heard of as [`Stop::Paused`]. The caller can have no children.
    pub fn attach(processes: &[Pid]) -> Result<Self> {
        process::block_sigchld()?;
        let options =
            PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC;
        let tasks = || processes.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).flatten().flatten();
        let threads = || tasks().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
        let seize = |thread| {
            let seized = ptrace(PTRACE_SEIZE, thread, 0, options as usize);
            if seized.and_then(|_| ptrace(PTRACE_INTERRUPT, thread, 0, 0)).is_ok() {
                return Ok(true);
            }
            // It may just have ended, or have been made by one that is traced already.
            let tracer = ProcStatus::for_pid(thread).and_then(|status| status.number("TracerPid", 10)).unwrap_or(0);
            ensure!([0, Pid::this().as_raw() as u64].contains(&tracer), "another fault is tracing its processes");
            Ok(false)
        };
        let round = || threads().try_fold(false, |is_any_new, thread| anyhow::Ok(seize(thread)? | is_any_new));
        ensure!(round()?, "its processes are ending, or cannot be traced");
        // One that was not traced yet may have made another since the list was read.
        while round()? {}
        Ok(Self(FxHashMap::default()))
    }

    /// The next thread to stop, if one does within `patience`. It stays so until it is released.
    pub fn next_stop(&mut self, timeout: Duration) -> Result<Option<(&mut Tracee, TraceeStop)>> {
        let Some((pid, status)) = process::wait_raw_timeout(ANY_CHILD, timeout).context("its processes have ended")?
        else {
            return Ok(None);
        };
        if !WIFSTOPPED(status) {
            self.0.remove(&pid);
            return Ok(None);
        }
        // A stop signal took effect, and lasts until SIGCONT.
        if status >> 16 == PTRACE_EVENT_STOP && WSTOPSIG(status) != SIGTRAP {
            let _ = ptrace(PTRACE_LISTEN, pid, 0, 0);
            return Ok(None);
        }
        let thread = self.0.entry(pid).or_insert_with(|| ManuallyDrop::new(Tracee::from_stopped(pid)));
        // If this fails it has been killed, which is heard of next.
        Ok(thread
            .decode_status(status)
            .ok()
            .map(|stop| (&mut **thread, if status >> 16 == 0 { stop } else { TraceeStop::Paused })))
    }

    /// Lets a thread go on from `stop`, with the signal that it was about to get.
    pub fn resume(thread: &mut Tracee, stop: TraceeStop) {
        // The same goes for a failure here.
        let _ = thread.restart(PTRACE_SYSCALL, if let TraceeStop::Signal(signal) = stop { signal } else { 0 });
    }
}
