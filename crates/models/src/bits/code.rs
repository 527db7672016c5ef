//! The `code` model: flips a bit of the instruction that is about to be executed. The change stays in memory.

use super::flip::{WordBitFlip, format_bits};
use super::label::planned_bit_fault;
use crate::details::{FaultDetails, lowest_bit};
use crate::{FaultAction, FaultModelContext, PlannedFault, RandomFaultModel, SeededRng, TargetThread};
use anyhow::Result;
use translator::DecodedInstruction;

/// The model that flips bits of machine code.
pub struct CodeFaultModel(pub FaultModelContext);

impl RandomFaultModel for CodeFaultModel {
    fn choose_fault(&self, target: &TargetThread, rng: &mut SeededRng) -> Result<Option<PlannedFault>> {
        let spec = &*self.0.spec;
        let instruction = DecodedInstruction::decode_next(target.tracee)?;
        let bytes = target.tracee.registers.rip..instruction.next_address();
        let address = bytes.start + rng.below(instruction.size() as u64);
        Ok(WordBitFlip::in_memory(&bytes, address, spec.bits.count, rng).map(|(flip, bits)| {
            let details =
                FaultDetails { bit: lowest_bit(&bits), opcode: Some(instruction.opcode()), ..FaultDetails::default() };
            let description = format!("code {} of `{instruction}`", format_bits(bits.into_iter()));
            planned_bit_fault(FaultAction::Flip(flip), &description, details, spec)
        }))
    }
}
