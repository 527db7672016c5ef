//! The `reg` model: flips a bit of a register that an instruction reads or writes. Every such bit is equally likely.

use super::label::planned_bit_fault;
use crate::actions::flip::{WordBitFlip, format_bits};
use crate::details::{FaultHitLocation, lowest_bit};
use crate::{
    FaultModelContext, FaultTargetThread, PlannedProgramFault, ProgramFaultAction, RandomSiteFaultModel, SeededRng,
};
use anyhow::Result;
use translator::{DecodedX86Instruction, OperandAccess, RegisterOperand};

/// The model that flips bits of an instruction's register operands.
pub struct RegisterFaultModel(pub FaultModelContext);

impl RandomSiteFaultModel for RegisterFaultModel {
    fn needs_operands(&self) -> bool {
        !self.0.spec.bits.program_counter
    }

    fn choose_fault(&self, target: &FaultTargetThread, rng: &mut SeededRng) -> Result<Option<PlannedProgramFault>> {
        let spec = &*self.0.spec;
        let instruction = DecodedX86Instruction::decode_next(target.tracee)?;
        let mut operands = instruction.operands();
        if spec.bits.program_counter {
            operands.push(RegisterOperand::program_counter());
        }
        let Some((operand, index)) = rng.choose_weighted(&operands, |operand| operand.bits.len() as u64) else {
            return Ok(None);
        };
        let first_bit = operand.bits[index as usize];
        let Some((flip, bits)) = WordBitFlip::in_register(operand, first_bit, spec.bits.count, rng) else {
            return Ok(None);
        };
        let afterwards = operand.access == OperandAccess::Write;
        let details = FaultHitLocation {
            register: Some(operand.name.clone()),
            bit: lowest_bit(&bits),
            opcode: Some(instruction.opcode()),
            ..FaultHitLocation::default()
        };
        let bits = format_bits(bits.into_iter());
        let description =
            format!("{} {bits} {} `{instruction}`", operand.name, if afterwards { "after" } else { "before" });
        let action = ProgramFaultAction::Flip(WordBitFlip { afterwards, ..flip });
        Ok(Some(planned_bit_fault(action, &description, details, spec)))
    }
}
