//! Moves pending signals between the real kernel and the task table.
//!
//! The real kernel knows one thread of each process, so it holds pending signals only for the thread that is running.
//! It then delivers them when they are unblocked, and shows them to `sigpending` and `signalfd`. Before another thread
//! runs, and before a fork, they are taken back.

use super::VirtualKernel;
use anyhow::{Result, ensure};
use libc::*;
use linux::tracee::{SCRATCH, SignalInfo, Tracee};

const SIGNAL_SET_BYTES: u64 = 8;

/// What a process does with a signal.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SignalDisposition {
    Ignored,
    /// The signal kills or stops the process.
    Default,
    Handled {
        restarts_calls: bool,
    },
}

/// Whether a signal has no effect on a process that has not asked for it.
pub(crate) fn is_ignored_by_default(signal: i32) -> bool {
    matches!(signal, SIGCHLD | SIGCONT | SIGURG | SIGWINCH)
}

impl SignalDisposition {
    pub fn read(tracee: &mut Tracee, signal: i32) -> Result<Self> {
        tracee.checked_syscall(SYS_rt_sigaction, &[signal as u64, 0, SCRATCH, SIGNAL_SET_BYTES])?;
        let [handler, flags] = tracee.read_words(SCRATCH)?;
        Ok(match handler as usize {
            SIG_IGN => Self::Ignored,
            SIG_DFL if is_ignored_by_default(signal) => Self::Ignored,
            SIG_DFL => Self::Default,
            _ => Self::Handled { restarts_calls: flags & SA_RESTART as u64 != 0 },
        })
    }
}

/// Takes the next signal out of the real kernel's queues, which give those of the thread first.
fn dequeue(tracee: &mut Tracee) -> Result<SignalInfo> {
    let (set, no_timeout, info) = (SCRATCH, SCRATCH + 8, SCRATCH + 24);
    tracee.write_words(set, &[u64::MAX, 0, 0])?;
    let signal = tracee.syscall(SYS_rt_sigtimedwait, &[set, info, no_timeout, SIGNAL_SET_BYTES])?;
    ensure!(signal > 0, "a pending signal of the run has vanished");
    Ok(SignalInfo(tracee.read_words(info)?))
}

impl VirtualKernel {
    /// Takes the signals that are pending for the current thread and its process back from the real kernel.
    pub(crate) fn collect_pending_signals(&mut self, tracee: &mut Tracee) -> Result<()> {
        while tracee.has_pending_signal()? {
            let is_for_thread = tracee.has_pending_thread_signal()?;
            let info = self.with_virtual_sender(dequeue(tracee)?);
            match is_for_thread {
                true => self.tasks.current_thread_mut().pending.add(info),
                false => self.tasks.current_process_mut().pending.add(info),
            }
        }
        Ok(())
    }

    /// Hands the signals that are pending for the current thread and its process to the real kernel, except for the two
    /// that a tracer cannot intercept. Returns whether there were any.
    pub(crate) fn queue_pending_signals(&mut self, tracee: &mut Tracee) -> Result<bool> {
        let set = !(scheduler::signal_bit(SIGKILL) | scheduler::signal_bit(SIGSTOP));
        let pid = tracee.pid().as_raw() as u64;
        let mut has_queued = false;
        // A process may give any details to a signal that it sends to itself.
        while let Some(info) = self.tasks.current_thread_mut().pending.take(set) {
            tracee.write_words(SCRATCH, &info.0)?;
            tracee.checked_syscall(SYS_rt_tgsigqueueinfo, &[pid, pid, info.signal() as u64, SCRATCH])?;
            has_queued = true;
        }
        while let Some(info) = self.tasks.current_process_mut().pending.take(set) {
            tracee.write_words(SCRATCH, &info.0)?;
            tracee.checked_syscall(SYS_rt_sigqueueinfo, &[pid, info.signal() as u64, SCRATCH])?;
            has_queued = true;
        }
        Ok(has_queued)
    }

    /// Replaces the real process id in the signals with which the kernel answers a write.
    pub(crate) fn with_virtual_sender(&self, mut info: SignalInfo) -> SignalInfo {
        if info.is_user_sent() && matches!(info.signal(), SIGPIPE | SIGXFSZ) {
            info.set_sender(self.tasks.current_process_id());
        }
        info
    }
}
