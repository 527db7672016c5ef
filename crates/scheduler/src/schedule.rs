//! The choice of the thread that runs next, and of how long it runs.

use crate::{BlockedSyscall, ProcessRunState, TaskId, VirtualTaskTable, VirtualThread, WakeCondition};
use serde::{Deserialize, Serialize};

/// A time slice lasts for at least this many traced events, and for less than four times as many.
pub(crate) const MIN_EVENTS_PER_SLICE: u64 = 64;
/// A preemptive time slice lasts for at least this many instructions, and for less than twice as many.
pub(crate) const MIN_INSTRUCTIONS_PER_SLICE: u64 = 1 << 21;

/// What ends a thread's time slice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SchedulingPolicy {
    /// Only system calls and trapped instructions do, so that a run can finish natively.
    #[default]
    Cooperative,
    /// A number of instructions and a spin loop do too. The run has to stay under the translator.
    Preemptive,
}

/// The position in the seeded sequence of scheduling decisions.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ScheduleState {
    seed: u64,
    draws: u64,
    /// The number of traced events after which the current thread's time slice ends.
    pub events_left: u64,
    progress: u64,
}

impl ScheduleState {
    pub fn new(seed: u64) -> Self {
        Self { seed, draws: 0, events_left: MIN_EVENTS_PER_SLICE, progress: 0 }
    }

    fn draw_below(&mut self, bound: u64) -> u64 {
        self.draws += 1;
        rng::indexed_below(self.seed, self.draws, bound)
    }
}

impl VirtualTaskTable {
    /// A number that grows whenever a thread has run. A call that has failed need not be tried again before it does.
    pub fn progress(&self) -> u64 {
        self.schedule.progress
    }

    /// Whether anything could happen while the current thread spins: another thread could run, or a timer could expire.
    pub fn has_competitors(&self) -> bool {
        self.thread_count() > 1 || self.next_timer().is_some()
    }

    /// Counts a traced event of the current thread. Returns whether that has used up its time slice.
    pub fn count_event(&mut self) -> bool {
        if !self.has_competitors() {
            return false;
        }
        self.schedule.events_left = self.schedule.events_left.saturating_sub(1);
        self.schedule.events_left == 0
    }

    /// Whether the current thread can execute its next instruction.
    pub fn can_current_thread_run(&self) -> bool {
        self.thread(self.current_thread)
            .is_some_and(|thread| thread.blocked.is_none() && self.current_process().state == ProcessRunState::Running)
    }

    /// Records that the current thread has run, and now gives up the processor.
    pub fn end_slice(&mut self) {
        self.schedule.progress += 1;
        let progress = self.schedule.progress;
        if let Some(call) = self.threads.get_mut(&self.current_thread).and_then(|thread| thread.blocked.as_mut()) {
            call.tried_at = progress;
        }
    }

    /// Makes a thread the current one.
    pub fn switch_to(&mut self, thread: TaskId) {
        self.current_thread = thread;
        self.current_process = self.threads[&thread].process;
    }

    /// Gives the current thread a new time slice. Returns its length in instructions under the preemptive policy.
    pub fn begin_slice(&mut self) -> u64 {
        self.schedule.events_left = MIN_EVENTS_PER_SLICE + self.schedule.draw_below(3 * MIN_EVENTS_PER_SLICE);
        MIN_INSTRUCTIONS_PER_SLICE + self.schedule.draw_below(MIN_INSTRUCTIONS_PER_SLICE)
    }

    /// Gives the current thread the longest time slice, so that its end does not depend on earlier decisions. Returns its
    /// length in instructions.
    pub fn begin_fixed_slice(&mut self) -> u64 {
        self.schedule.events_left = 4 * MIN_EVENTS_PER_SLICE;
        2 * MIN_INSTRUCTIONS_PER_SLICE
    }

    /// Chooses a thread that can run, or whose blocked call may be able to finish. The current thread is chosen only if
    /// there is no other. `is_ready` tests whether one of a process's descriptors has one of the events beside it.
    pub fn choose_thread(
        &mut self,
        now: u64,
        mut is_ready: impl FnMut(TaskId, &[(i32, i16)]) -> bool,
    ) -> Option<TaskId> {
        let others = self.thread_count() - usize::from(self.thread(self.current_thread).is_some());
        let start = self.schedule.draw_below(others as u64) as usize;
        let others = || self.threads().filter(|thread| thread.id != self.current_thread);
        // A run cannot be forked while a child of `vfork` has its parent's memory, so such a child goes first.
        let vfork_children = self.processes().filter_map(|parent| match parent.state {
            ProcessRunState::InVfork(child) => self.thread(child).filter(|child| child.blocked.is_none()),
            _ => None,
        });
        let rotated = others().skip(start).chain(others().take(start));
        let mut in_turn = vfork_children.chain(rotated).chain(self.thread(self.current_thread));
        in_turn.find(|thread| self.is_eligible(thread, now, &mut is_ready)).map(|thread| thread.id)
    }

    /// Lists the threads among which [`choose_thread`](Self::choose_thread) would choose, in order of creation.
    pub fn eligible_threads(&self, now: u64, mut is_ready: impl FnMut(TaskId, &[(i32, i16)]) -> bool) -> Vec<TaskId> {
        self.threads().filter(|thread| self.is_eligible(thread, now, &mut is_ready)).map(|thread| thread.id).collect()
    }

    fn is_eligible(
        &self,
        thread: &VirtualThread,
        now: u64,
        is_ready: &mut impl FnMut(TaskId, &[(i32, i16)]) -> bool,
    ) -> bool {
        self.processes[&thread.process].state == ProcessRunState::Running
            && thread.blocked.as_ref().is_none_or(|call| self.may_finish(thread, call, now, is_ready))
    }

    fn may_finish(
        &self,
        thread: &VirtualThread,
        call: &BlockedSyscall,
        now: u64,
        is_ready: &mut impl FnMut(TaskId, &[(i32, i16)]) -> bool,
    ) -> bool {
        call.deadline.is_some_and(|deadline| deadline <= now)
            || self.deliverable_signal(thread, call.signal_mask).is_some()
            || match &call.until {
                WakeCondition::Nothing | WakeCondition::Futex(_) | WakeCondition::Child => false,
                WakeCondition::Woken => true,
                _ if call.tried_at == self.progress() => false,
                WakeCondition::Descriptors(descriptors) => is_ready(thread.process, descriptors),
                WakeCondition::OtherThreadRan => true,
            }
    }

    /// Records that something has changed outside any thread, such as a timer that has expired.
    pub fn record_progress(&mut self) {
        self.schedule.progress += 1;
    }

    /// The earliest time after `now` at which a call times out or a timer expires. If no thread can run and there is no
    /// such time, the run is deadlocked.
    pub fn next_deadline(&self, now: u64) -> Option<u64> {
        let timeouts = self.threads().filter_map(|thread| thread.blocked.as_ref()?.deadline);
        timeouts.chain(self.next_timer()).filter(|&deadline| deadline > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ChildSelector, ChildStatusChange, MAIN_PID};
    use linux::tracee::SignalInfo;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use std::collections::BTreeSet;

    fn blocked(until: WakeCondition, deadline: Option<u64>) -> Option<BlockedSyscall> {
        let arguments = [0; 6];
        Some(BlockedSyscall { number: 0, arguments, until, deadline, progress: 0, signal_mask: 0, tried_at: 0 })
    }

    fn schedule(tasks: &mut VirtualTaskTable, now: u64, length: usize) -> Vec<TaskId> {
        let next = || {
            let thread = tasks.choose_thread(now, |_, _| false)?;
            tasks.switch_to(thread);
            Some(thread)
        };
        std::iter::from_fn(next).take(length).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn exactly_the_threads_that_can_run_get_turns_and_a_copy_gives_the_same(
            seed: u64,
            deadlines in prop::collection::vec(prop::option::of(0u64..20), 0..6),
        ) {
            let mut tasks = VirtualTaskTable::new(seed);
            let mut expected = BTreeSet::from([MAIN_PID]);
            for &deadline in &deadlines {
                let thread = tasks.add_thread();
                thread.blocked = blocked(WakeCondition::Nothing, deadline);
                expected.extend(deadline.filter(|&deadline| deadline <= 10).map(|_| thread.id));
            }
            let mut copy = tasks.clone();
            let turns = schedule(&mut tasks, 10, 300);
            prop_assert_eq!(&turns, &schedule(&mut copy, 10, 300));
            prop_assert!(expected.len() == 1 || turns.windows(2).all(|pair| pair[0] != pair[1]));
            prop_assert_eq!(BTreeSet::from_iter(turns), expected);
            prop_assert_eq!(tasks.next_deadline(10), deadlines.into_iter().flatten().filter(|&time| time > 10).min());
        }
    }

    #[test]
    fn a_signal_for_a_process_wakes_the_oldest_thread_that_does_not_block_it() {
        let mut tasks = VirtualTaskTable::new(0);
        let threads = [tasks.add_thread().id, tasks.add_thread().id];
        for id in [MAIN_PID, threads[0], threads[1]] {
            tasks.switch_to(id);
            tasks.current_thread_mut().blocked = blocked(WakeCondition::Nothing, None)
                .map(|call| BlockedSyscall { signal_mask: if id == MAIN_PID { u64::MAX } else { 0 }, ..call });
        }
        assert_eq!(schedule(&mut tasks, 0, 1), []);
        tasks.signal_process(MAIN_PID, SignalInfo::new(libc::SIGUSR1, 0, [0; 2]));
        assert_eq!(schedule(&mut tasks, 0, 2), [threads[0]; 2]);
    }

    #[test]
    fn a_parent_is_suspended_by_vfork_and_reaps_its_child_once() {
        let mut tasks = VirtualTaskTable::new(0);
        let child = tasks.add_process(libc::SIGCHLD, true).id;
        assert_eq!(schedule(&mut tasks, 0, 2), [child; 2]);
        tasks.end_current_process(ChildStatusChange::Exited(3), false);
        assert_eq!(schedule(&mut tasks, 0, 1), [MAIN_PID]);
        assert_eq!(tasks.take_signal(u64::MAX).map(|info| info.signal()), Some(libc::SIGCHLD));
        assert_eq!(tasks.wait_for_child(ChildSelector::Any, libc::WSTOPPED), None);
        assert_eq!(
            tasks.wait_for_child(ChildSelector::Any, libc::WEXITED),
            Some((child, ChildStatusChange::Exited(3)))
        );
        assert!(!tasks.has_child(ChildSelector::Any));
    }
}
