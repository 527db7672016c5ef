//! What the scheduler will decide next, where that can be known in advance. A process can then answer simple calls and
//! switch between spinning threads by itself, without a ptrace stop.

use crate::schedule::{MIN_EVENTS_PER_SLICE, MIN_INSTRUCTIONS_PER_SLICE};
use crate::{TaskId, VirtualTaskTable, VirtualThread, WakeCondition};

/// The number of events that do not use up any time slice.
pub const EVENTS_WITHIN_ANY_SLICE: u64 = MIN_EVENTS_PER_SLICE - 1;
/// The number of instructions that every preemptive time slice allows.
pub const INSTRUCTIONS_WITHIN_ANY_SLICE: u64 = MIN_INSTRUCTIONS_PER_SLICE;

impl VirtualTaskTable {
    /// The number of events that the current thread can have without using up its slice. It is 0 if the thread is
    /// alone, or if a timer could expire at one of them.
    pub fn uneventful_events(&self) -> u64 {
        let is_foreseeable = self.thread_count() > 1 && self.next_timer().is_none();
        if is_foreseeable { self.schedule.events_left.saturating_sub(1) } else { 0 }
    }

    /// Counts events of the current thread, no more than [`uneventful_events`](Self::uneventful_events).
    pub fn count_uneventful_events(&mut self, count: u64) {
        self.schedule.events_left -= count;
    }

    pub fn has_futex_waiters(&self) -> bool {
        self.threads().any(|thread| thread.futex_wait().is_some())
    }

    /// Lists the threads that get the next `count` slices if each gives its slice up without a system call.
    ///
    /// Returns `None` unless at least two threads can run, only registers tell them apart, and neither time nor a
    /// signal can wake another. `signal_mask` is that of the current thread.
    pub fn foresee_turns(&self, count: usize, signal_mask: u64) -> Option<Vec<TaskId>> {
        let current = self.current_thread();
        let is_foreseeable = |thread: &VirtualThread| match &thread.blocked {
            _ if thread.process != current.process || !thread.pending.is_empty() => false,
            Some(call) => {
                call.deadline.is_none() && matches!(call.until, WakeCondition::Futex(_) | WakeCondition::Nothing)
            }
            None if thread.id == current.id => true,
            None => (thread.signal_mask, thread.signal_stack) == (signal_mask, current.signal_stack),
        };
        if !self.threads().all(is_foreseeable)
            || self.threads().filter(|thread| thread.blocked.is_none()).count() < 2
            || !self.current_process().pending.is_empty()
            || self.next_timer().is_some()
        {
            return None;
        }
        let mut future = self.clone();
        Some((0..count).map(|_| future.take_foreseen_turn(signal_mask).0).collect())
    }

    /// Goes on to the next of the turns that [`foresee_turns`](Self::foresee_turns) has listed. Returns its thread, and
    /// its length in instructions.
    pub fn take_foreseen_turn(&mut self, signal_mask: u64) -> (TaskId, u64) {
        self.current_thread_mut().signal_mask = signal_mask;
        self.end_slice();
        // No thread waits for a time or for a descriptor, so neither is asked for.
        let next = self.choose_thread(0, |_, _| false).expect("the current thread can run");
        self.switch_to(next);
        (next, self.begin_slice())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BlockedSyscall;

    fn table_with_sleeper(deadline: Option<u64>) -> VirtualTaskTable {
        let mut tasks = VirtualTaskTable::new(7);
        tasks.add_thread();
        tasks.add_thread();
        let until = WakeCondition::Nothing;
        tasks.add_thread().blocked = Some(BlockedSyscall {
            number: 0,
            arguments: [0; 6],
            until,
            deadline,
            progress: 0,
            signal_mask: 0,
            tried_at: 0,
        });
        tasks
    }

    #[test]
    fn the_foreseen_turns_are_those_that_the_scheduler_then_gives() {
        let mut tasks = table_with_sleeper(None);
        for (now, foreseen) in (0..).zip(tasks.foresee_turns(50, 0).unwrap()) {
            tasks.end_slice();
            assert_eq!(tasks.choose_thread(now, |_, _| true), Some(foreseen));
            tasks.switch_to(foreseen);
            assert!(tasks.begin_slice() >= INSTRUCTIONS_WITHIN_ANY_SLICE);
            assert!(tasks.uneventful_events() >= EVENTS_WITHIN_ANY_SLICE);
            tasks.count_uneventful_events(tasks.uneventful_events());
            assert!(tasks.count_event());
        }
    }

    #[test]
    fn nothing_is_foreseen_with_a_timeout_another_signal_mask_or_one_thread() {
        assert_eq!(table_with_sleeper(Some(9)).foresee_turns(1, 0), None);
        assert_eq!(table_with_sleeper(None).foresee_turns(1, 4), None);
        assert_eq!(VirtualTaskTable::new(0).foresee_turns(1, 0), None);
        assert_eq!(VirtualTaskTable::new(0).uneventful_events(), 0);
    }
}
