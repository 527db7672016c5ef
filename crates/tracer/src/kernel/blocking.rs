//! How a system call waits in exact mode. The real kernel never blocks: the call is tried, and if it cannot finish, its
//! thread is marked as blocked. The scheduler has the call tried again when something may have changed.

use super::signal_queue::SignalDisposition;
use super::{SyscallDisposition, SyscallHandlerContext};
use anyhow::Result;
use scheduler::{BlockedSyscall, WakeCondition, signal_bit};

/// What a system call that cannot finish yet waits for.
pub(super) struct SyscallWait {
    pub until: WakeCondition,
    /// The virtual time at which the call times out.
    pub deadline: Option<u64>,
    /// What the call has achieved so far, which its next attempt is told.
    pub progress: u64,
    /// The signal mask that the call installs while it waits.
    pub temporary_mask: Option<u64>,
    /// The blocked signals that the call itself accepts.
    pub awaited_signals: u64,
    /// Whether the call starts again after a signal handler that has `SA_RESTART`.
    pub is_restartable: bool,
}

/// How an attempt to wait has ended.
pub(super) enum SyscallWaitOutcome {
    Blocked,
    TimedOut,
    /// A signal is about to be delivered, after which the call may start again.
    Interrupted {
        restarts: bool,
    },
}

impl SyscallWait {
    /// A wait after which a signal handler always makes the call fail with `EINTR`.
    pub fn new(until: WakeCondition, deadline: Option<u64>) -> Self {
        Self { until, deadline, progress: 0, temporary_mask: None, awaited_signals: 0, is_restartable: false }
    }

    /// A wait that can be restarted, unless it has a deadline.
    pub fn restartable(until: WakeCondition, deadline: Option<u64>) -> Self {
        Self { is_restartable: deadline.is_none(), ..Self::new(until, deadline) }
    }
}

impl SyscallWaitOutcome {
    /// Completes a call that returns `on_timeout` if its deadline passes.
    pub fn disposition(self, on_timeout: i64) -> SyscallDisposition {
        match self {
            Self::Blocked => SyscallDisposition::Blocks,
            Self::TimedOut => SyscallDisposition::Returns(on_timeout),
            Self::Interrupted { restarts: true } => SyscallDisposition::Restarts,
            Self::Interrupted { restarts: false } => SyscallDisposition::Returns(-i64::from(libc::EINTR)),
        }
    }
}

impl SyscallHandlerContext<'_> {
    /// Returns the deadline of a call whose `timeout` counts from its first attempt.
    pub(super) fn deadline(&self, timeout: impl FnOnce(&Self) -> Result<Option<u64>>) -> Result<Option<u64>> {
        match &self.earlier_attempt {
            Some(attempt) => Ok(attempt.deadline),
            None => Ok(timeout(self)?.map(|timeout| self.kernel.time.now + timeout)),
        }
    }

    /// What the earlier attempts of the call have achieved.
    pub(super) fn progress(&self) -> u64 {
        self.earlier_attempt.as_ref().map_or(0, |attempt| attempt.progress)
    }

    /// Blocks the calling thread, unless the deadline has passed or a signal is ready for it.
    pub(super) fn wait(&mut self, wait: SyscallWait) -> Result<SyscallWaitOutcome> {
        let SyscallWait { until, deadline, progress, temporary_mask, awaited_signals, is_restartable } = wait;
        if deadline.is_some_and(|deadline| deadline <= self.kernel.time.now) {
            return Ok(SyscallWaitOutcome::TimedOut);
        }
        self.kernel.collect_pending_signals(self.tracee)?;
        let own_mask = self.tracee.signal_mask()?;
        let mask = temporary_mask.unwrap_or(own_mask);
        while let Some(signal) = self.kernel.tasks.deliverable_signal(self.kernel.tasks.current_thread(), mask) {
            let restarts = match SignalDisposition::read(self.tracee, signal)? {
                SignalDisposition::Ignored => {
                    self.kernel.tasks.take_signal(signal_bit(signal));
                    continue;
                }
                // Only a process that was stopped survives this.
                SignalDisposition::Default => true,
                SignalDisposition::Handled { restarts_calls } => restarts_calls && is_restartable,
            };
            if mask != own_mask {
                self.tracee.set_signal_mask(mask)?;
                self.kernel.mask_after_signal = Some(own_mask);
            }
            return Ok(SyscallWaitOutcome::Interrupted { restarts });
        }
        let call = BlockedSyscall {
            number: self.number,
            arguments: self.tracee.registers.syscall_arguments(),
            until,
            deadline,
            progress,
            signal_mask: mask & !awaited_signals,
            tried_at: self.kernel.tasks.progress(),
        };
        self.kernel.tasks.current_thread_mut().blocked = Some(call);
        Ok(SyscallWaitOutcome::Blocked)
    }

    /// Waits without a deadline, in a call that can be restarted.
    pub(super) fn wait_until(&mut self, until: WakeCondition) -> Result<SyscallDisposition> {
        Ok(self.wait(SyscallWait::restartable(until, None))?.disposition(0))
    }
}
