//! The `skip` model: one instruction is not executed, as after a glitch of the processor's clock or voltage.

use super::label::planned_bit_fault;
use crate::{
    FaultHitLocation, FaultModelContext, FaultTargetThread, PlannedProgramFault, ProgramFaultAction,
    RandomSiteFaultModel, SeededRng,
};
use anyhow::Result;
use translator::DecodedX86Instruction;

/// The model that skips instructions.
pub struct InstructionSkipModel(pub FaultModelContext);

impl RandomSiteFaultModel for InstructionSkipModel {
    fn choose_fault(&self, target: &FaultTargetThread, _: &mut SeededRng) -> Result<Option<PlannedProgramFault>> {
        let instruction = DecodedX86Instruction::decode_next(target.tracee)?;
        let details = FaultHitLocation { opcode: Some(instruction.opcode()), ..FaultHitLocation::default() };
        let description = format!("skip `{instruction}`");
        Ok(Some(planned_bit_fault(ProgramFaultAction::Skip, &description, details, &self.0.spec)))
    }
}
