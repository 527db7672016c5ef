//! Pending signals, and the choice of the thread that gets a signal which is sent to a process.

use crate::{ChildStatusChange, ProcessRunState, TaskId, VirtualTaskTable, VirtualThread};
use libc::*;
use linux::tracee::SignalInfo;

/// The kernel's first real-time signal. Only those are queued more than once.
const FIRST_REAL_TIME_SIGNAL: i32 = 32;
/// The most signals that one queue holds.
const MAX_QUEUED: usize = 4096;
const UNBLOCKABLE: u64 = signal_bit(SIGKILL) | signal_bit(SIGSTOP);
const STOP_SIGNALS: u64 = signal_bit(SIGSTOP) | signal_bit(SIGTSTP) | signal_bit(SIGTTIN) | signal_bit(SIGTTOU);

/// The bit of a signal, from 1 to 64, in a signal mask.
pub const fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The signals that have been sent to a thread or a process, and not delivered yet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PendingSignals(Vec<SignalInfo>);

impl PendingSignals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Queues a signal. A standard signal, or that of a timer, is dropped if it is pending already.
    pub fn add(&mut self, info: SignalInfo) {
        let is_duplicate = |pending: &SignalInfo| {
            pending.signal() == info.signal()
                && (info.signal() < FIRST_REAL_TIME_SIGNAL || (info.code() == SI_TIMER && *pending == info))
        };
        if self.0.len() < MAX_QUEUED && !self.0.iter().any(is_duplicate) {
            self.0.push(info);
        }
    }

    /// Returns the lowest pending signal that `mask` does not block.
    pub fn first_unblocked(&self, mask: u64) -> Option<i32> {
        self.0.iter().map(SignalInfo::signal).filter(|&signal| signal_bit(signal) & mask & !UNBLOCKABLE == 0).min()
    }

    /// Removes and returns the oldest of the lowest pending signal in a set.
    pub fn take(&mut self, set: u64) -> Option<SignalInfo> {
        let in_set = self.0.iter().enumerate().filter(|(_, info)| signal_bit(info.signal()) & set != 0);
        let (index, _) = in_set.min_by_key(|(_, info)| info.signal())?;
        Some(self.0.remove(index))
    }

    fn discard(&mut self, set: u64) {
        self.0.retain(|info| signal_bit(info.signal()) & set == 0);
    }
}

impl VirtualThread {
    /// The signals that neither wake nor interrupt the thread.
    pub(crate) fn effective_signal_mask(&self) -> u64 {
        self.blocked.as_ref().map_or(self.signal_mask, |call| call.signal_mask) & !UNBLOCKABLE
    }
}

impl VirtualTaskTable {
    /// Sends a signal to one thread. Nothing happens if there is no such thread.
    pub fn signal_thread(&mut self, id: TaskId, info: SignalInfo) {
        let Some(process) = self.thread(id).map(|thread| thread.process) else { return };
        if signal_bit(info.signal()) & UNBLOCKABLE != 0 {
            return self.signal_process(process, info);
        }
        self.apply_job_control(process, info.signal());
        if let Some(thread) = self.threads.get_mut(&id) {
            thread.pending.add(info);
        }
    }

    /// Sends a signal to a process. As on Linux, the oldest thread that does not block it gets it.
    pub fn signal_process(&mut self, id: TaskId, info: SignalInfo) {
        self.apply_job_control(id, info.signal());
        let bit = signal_bit(info.signal());
        // Whichever thread runs next has to see a signal that stops or kills them all.
        let accepts = |thread: &&mut VirtualThread| {
            thread.process == id && bit & UNBLOCKABLE == 0 && thread.effective_signal_mask() & bit == 0
        };
        match (self.threads.values_mut().find(accepts), self.processes.get_mut(&id)) {
            (Some(thread), _) => thread.pending.add(info),
            (None, Some(process)) => process.pending.add(info),
            (None, None) => {}
        }
    }

    /// Does what `SIGCONT`, `SIGKILL` and the stop signals do as soon as they are sent.
    fn apply_job_control(&mut self, id: TaskId, signal: i32) {
        let cancelled = match signal {
            SIGCONT | SIGKILL => STOP_SIGNALS,
            _ if signal_bit(signal) & STOP_SIGNALS != 0 => signal_bit(SIGCONT),
            _ => return,
        };
        let Some(process) = self.processes.get_mut(&id) else { return };
        process.pending.discard(cancelled);
        for thread in self.threads.values_mut().filter(|thread| thread.process == id) {
            thread.pending.discard(cancelled);
        }
        match (signal, process.state) {
            (SIGKILL, ProcessRunState::Stopped | ProcessRunState::InVfork(_)) => {
                process.state = ProcessRunState::Running
            }
            (SIGCONT, ProcessRunState::Stopped) => {
                process.state = ProcessRunState::Running;
                self.report_to_parent(id, ChildStatusChange::Continued);
            }
            _ => {}
        }
    }

    /// Returns the lowest signal that a thread could be given now, if it blocked those in `mask`.
    pub fn deliverable_signal(&self, thread: &VirtualThread, mask: u64) -> Option<i32> {
        thread.pending.first_unblocked(mask).or_else(|| self.processes[&thread.process].pending.first_unblocked(mask))
    }

    /// Removes and returns a signal of a set that is pending for the current thread or for its process.
    pub fn take_signal(&mut self, set: u64) -> Option<SignalInfo> {
        self.current_thread_mut().pending.take(set).or_else(|| self.current_process_mut().pending.take(set))
    }
}
