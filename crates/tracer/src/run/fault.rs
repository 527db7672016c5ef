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
        self.trigger_thread = None;
    }

    /// When the armed fault is to be triggered if the current thread goes on.
    pub(super) fn active_trigger(&mut self) -> TranslatorStopCondition {
        let tasks = &self.kernel.tasks;
        match self.trigger_thread {
            Some(thread) if tasks.thread(thread).is_none() => (self.fault, self.next_trigger) = (None, None),
            Some(thread) if thread != tasks.current_thread_id() || tasks.current_thread().blocked.is_some() => {
                return TranslatorStopCondition::END;
            }
            _ => {}
        }
        self.next_trigger.unwrap_or(TranslatorStopCondition::END)
    }

    /// Runs the program under the translator for as long as the fault needs that, or until it has executed
    /// `instructions` in all. Returns how the run ended, if it did.
    pub fn run_while_fault_active(
        &mut self,
        translator: &mut Translator,
        instructions: u64,
    ) -> Result<Option<ProgramTermination>> {
        let is_over = |run: &Self| run.next_trigger.is_none() && !run.has_stuck_bits();
        Ok(match self.advance_unless(translator, TranslatorStopCondition::instructions(instructions), is_over)? {
            ExactRunStopReason::Ended(termination) => Some(termination),
            _ => None,
        })
    }

    fn has_stuck_bits(&self) -> bool {
        self.translator_state.code.has_stuck_bits()
            || self.switched_out.values().any(|process| process.code.has_stuck_bits())
    }

    /// Whether a fault is still armed, and so may yet act on the run.
    pub fn has_armed_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// Borrows the parts of the run that a fault, or a debugger, may change.
    pub fn fault_target<'a>(&'a mut self, translator: &'a mut Translator) -> ExactRunInjectionContext<'a> {
        ExactRunInjectionContext {
            caller: self.calling_thread(),
            other_stack_pointers: self.other_stack_pointers(),
            tracee: &mut self.tracee,
            translator,
            translator_state: &mut self.translator_state,
            kernel: &mut self.kernel,
            effects: &mut self.effects,
        }
    }

    pub(super) fn trigger_fault(&mut self, translator: &mut Translator) -> Result<Option<ProgramTermination>> {
        let Some(mut fault) = self.fault.take() else { return Ok(None) };
        if fault.changes_files_by_path() {
            self.unshare_tree()?;
        } else if fault.uses_open_files() || (self.effects.applied && !self.shared_mappings.is_empty()) {
            // A later fault is chosen from the mappings, in which a fork must not have private copies.
            self.unshare_descriptors()?;
        }
        let may_raise_signals = fault.may_raise_signals();
        let continuation = fault.on_trigger(&mut self.fault_target(translator))?;
        (self.next_trigger, self.trigger_thread) = match continuation {
            FaultHookNextAction::TriggerAgain(until) => (Some(until), None),
            FaultHookNextAction::TriggerInThread(until) => (Some(until), Some(self.kernel.tasks.current_thread_id())),
            _ => (None, None),
        };
        match continuation {
            FaultHookNextAction::Done => {}
            FaultHookNextAction::HandleStop(stop) => return self.handle_stop(stop, translator),
            _ => self.fault = Some(fault),
        }
        self.kernel.may_have_real_signal |= may_raise_signals;
        Ok(None)
    }
}
