//! Runs a program in exact mode, under the translator up to a chosen point, or natively to its end.

use super::state::{AdvanceOutcome, ExactRun, StateSharedWithParent};
use crate::stop_loop::{StopAction, StopHandler, StopLoopControl, run_stop_loop};
use crate::termination::{HangReason, Termination};
use crate::x86_64;
use anyhow::Result;
use linux::process::Pid;
use linux::tracee::{TraceeSet, TraceeStop};
use std::time::Duration;
use translator::{StopCondition, Translator, TranslatorEvent};

/// The most instructions that the translator runs at once, so that time limits are checked in between.
const SLICE_INSTRUCTIONS: u64 = 1 << 27;

/// The most instructions of generated code that a faulted run may single-step. Beyond that it counts as a hang, since
/// it would take hours to reach its budget.
const MAX_GENERATED_INSTRUCTIONS: u64 = 100_000;

impl ExactRun {
    /// Runs the program under the translator until the condition is met or the run ends.
    pub fn advance(&mut self, translator: &mut Translator, until: StopCondition) -> Result<AdvanceOutcome> {
        self.advance_unless(translator, until, |_| false)
    }

    /// Runs the program under the translator like [`advance`](Self::advance), but also stops as soon as `is_far_enough`
    /// holds.
    pub(super) fn advance_unless(
        &mut self,
        translator: &mut Translator,
        until: StopCondition,
        is_far_enough: fn(&Self) -> bool,
    ) -> Result<AdvanceOutcome> {
        while !is_far_enough(self) {
            let trigger = self.next_trigger.unwrap_or(StopCondition::END);
            let slice = StopCondition {
                instructions: until
                    .instructions
                    .min(trigger.instructions)
                    .min(self.instructions() + SLICE_INSTRUCTIONS),
                site: until.site.min(trigger.site),
                before_syscall: until.before_syscall || self.sharing == StateSharedWithParent::Everything,
                before_sync_point: until.before_sync_point,
                single_step: trigger.single_step,
            };
            let termination = match translator.run(&mut self.tracee, &mut self.translator_state, slice)? {
                TranslatorEvent::Reached => {
                    let at_site = self.instructions() < slice.instructions;
                    if self.instructions() >= trigger.instructions || (at_site && slice.site == trigger.site) {
                        self.trigger_fault(translator)?
                    } else if at_site || self.instructions() >= until.instructions {
                        break;
                    } else {
                        None
                    }
                }
                TranslatorEvent::BeforeSyscall if until.before_syscall => return Ok(AdvanceOutcome::BeforeSyscall),
                TranslatorEvent::BeforeSyscall => self.unshare_descriptors().map(|()| None)?,
                TranslatorEvent::Emulate(emulated) => self.emulate_instruction(emulated).map(|()| None)?,
                TranslatorEvent::Xgetbv => {
                    x86_64::mask_xgetbv(&mut self.tracee.registers, self.kernel.cpu_level());
                    None
                }
                TranslatorEvent::SteppingGeneratedCode if self.access_log.is_some() => {
                    Some(Termination::Unsupported("generated code"))
                }
                TranslatorEvent::SteppingGeneratedCode => (self.translator_state.generated_instructions
                    >= MAX_GENERATED_INSTRUCTIONS)
                    .then_some(Termination::Hang(HangReason::Instructions)),
                TranslatorEvent::Stopped(stop) => self.handle_stop(stop, translator)?,
            };
            if let Some(termination) = self.check_limits(termination)? {
                return Ok(AdvanceOutcome::Ended(termination));
            }
        }
        Ok(AdvanceOutcome::Reached)
    }

    /// Executes the next instruction, such as the system call or the sync point that the run has stopped before.
    pub fn step_over(&mut self, translator: &mut Translator) -> Result<AdvanceOutcome> {
        self.advance(translator, StopCondition::instructions(self.instructions() + 1))
    }

    /// Runs the program under the translator to its end. Reaching `budget` instructions is a hang.
    pub fn finish_translated(&mut self, translator: &mut Translator, budget: u64) -> Result<Termination> {
        Ok(match self.advance(translator, StopCondition::instructions(budget))? {
            AdvanceOutcome::Ended(termination) => termination,
            _ => Termination::Hang(HangReason::Instructions),
        })
    }

    /// Runs the program natively to its end, without counting instructions.
    pub fn finish_natively(&mut self, translator: &mut Translator) -> Result<Termination> {
        self.unshare_descriptors()?;
        self.switch_to_native()?;
        self.tracee.resume_thread(self.tracee.pid(), 0, false)?;
        run_stop_loop(&mut NativeExecution { run: self, translator })
    }
}

/// The stop loop's handler for an exact-mode run that has left the translator.
struct NativeExecution<'a> {
    run: &'a mut ExactRun,
    translator: &'a mut Translator,
}

impl StopHandler for NativeExecution<'_> {
    type Output = Termination;

    fn tracees(&mut self) -> &mut impl TraceeSet {
        &mut self.run.tracee
    }

    fn next_step(&mut self) -> Result<StopLoopControl<Termination>> {
        // The tracee's watchdog ends the wait.
        Ok(StopLoopControl::Wait(Duration::MAX))
    }

    fn on_stop(&mut self, _: Pid, stop: TraceeStop) -> Result<StopAction<Termination>> {
        let termination = self.run.handle_stop(stop, self.translator)?;
        // `handle_stop` has already delivered any signal that the program catches.
        Ok(self.run.check_limits(termination)?.map_or(StopAction::ResumeWithoutSignal, StopAction::Finish))
    }
}
