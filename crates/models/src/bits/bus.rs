//! The `bus` model: one pin of the processor is faulty for one to four memory accesses.

use super::label::planned_bit_fault;
use crate::actions::bus_fault::MemoryBusPinFault;
use crate::actions::flip::format_bits;
use crate::details::{FaultHitLocation, lowest_bit};
use crate::{
    BusPinKind, FaultModelContext, FaultTargetThread, PlannedProgramFault, ProgramFaultAction, RandomSiteFaultModel,
    SeededRng,
};
use anyhow::Result;
use translator::DecodedX86Instruction;

const MAX_FAULTY_ACCESSES: u64 = 4;

/// The model that emulates pin-level faults on the processor's memory bus.
pub struct MemoryBusFaultModel(pub FaultModelContext);

impl RandomSiteFaultModel for MemoryBusFaultModel {
    fn choose_fault(&self, target: &FaultTargetThread, rng: &mut SeededRng) -> Result<Option<PlannedProgramFault>> {
        let spec = &*self.0.spec;
        let pins = if spec.bits.pins.is_empty() { &BusPinKind::ALL[..] } else { &spec.bits.pins };
        let Some((&pin, _)) = rng.choose_weighted(pins, |pin| pin.weight()) else { return Ok(None) };
        let bits = rng.sample((0..pin.line_count()).collect(), spec.bits.count as usize);
        let fault = MemoryBusPinFault {
            pin,
            lines: bits.iter().map(|bit| 1 << bit).sum(),
            accesses: 1 + rng.below(MAX_FAULTY_ACCESSES) as u32,
        };
        let instruction = DecodedX86Instruction::decode_next(target.tracee)?;
        let details = FaultHitLocation {
            bit: lowest_bit(&bits),
            opcode: Some(instruction.opcode()),
            ..FaultHitLocation::default()
        };
        let description = format!(
            "{}{} for {} access{} from `{}`",
            pin.name(),
            if bits.is_empty() { String::new() } else { format!(" {}", format_bits(bits.into_iter())) },
            fault.accesses,
            if fault.accesses > 1 { "es" } else { "" },
            instruction,
        );
        let mut planned = planned_bit_fault(ProgramFaultAction::Bus(fault), &description, details, spec);
        planned.label.kind = Some(pin.name().into());
        Ok(Some(planned))
    }
}
