//! Arms a fault in an exact-mode run, and triggers it.

use super::{AdvanceOutcome, ExactRun, Termination};
use crate::hook::{FaultContinuation, InjectableRunState, InjectionHook};
use anyhow::Result;
use translator::{StopCondition, Translator};

impl ExactRun {
    /// Arms a fault, which is triggered as soon as the run continues.
    pub fn arm(&mut self, fault: Box<dyn InjectionHook>) {
        self.fault = Some(fault);
        self.next_trigger = Some(StopCondition::instructions(self.instructions()));
    }

    /// Runs the program under the translator for as long as the fault needs that, or until it has executed
    /// `instructions` in all. Returns how the run ended, if it did.
    pub fn run_while_fault_active(
        &mut self,
        translator: &mut Translator,
        instructions: u64,
    ) -> Result<Option<Termination>> {
        let is_over = |run: &Self| run.next_trigger.is_none() && !run.translator_state.has_stuck_bits();
        Ok(match self.advance_unless(translator, StopCondition::instructions(instructions), is_over)? {
            AdvanceOutcome::Ended(termination) => Some(termination),
            _ => None,
        })
    }

    /// Whether a fault is still armed, and so may yet act on the run.
    pub fn has_armed_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// Borrows the parts of the run that a fault, or a debugger, may change.
    pub fn fault_target<'a>(&'a mut self, translator: &'a mut Translator) -> InjectableRunState<'a> {
        InjectableRunState {
            tracee: &mut self.tracee,
            translator,
            translator_state: &mut self.translator_state,
            kernel: &mut self.kernel,
            effects: &mut self.effects,
            stack_base: self.stack_base,
        }
    }

    pub(super) fn trigger_fault(&mut self, translator: &mut Translator) -> Result<Option<Termination>> {
        let Some(mut fault) = self.fault.take() else { return Ok(None) };
        if fault.uses_open_files() {
            self.unshare_descriptors()?;
        }
        let continuation = fault.on_trigger(&mut self.fault_target(translator))?;
        self.next_trigger = if let FaultContinuation::TriggerAgain(until) = continuation { Some(until) } else { None };
        match continuation {
            FaultContinuation::Done => {}
            FaultContinuation::StayArmed | FaultContinuation::TriggerAgain(_) => self.fault = Some(fault),
            FaultContinuation::HandleStop(stop) => return self.handle_stop(stop, translator),
        }
        Ok(None)
    }
}
