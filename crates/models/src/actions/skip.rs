//! The fault that the `skip` model injects: one instruction has no effect.

use anyhow::Result;
use linux::tracee::Tracee;
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use translator::DecodedX86Instruction;

/// Moves a stopped thread past its next instruction without executing it.
pub fn skip_next_instruction(tracee: &mut Tracee) -> Result<()> {
    tracee.registers.rip = DecodedX86Instruction::decode_next(tracee)?.next_address();
    Ok(())
}

/// The hook that skips the next instruction of a run.
#[derive(Clone)]
pub struct InstructionSkipHook;

impl InjectionHook for InstructionSkipHook {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        skip_next_instruction(run.tracee)?;
        // The instruction counts as a no-op would, which keeps the run in step with the golden run.
        run.translator_state.count.instructions += 1;
        run.effects.applied = true;
        Ok(FaultHookNextAction::Done)
    }
}
