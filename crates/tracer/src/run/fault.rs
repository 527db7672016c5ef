//! How a fault takes hold of a run. It acts at its moment, and again whenever it has asked to.

use super::{AdvanceOutcome, ExactRun, Termination};
use anyhow::Result;
use linux::tracee::{Tracee, TraceeStop};
use std::ops::Range;
use translator::{StopCondition, Translator};

pub trait ExactFaultHook {
    fn on_trigger(&mut self, run: &mut ExactRun, translator: &mut Translator) -> Result<FaultContinuation>;

    /// The result that a traced call gets in place of being made.
    fn intercept_syscall(&mut self, _: &mut Tracee) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Whether a breakpoint that was just hit is the fault's own, and has been dealt with.
    fn handle_breakpoint(&mut self, _: &mut Tracee) -> Result<bool> {
        Ok(false)
    }
}

pub enum FaultContinuation {
    Done,
    /// It needs no clock any more, but still hears of calls and breakpoints.
    StayArmed,
    TriggerAgain(StopCondition),
    /// It is done, and has left the process in a stop that the run has to deal with.
    HandleStop(TraceeStop),
}

/// What a fault has done to a run.
#[derive(Default)]
pub struct FaultEffects {
    /// It has changed something that the program could see.
    pub applied: bool,
    /// It was there to be met, whether or not it changed anything.
    pub reached: bool,
    /// The memory that it has changed.
    pub modified_ranges: Vec<Range<u64>>,
    /// What is to be added to its description.
    pub description_suffix: String,
}

impl FaultContinuation {
    pub fn after(instructions: u64, run: &ExactRun) -> Self {
        Self::TriggerAgain(StopCondition::instructions(run.instructions().saturating_add(instructions)))
    }
}

impl ExactRun {
    /// The fault acts as soon as the run goes on.
    pub fn arm(&mut self, fault: Box<dyn ExactFaultHook>) {
        (self.fault, self.next_trigger) = (Some(fault), Some(StopCondition::instructions(self.instructions())));
    }

    /// Runs under the clock for as long as the fault needs that, or until `instructions` have been executed.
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

    pub fn has_armed_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// Takes note of a change to memory, which may be code.
    pub fn record_memory_write(&mut self, translator: &mut Translator, changed: Range<u64>) -> Result<()> {
        self.effects.modified_ranges.push(changed.clone());
        translator.remap(&self.tracee, &mut self.translator_state, changed, false)
    }

    pub(super) fn trigger_fault(&mut self, translator: &mut Translator) -> Result<Option<Termination>> {
        let Some(mut fault) = self.fault.take() else { return Ok(None) };
        let continuation = fault.on_trigger(self, translator)?;
        self.next_trigger = if let FaultContinuation::TriggerAgain(until) = continuation { Some(until) } else { None };
        match continuation {
            FaultContinuation::Done => {}
            FaultContinuation::StayArmed | FaultContinuation::TriggerAgain(_) => self.fault = Some(fault),
            FaultContinuation::HandleStop(stop) => return self.handle_stop(stop, translator),
        }
        Ok(None)
    }
}
