//! Arms a fault in an exact-mode run, and triggers it.

use super::{ExactModeRun, ExactRunStopReason, ProgramTermination};
use crate::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use anyhow::Result;
use translator::{Translator, TranslatorStopCondition};

impl ExactModeRun {
    /// Arms a fault, which is triggered as soon as the run continues.
    pub fn arm(&mut self, fault: Box<dyn InjectionHook>) {
        self.fault = Some(fault);
        self.next_trigger = Some(TranslatorStopCondition::instructions(self.instructions()));
    }

    /// Runs the program under the translator for as long as the fault needs that, or until it has executed
    /// `instructions` in all. Returns how the run ended, if it did.
    pub fn run_while_fault_active(
        &mut self,
        translator: &mut Translator,
        instructions: u64,
    ) -> Result<Option<ProgramTermination>> {
        let is_over = |run: &Self| run.next_trigger.is_none() && !run.translator_state.has_stuck_bits();
        Ok(match self.advance_unless(translator, TranslatorStopCondition::instructions(instructions), is_over)? {
            ExactRunStopReason::Ended(termination) => Some(termination),
            _ => None,
        })
    }

    /// Whether a fault is still armed, and so may yet act on the run.
    pub fn has_armed_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// Borrows the parts of the run that a fault, or a debugger, may change.
    pub fn fault_target<'a>(&'a mut self, translator: &'a mut Translator) -> ExactRunInjectionContext<'a> {
        ExactRunInjectionContext {
            caller: self.calling_thread(),
            tracee: &mut self.tracee,
            translator,
            translator_state: &mut self.translator_state,
            kernel: &mut self.kernel,
            effects: &mut self.effects,
            stack_base: self.stack_base,
        }
    }

    pub(super) fn trigger_fault(&mut self, translator: &mut Translator) -> Result<Option<ProgramTermination>> {
        let Some(mut fault) = self.fault.take() else { return Ok(None) };
        if fault.changes_files_by_path() {
            self.unshare_tree()?;
        } else if fault.uses_open_files() {
            self.unshare_descriptors()?;
        }
        let may_raise_signals = fault.may_raise_signals();
        let continuation = fault.on_trigger(&mut self.fault_target(translator))?;
        self.next_trigger =
            if let FaultHookNextAction::TriggerAgain(until) = continuation { Some(until) } else { None };
        match continuation {
            FaultHookNextAction::Done => {}
            FaultHookNextAction::StayArmed | FaultHookNextAction::TriggerAgain(_) => self.fault = Some(fault),
            FaultHookNextAction::HandleStop(stop) => return self.handle_stop(stop, translator),
        }
        if may_raise_signals { self.deliver_pending_signal(translator) } else { Ok(None) }
    }
}
