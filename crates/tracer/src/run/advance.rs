//! Runs a program in exact mode, under the translator up to a chosen point, or natively to its end.

use super::state::{ExactModeRun, ExactRunStopReason, StateSharedWithParent};
use crate::stop_loop::{StopLoopControl, TraceeStopAction, TraceeStopHandler, run_stop_loop};
use crate::termination::{HangReason, ProgramTermination};
use crate::x86_64;
use anyhow::Result;
use linux::process::Pid;
use linux::tracee::{TraceeSet, TraceeStop};
use std::time::Duration;
use translator::{Translator, TranslatorStopCondition, TranslatorStopReason};

/// The most instructions that the translator runs at once, so that time limits are checked in between.
const SLICE_INSTRUCTIONS: u64 = 1 << 27;

/// The most instructions of generated code that a faulted run may single-step. Beyond that it counts as a hang, since
/// it would take hours to reach its budget.
const MAX_GENERATED_INSTRUCTIONS: u64 = 100_000;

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
    pub(super) fn advance_unless(
        &mut self,
        translator: &mut Translator,
        until: TranslatorStopCondition,
        is_far_enough: fn(&Self) -> bool,
    ) -> Result<ExactRunStopReason> {
        while !is_far_enough(self) {
            let trigger = self.next_trigger.unwrap_or(TranslatorStopCondition::END);
            let slice = TranslatorStopCondition {
                instructions: until
                    .instructions
                    .min(trigger.instructions)
                    .min(self.instructions() + SLICE_INSTRUCTIONS),
                site: until.site.min(trigger.site),
                before_syscall: until.before_syscall
                    || trigger.before_syscall
                    || self.sharing == StateSharedWithParent::Everything,
                before_sync_point: until.before_sync_point,
                single_step: trigger.single_step,
            };
            let termination = match translator.run(&mut self.tracee, &mut self.translator_state, slice)? {
                TranslatorStopReason::Reached => {
                    let at_site = self.instructions() < slice.instructions;
                    if self.instructions() >= trigger.instructions || (at_site && slice.site == trigger.site) {
                        self.trigger_fault(translator)?
                    } else if at_site || self.instructions() >= until.instructions {
                        break;
                    } else {
                        None
                    }
                }
                TranslatorStopReason::BeforeSyscall if trigger.before_syscall => self.trigger_fault(translator)?,
                TranslatorStopReason::BeforeSyscall if until.before_syscall => {
                    return Ok(ExactRunStopReason::BeforeSyscall);
                }
                TranslatorStopReason::BeforeSyscall => self.unshare_descriptors().map(|()| None)?,
                TranslatorStopReason::Emulate(emulated) => self.emulate_instruction(emulated).map(|()| None)?,
                TranslatorStopReason::Xgetbv => {
                    self.cpu_queries += 1;
                    x86_64::mask_xgetbv(&mut self.tracee.registers, self.kernel.cpu_level());
                    None
                }
                TranslatorStopReason::SteppingGeneratedCode if self.access_log.is_some() => {
                    Some(ProgramTermination::Unsupported("generated code"))
                }
                TranslatorStopReason::SteppingGeneratedCode => (self.translator_state.generated_instructions
                    >= MAX_GENERATED_INSTRUCTIONS)
                    .then_some(ProgramTermination::Hang(HangReason::Instructions)),
                TranslatorStopReason::Stopped(stop) => self.handle_stop(stop, translator)?,
            };
            if let Some(termination) = self.check_limits(termination)? {
                return Ok(ExactRunStopReason::Ended(termination));
            }
        }
        Ok(ExactRunStopReason::Reached)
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

    /// Runs the program natively to its end, without counting instructions.
    pub fn finish_natively(&mut self, translator: &mut Translator) -> Result<ProgramTermination> {
        self.unshare_descriptors()?;
        self.switch_to_native()?;
        self.tracee.resume_thread(self.tracee.pid(), 0, false)?;
        run_stop_loop(&mut NativeRunStopHandler { run: self, translator })
    }
}

/// The stop loop's handler for an exact-mode run that has left the translator.
struct NativeRunStopHandler<'a> {
    run: &'a mut ExactModeRun,
    translator: &'a mut Translator,
}

impl TraceeStopHandler for NativeRunStopHandler<'_> {
    type Output = ProgramTermination;

    fn tracees(&mut self) -> &mut impl TraceeSet {
        &mut self.run.tracee
    }

    fn next_step(&mut self) -> Result<StopLoopControl<ProgramTermination>> {
        // The tracee's watchdog ends the wait.
        Ok(StopLoopControl::Wait(Duration::MAX))
    }

    fn on_stop(&mut self, _: Pid, stop: TraceeStop) -> Result<TraceeStopAction<ProgramTermination>> {
        let termination = self.run.handle_stop(stop, self.translator)?;
        // `handle_stop` has already delivered any signal that the program catches.
        Ok(self.run.check_limits(termination)?.map_or(TraceeStopAction::ResumeWithoutSignal, TraceeStopAction::Finish))
    }
}
