//! Runs a program in exact mode, under the translator up to a chosen point, or natively to its end.

use super::scheduling::TimeSliceEnd;
use super::state::{ExactModeRun, ExactRunStopReason, StateSharedWithParent};
use crate::stop_loop::{StopLoopControl, TraceeStopAction, TraceeStopHandler, run_stop_loop};
use crate::termination::{HangReason, ProgramTermination};
use crate::x86_64;
use anyhow::Result;
use linux::instruction_traps::TracerInstructionTraps;
use linux::process::Pid;
use linux::tracee::{TraceeSet, TraceeStop};
use scheduler::SchedulingPolicy;
use std::ops::ControlFlow;
use std::time::Duration;
use translator::{Translator, TranslatorStopCondition, TranslatorStopReason};

/// The most instructions that the translator runs at once, so that time limits are checked in between.
const INSTRUCTIONS_BETWEEN_CHECKS: u64 = 1 << 27;

impl ExactModeRun {
    /// Runs the program under the translator until the condition is met or the run ends.
    pub fn advance(
        &mut self,
        translator: &mut Translator,
        until: TranslatorStopCondition,
    ) -> Result<ExactRunStopReason> {
        self.advance_unless(translator, until, |_| false)
    }

    /// Runs the program under the translator like [`advance`](Self::advance), but also stops as soon as `is_far_enough`
    /// holds.
    pub fn advance_unless(
        &mut self,
        translator: &mut Translator,
        until: TranslatorStopCondition,
        is_far_enough: impl Fn(&Self) -> bool,
    ) -> Result<ExactRunStopReason> {
        while !is_far_enough(self) {
            let trigger = self.active_trigger();
            let tasks = &self.kernel.tasks;
            let termination = if self.trigger_thread.is_some() && self.instructions() >= trigger.instructions {
                // The fault sees the result of its instruction before a signal handler or another thread can.
                self.trigger_fault(translator)?
            } else if tasks.can_current_thread_run() && self.awaited_returns.remove(&tasks.current_thread_id()) {
                return Ok(ExactRunStopReason::SyscallReturned);
            } else if self.needs_scheduling() {
                self.schedule(translator)?
            } else if self.instructions() >= self.next_preemption() {
                self.preempt(TimeSliceEnd::UsedUp)?
            } else {
                match self.execute(translator, until, trigger)? {
                    ControlFlow::Break(reason) => return Ok(reason),
                    ControlFlow::Continue(termination) => termination,
                }
            };
            if let Some(termination) = self.check_limits(termination)? {
                self.keep_shared_memory()?;
                return Ok(ExactRunStopReason::Ended(termination));
            }
        }
        Ok(ExactRunStopReason::Reached)
    }

    /// Runs the current thread under the translator, and handles what stops it. Breaks if `until` is met, and otherwise
    /// returns how the run ended, if it did.
    fn execute(
        &mut self,
        translator: &mut Translator,
        until: TranslatorStopCondition,
        trigger: TranslatorStopCondition,
    ) -> Result<ControlFlow<ExactRunStopReason, Option<ProgramTermination>>> {
        let limits = [trigger.instructions, self.next_preemption(), self.instructions() + INSTRUCTIONS_BETWEEN_CHECKS];
        let slice = TranslatorStopCondition {
            instructions: limits.into_iter().fold(until.instructions, u64::min),
            site: until.site.min(trigger.site),
            before_syscall: until.before_syscall
                || trigger.before_syscall
                || self.sharing == StateSharedWithParent::Everything,
            before_sync_point: until.before_sync_point,
            single_step: trigger.single_step,
        };
        Ok(ControlFlow::Continue(match self.run_translator(translator, slice, until.instructions)? {
            TranslatorStopReason::Reached => {
                let now = self.instructions();
                let at_site = now < slice.instructions;
                if now >= trigger.instructions || (at_site && slice.site == trigger.site) {
                    self.trigger_fault(translator)?
                } else if at_site || (now >= until.instructions && now < self.next_preemption()) {
                    return Ok(ControlFlow::Break(ExactRunStopReason::Reached));
                } else {
                    None
                }
            }
            TranslatorStopReason::BeforeSyscall if trigger.before_syscall => self.trigger_fault(translator)?,
            TranslatorStopReason::BeforeSyscall if until.before_syscall => {
                return Ok(ControlFlow::Break(ExactRunStopReason::BeforeSyscall));
            }
            TranslatorStopReason::BeforeSyscall => self.unshare_descriptors().map(|()| None)?,
            TranslatorStopReason::Emulate(emulated) => self.emulate_instruction(emulated).map(|()| None)?,
            TranslatorStopReason::Xgetbv => {
                self.cpu_queries += 1;
                x86_64::mask_xgetbv(&mut self.tracee.registers, self.kernel.cpu_level());
                None
            }
            TranslatorStopReason::Switched => None,
            TranslatorStopReason::SwitchPoint(point) => {
                self.stop_at_switch_point(point, translator);
                None
            }
            TranslatorStopReason::Spinning => self.preempt(TimeSliceEnd::Yielded)?,
            TranslatorStopReason::Stopped(stop) => self.handle_stop(stop, translator)?,
        }))
    }

    /// Executes the system call that the run has stopped before, and lets no other thread run afterwards. Returns
    /// [`SyscallReturned`](ExactRunStopReason::SyscallReturned) if the call is over. If it has blocked, that is reported
    /// by the later [`advance`](Self::advance) in which its thread goes on.
    pub fn execute_syscall(&mut self, translator: &mut Translator) -> Result<ExactRunStopReason> {
        let after = self.instructions() + 1;
        let until = TranslatorStopCondition::instructions(after);
        let progress = self.advance_unless(translator, until, |run| run.instructions() >= after)?;
        let tasks = &self.kernel.tasks;
        Ok(match tasks.thread(tasks.current_thread_id()) {
            Some(thread) if progress == ExactRunStopReason::Reached && thread.blocked.is_none() => {
                ExactRunStopReason::SyscallReturned
            }
            thread => {
                self.awaited_returns.extend(thread.map(|thread| thread.id));
                progress
            }
        })
    }

    /// Executes the next instruction, such as the system call or the sync point that the run has stopped before.
    pub fn step_over(&mut self, translator: &mut Translator) -> Result<ExactRunStopReason> {
        self.advance(translator, TranslatorStopCondition::instructions(self.instructions() + 1))
    }

    /// Runs the program under the translator to its end. Reaching `budget` instructions is a hang.
    pub fn finish_translated(&mut self, translator: &mut Translator, budget: u64) -> Result<ProgramTermination> {
        Ok(match self.advance(translator, TranslatorStopCondition::instructions(budget))? {
            ExactRunStopReason::Ended(termination) => termination,
            _ => ProgramTermination::Hang(HangReason::Instructions),
        })
    }

    /// Runs the program natively to its end, without counting instructions. The scheduling policy must be cooperative.
    pub fn finish_natively(&mut self, translator: &mut Translator) -> Result<ProgramTermination> {
        debug_assert_eq!(self.policy, SchedulingPolicy::Cooperative);
        self.unshare_descriptors()?;
        self.is_native = true;
        let traps = TracerInstructionTraps::turn_on();
        if let Some(termination) = self.prepare_to_resume(None, translator)? {
            return Ok(termination);
        }
        self.tracee.resume_thread(self.tracee.pid(), 0, false)?;
        run_stop_loop(&mut NativeRunStopHandler { run: self, translator, traps })
    }

    /// Schedules until the current thread can execute an instruction, unless the run has ended with `termination` or
    /// ends meanwhile.
    fn prepare_to_resume(
        &mut self,
        mut termination: Option<ProgramTermination>,
        translator: &mut Translator,
    ) -> Result<Option<ProgramTermination>> {
        loop {
            termination = self.check_limits(termination)?;
            if termination.is_some() || !self.needs_scheduling() {
                return Ok(termination);
            }
            termination = self.schedule(translator)?;
        }
    }
}

/// The stop loop's handler for an exact-mode run that has left the translator.
struct NativeRunStopHandler<'a> {
    run: &'a mut ExactModeRun,
    translator: &'a mut Translator,
    traps: TracerInstructionTraps,
}

impl TraceeStopHandler for NativeRunStopHandler<'_> {
    type Output = ProgramTermination;

    fn tracees(&mut self) -> &mut impl TraceeSet {
        &mut self.run.tracee
    }

    fn next_step(&mut self) -> Result<StopLoopControl<ProgramTermination>> {
        self.traps.renew();
        // The tracee's watchdog ends the wait.
        Ok(StopLoopControl::Wait(Duration::MAX))
    }

    fn on_stop(&mut self, _: Pid, stop: TraceeStop) -> Result<TraceeStopAction<ProgramTermination>> {
        let termination = self.run.handle_stop(stop, self.translator)?;
        let termination = self.run.prepare_to_resume(termination, self.translator)?;
        // `handle_stop` has already delivered any signal that the program catches.
        Ok(termination.map_or(TraceeStopAction::ResumeWithoutSignal, TraceeStopAction::Finish))
    }
}
