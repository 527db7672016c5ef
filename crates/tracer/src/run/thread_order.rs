//! Lets a hook choose the order of a run's threads in place of the seeded scheduler.

use super::ExactModeRun;
use super::scheduling::is_any_ready;
use crate::hook::{CallingThread, InjectionHook};
use anyhow::Result;
use linux::tracee::Tracee;
use scheduler::{SchedulingPolicy, TaskId};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem;
use std::rc::Rc;
use translator::{SwitchPoint, Translator};

/// Chooses the thread that runs next, whenever the current one has stopped.
pub trait ThreadOrderHook {
    fn choose(&mut self, stop: StoppedThreadContext) -> Result<ThreadOrderChoice>;
}

/// Why a thread has stopped running.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ThreadStopReason {
    /// It has blocked or ended, or did not get to run because time has passed instead.
    #[default]
    Blocked,
    Yielded,
    SliceUsedUp,
    SwitchPoint(SwitchPoint),
}

/// What a [`ThreadOrderHook`] sees of a run. Threads are given by their numbers.
pub struct StoppedThreadContext<'a> {
    /// The thread that has run last.
    pub thread: u32,
    pub reason: ThreadStopReason,
    /// The details of that thread, unless it has exited.
    pub caller: Option<CallingThread<'static>>,
    pub process: TaskId,
    /// The number of processes that the run has had.
    pub process_count: u32,
    /// That thread's process, which may have ended.
    pub tracee: &'a Tracee,
    pub translator: &'a mut Translator,
    /// The threads that can run, or whose blocked call may be able to finish, in ascending order.
    pub runnable: &'a [u32],
    /// The virtual time in nanoseconds.
    pub now: u64,
    /// The virtual time of the next timeout or timer.
    pub next_deadline: Option<u64>,
    pub instructions: u64,
}

/// The answer of a [`ThreadOrderHook`].
#[derive(Default)]
pub struct ThreadOrderChoice {
    /// One of the runnable threads, or `None` to let time pass until the next deadline.
    pub next: Option<u32>,
    /// A fault to trigger at once.
    pub fault: Option<Box<dyn InjectionHook>>,
    /// Whether the run is to pass all further switch points.
    pub ends_switch_points: bool,
}

/// The hook that orders a run's threads, with what the run keeps for it.
pub(super) struct HookedThreadOrder {
    hook: Rc<RefCell<dyn ThreadOrderHook>>,
    pub reason: ThreadStopReason,
    /// The threads that are stopped before a switch point, which they pass when they go on.
    at_switch_point: BTreeSet<TaskId>,
}

impl ExactModeRun {
    /// Does now what the first thread or child process would have the tracer set up, so that forks need not.
    pub fn prepare_for_threads(&mut self, translator: &mut Translator) -> Result<()> {
        self.kernel.start_scheduling(&mut self.tracee)?;
        self.schedule(translator).map(drop)
    }

    /// Has a hook choose the threads from now on, and makes the policy preemptive. The run first passes
    /// `points_to_pass` of the translator's switch points.
    pub fn order_threads_by(&mut self, hook: Rc<RefCell<dyn ThreadOrderHook>>, points_to_pass: u64) {
        self.thread_order =
            Some(HookedThreadOrder { hook, reason: ThreadStopReason::Blocked, at_switch_point: BTreeSet::new() });
        self.translator_state.switch_points_to_pass = points_to_pass;
        self.policy = SchedulingPolicy::Preemptive;
        self.begin_ordered_slice();
    }

    /// Whether the current thread has just reached a switch point, and the hook has not been asked yet.
    pub fn is_at_switch_point(&self) -> bool {
        self.thread_order.as_ref().is_some_and(|order| matches!(order.reason, ThreadStopReason::SwitchPoint(_)))
    }

    pub(super) fn stop_at_switch_point(&mut self, point: SwitchPoint, translator: &mut Translator) {
        // Without a hook the run passes every switch point, and so has stopped only for a full log that nobody reads.
        let Some(order) = &mut self.thread_order else { return drop(translator.drain_access_log()) };
        order.reason = ThreadStopReason::SwitchPoint(point);
        if point != SwitchPoint::LogFull {
            order.at_switch_point.insert(self.kernel.tasks.current_thread_id());
        }
        self.must_switch = true;
    }

    /// Asks the hook for the next thread. Returns `None` if time is to pass.
    pub(super) fn ask_for_next_thread(&mut self, translator: &mut Translator) -> Result<Option<TaskId>> {
        let (tasks, real_pids, now) = (&self.kernel.tasks, &self.kernel.real_pids, self.kernel.virtual_time());
        let caller = tasks.thread(tasks.current_thread_id()).map(|_| self.calling_thread());
        let instructions = self.instructions();
        let Some(order) = &mut self.thread_order else { return Ok(None) };
        let runnable = tasks.eligible_threads(now, |process, awaited| is_any_ready(real_pids[&process], awaited));
        let choice = order.hook.borrow_mut().choose(StoppedThreadContext {
            thread: scheduler::thread_number(tasks.current_thread_id()),
            reason: mem::take(&mut order.reason),
            caller,
            process: tasks.current_process_id(),
            process_count: tasks.processes_created(),
            tracee: &self.tracee,
            translator,
            runnable: &runnable.iter().map(|&id| scheduler::thread_number(id)).collect::<Vec<_>>(),
            now,
            next_deadline: tasks.next_deadline(now),
            instructions,
        })?;
        let next = runnable.into_iter().find(|&id| Some(scheduler::thread_number(id)) == choice.next);
        let to_pass = &mut self.translator_state.switch_points_to_pass;
        if choice.ends_switch_points {
            *to_pass = u64::MAX;
        } else if next.is_some_and(|next| order.at_switch_point.remove(&next)) {
            *to_pass = 1.max(*to_pass);
        }
        choice.fault.into_iter().for_each(|fault| self.arm(fault));
        Ok(next)
    }
}
