//! Carries out the scheduler's decisions in an exact-mode run: it ends time slices, switches threads, tries blocked
//! calls again, and lets virtual time pass while every thread waits.

use super::{ExactModeRun, HangReason, ProgramTermination, ThreadStopReason};
use crate::clock_calls::{MICROSECOND, SECOND};
use crate::kernel::filter;
use crate::x86_64;
use anyhow::Result;
use linux::process::{self, Pid};
use scheduler::{SchedulingPolicy, TaskId, VirtualTaskTable, VirtualTimerId, WakeCondition};
use std::collections::BTreeMap;
use translator::Translator;

/// The virtual time that a slice is taken to have lasted if the thread has used it up. Without it, a thread that polls
/// would keep those that sleep from ever waking.
const TIME_PER_FULL_SLICE: u64 = 1000 * MICROSECOND;
/// The same for a slice that the thread gives up, by `sched_yield` or by spinning.
pub(super) const TIME_PER_YIELD: u64 = 20 * MICROSECOND;
/// The `pause` instructions after which a thread gives up its slice under the preemptive policy.
pub(super) const PAUSES_PER_SLICE: u64 = 32;
/// The same for a thread that has just found that no other can run.
const PAUSES_WHEN_ALONE: u64 = 4096;
/// The most instructions of a preemptive slice that began while its thread was alone.
const LONGEST_PREEMPTIVE_SLICE: u64 = 1 << 23;
/// The instructions in one slice from which a golden run under the cooperative policy is taken to spin.
const SPINNING_INSTRUCTIONS: u64 = 1 << 31;
/// The same in `pause` instructions. Most locks spin for less than this before they block.
const SPINNING_PAUSES: u64 = 20_000;
/// How far ahead a timeout or a timer may be, and still get its chance to end a loop that has used up its budget.
const MAX_SPINNING_TIME: u64 = 60 * SECOND;

/// Why a thread gives up the processor although it could go on.
#[derive(Clone, Copy)]
pub(super) enum TimeSliceEnd {
    UsedUp,
    Yielded,
}

/// Whether any of a real process's descriptors has one of the events beside it, or is not open.
pub(super) fn is_any_ready(pid: Pid, descriptors: &[(i32, i16)]) -> bool {
    descriptors.iter().any(|&(descriptor, events)| {
        let ready = process::duplicate_descriptor(pid, descriptor)
            .and_then(|duplicate| linux::descriptors::ready_events(duplicate, events));
        !matches!(ready, Ok(0))
    })
}

fn choose_thread(tasks: &mut VirtualTaskTable, real_pids: &BTreeMap<TaskId, Pid>, now: u64) -> Option<TaskId> {
    tasks.choose_thread(now, |process, descriptors| is_any_ready(real_pids[&process], descriptors))
}

impl ExactModeRun {
    /// Whether [`schedule`](Self::schedule) has something to do before the program may execute an instruction.
    pub(super) fn needs_scheduling(&self) -> bool {
        let tasks = &self.kernel.tasks;
        self.must_switch
            || !tasks.can_current_thread_run()
            || self.has_signal_to_deliver()
            || self.setup.filters < self.kernel.traced_calls.len()
            || (self.is_native && !self.setup.traps_instructions)
    }

    /// Takes one step towards a current thread that can execute an instruction. Returns how the run ended, if it did.
    pub(super) fn schedule(&mut self, translator: &mut Translator) -> Result<Option<ProgramTermination>> {
        if std::mem::take(&mut self.must_switch) || !self.kernel.tasks.can_current_thread_run() {
            return self.switch_thread(translator);
        }
        for calls in &self.kernel.traced_calls[self.setup.filters..] {
            self.tracee.add_filter(&filter::tracing(calls))?;
        }
        self.setup.filters = self.kernel.traced_calls.len();
        if let Some(time) = self.cpu_time_once_scheduled.take_if(|_| self.kernel.tasks.has_competitors()) {
            self.limit_cpu_time(self.cpu_time() + time);
        }
        // This makes every stop several times slower in a virtual machine, so it is done only for native execution.
        if self.is_native && !std::mem::replace(&mut self.setup.traps_instructions, true) {
            x86_64::trap_emulated_instructions(&mut self.tracee)?;
        }
        self.deliver_signals(translator)
    }

    /// Counts a system call or a trapped instruction that a native run stops for too.
    pub(super) fn count_event(&mut self) {
        self.stops += 1;
        if self.kernel.tasks.count_event() {
            self.end_slice(TimeSliceEnd::UsedUp);
        }
    }

    pub(super) fn end_slice(&mut self, why: TimeSliceEnd) {
        if self.kernel.tasks.has_competitors() && !std::mem::replace(&mut self.must_switch, true) {
            let (time, reason) = match why {
                TimeSliceEnd::UsedUp => (TIME_PER_FULL_SLICE, ThreadStopReason::SliceUsedUp),
                TimeSliceEnd::Yielded => (TIME_PER_YIELD, ThreadStopReason::Yielded),
            };
            self.kernel.charge_time(time);
            self.thread_order.iter_mut().for_each(|order| order.reason = reason);
        }
    }

    /// Sends the signals of the timers that have expired.
    pub(super) fn fire_timers(&mut self) -> Result<()> {
        let tasks = &self.kernel.tasks;
        if tasks.next_timer().is_none_or(|due| due > self.kernel.virtual_time()) {
            return Ok(());
        }
        let is_descriptor = |timer: &VirtualTimerId| matches!(timer, VirtualTimerId::Descriptor(_));
        if tasks.processes().any(|process| process.timers.keys().any(is_descriptor)) {
            self.unshare_descriptors()?;
        }
        if self.kernel.tasks.thread(self.kernel.tasks.current_thread_id()).is_some() {
            self.kernel.tasks.current_thread_mut().signal_mask = self.tracee.signal_mask()?;
        }
        self.kernel.fire_timers()
    }

    /// Deals with a thread that has executed as many instructions, or as many of `pause`, as its slice allows.
    pub(super) fn preempt(&mut self, why: TimeSliceEnd) -> Result<Option<ProgramTermination>> {
        if self.instructions() >= self.preemptive_from {
            let now = self.kernel.virtual_time();
            if !self.could_another_run_now() {
                // Only time can end the loop, so it need not be executed until then.
                match self.kernel.tasks.next_deadline(now).filter(|deadline| deadline - now <= MAX_SPINNING_TIME) {
                    Some(deadline) => self.kernel.charge_time(deadline - now),
                    None if self.policy == SchedulingPolicy::Cooperative && self.debugged_process.is_none() => {
                        return Ok(Some(ProgramTermination::Hang(HangReason::Instructions)));
                    }
                    None => {}
                }
            }
            self.policy = SchedulingPolicy::Preemptive;
        }
        match self.policy {
            SchedulingPolicy::Preemptive if self.kernel.tasks.has_competitors() => {
                self.stops += 1;
                self.end_slice(why);
            }
            SchedulingPolicy::Cooperative if self.could_another_run() => return Ok(Some(ProgramTermination::Spins)),
            _ => {}
        }
        self.limit_first_slice();
        Ok(None)
    }

    /// Limits the slice of a thread that the scheduler has not chosen, because it has been alone.
    pub(super) fn limit_first_slice(&mut self) {
        self.limit_slice(LONGEST_PREEMPTIVE_SLICE, PAUSES_WHEN_ALONE);
    }

    /// Whether another thread could run, now or once time has passed, if the current one were preempted.
    fn could_another_run(&self) -> bool {
        self.kernel.tasks.next_deadline(self.kernel.virtual_time()).is_some() || self.could_another_run_now()
    }

    fn could_another_run_now(&self) -> bool {
        let mut tasks = self.kernel.tasks.clone();
        tasks.end_slice();
        choose_thread(&mut tasks, &self.kernel.real_pids, self.kernel.virtual_time()) != Some(tasks.current_thread_id())
    }

    /// Sets when the current thread is preempted, if the policy does that.
    fn limit_slice(&mut self, instructions: u64, pauses: u64) {
        let (instructions, pauses) = match self.policy {
            SchedulingPolicy::Preemptive => (instructions, pauses),
            SchedulingPolicy::Cooperative if self.access_log.is_some() => (SPINNING_INSTRUCTIONS, SPINNING_PAUSES),
            SchedulingPolicy::Cooperative => (u64::MAX, u64::MAX),
        };
        self.slice_end = self.instructions().saturating_add(instructions);
        self.translator_state.pauses_left = pauses;
    }

    /// The number of instructions at which the current thread is next preempted.
    pub(super) fn next_preemption(&self) -> u64 {
        match self.policy {
            SchedulingPolicy::Cooperative => self.slice_end.min(self.preemptive_from),
            SchedulingPolicy::Preemptive => self.slice_end,
        }
    }

    /// Switches to the next thread that can run, and finishes the call that it was blocked in.
    fn switch_thread(&mut self, translator: &mut Translator) -> Result<Option<ProgramTermination>> {
        let previous = self.kernel.tasks.current_thread_id();
        self.kernel.tasks.end_slice();
        loop {
            self.fire_timers()?;
            let now = self.kernel.virtual_time();
            if let Some(main_end) = self.main_end.filter(|main_end| main_end.is_grace_period_over(now, self.stops)) {
                self.has_cut_off_processes = true;
                return Ok(Some(main_end.termination));
            }
            let was_at_switch_point = self.is_at_switch_point();
            let next = match self.thread_order {
                Some(_) => self.ask_for_next_thread(translator)?,
                None => choose_thread(&mut self.kernel.tasks, &self.kernel.real_pids, now),
            };
            if was_at_switch_point && next == Some(previous) {
                return Ok(None);
            }
            let termination = match next {
                Some(next) => self.resume_thread(next, translator)?,
                None => self.wait_for_deadline(),
            };
            if let Some(termination) = self.check_limits(termination)? {
                return Ok(Some(termination));
            }
            if !self.kernel.tasks.can_current_thread_run() {
                continue;
            }
            if self.thread_order.is_none() {
                let instructions = self.kernel.tasks.begin_slice();
                let is_alone = self.kernel.tasks.current_thread_id() == previous;
                self.limit_slice(instructions, if is_alone { PAUSES_WHEN_ALONE } else { PAUSES_PER_SLICE });
                return Ok(None);
            }
            if next.is_some() {
                self.begin_ordered_slice();
                return Ok(None);
            }
        }
    }

    /// Starts the slice of a thread that a hook has chosen.
    pub(super) fn begin_ordered_slice(&mut self) {
        let instructions = self.kernel.tasks.begin_fixed_slice();
        self.limit_slice(instructions, PAUSES_PER_SLICE);
    }

    /// Lets virtual time pass until something happens, because no thread can run. Returns a hang if nothing will.
    fn wait_for_deadline(&mut self) -> Option<ProgramTermination> {
        // A timer that repeats and wakes nobody would otherwise go on for ever.
        self.stops += 1;
        match self.kernel.tasks.next_deadline(self.kernel.virtual_time()) {
            Some(deadline) if self.kernel.idle_until(deadline) => None,
            _ if self.kernel.tasks.thread_count() > 1 => Some(ProgramTermination::Hang(HangReason::Deadlock)),
            _ => Some(ProgramTermination::Hang(HangReason::Blocked)),
        }
    }

    /// Switches to a thread and, if it is blocked, tries its call again.
    fn resume_thread(&mut self, next: TaskId, translator: &mut Translator) -> Result<Option<ProgramTermination>> {
        let tasks = &self.kernel.tasks;
        let is_private = |call: &scheduler::BlockedSyscall| {
            !matches!(call.until, WakeCondition::Descriptors(_) | WakeCondition::OtherThreadRan)
        };
        let stays_private = tasks.thread(next).is_some_and(|thread| {
            thread.process == tasks.current_process_id() && thread.blocked.as_ref().is_none_or(is_private)
        });
        if !stays_private {
            self.unshare_descriptors()?;
        }
        self.switch_context(next)?;
        let Some(call) = self.kernel.tasks.current_thread_mut().blocked.take() else { return Ok(None) };
        let earlier_progress = call.progress;
        let termination = self.serve_syscall(call.number, call.arguments, Some(call), translator)?;
        let blocked = &self.kernel.tasks.current_thread().blocked;
        if blocked.as_ref().is_some_and(|call| call.progress != earlier_progress) {
            self.kernel.tasks.record_progress();
        }
        Ok(termination)
    }
}
