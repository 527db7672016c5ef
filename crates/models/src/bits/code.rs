//! The `code` model: flips a bit of the instruction that is about to be executed. The change stays in memory.

use super::label::planned_bit_fault;
use crate::actions::flip::{WordBitFlip, format_bits};
use crate::details::{FaultHitLocation, lowest_bit};
use crate::{
    FaultModelContext, FaultTargetThread, PlannedProgramFault, ProgramFaultAction, RandomSiteFaultModel, SeededRng,
};
use anyhow::Result;
use translator::DecodedX86Instruction;

/// The model that flips bits of machine code.
pub struct CodeFaultModel(pub FaultModelContext);

impl RandomSiteFaultModel for CodeFaultModel {
    fn choose_fault(&self, target: &FaultTargetThread, rng: &mut SeededRng) -> Result<Option<PlannedProgramFault>> {
        let spec = &*self.0.spec;
        let instruction = DecodedX86Instruction::decode_next(target.tracee)?;
        let bytes = target.tracee.registers.rip..instruction.next_address();
        let address = bytes.start + rng.below(instruction.size() as u64);
        Ok(WordBitFlip::in_memory(&bytes, address, spec.bits.count, rng).map(|(flip, bits)| {
            let details = FaultHitLocation {
                bit: lowest_bit(&bits),
                opcode: Some(instruction.opcode()),
                ..FaultHitLocation::default()
            };
            let description = format!("code {} of `{instruction}`", format_bits(bits.into_iter()));
            planned_bit_fault(ProgramFaultAction::Flip(flip), &description, details, spec)
        }))
    }
}
