//! The `bus` model: one pin of the processor is faulty for one to four memory accesses.

use super::flip::format_bits;
use super::label::planned_bit_fault;
use super::{BusPin, BusPinFault};
use crate::details::{FaultDetails, lowest_bit};
use crate::{FaultAction, FaultModelContext, PlannedFault, RandomFaultModel, SeededRng, TargetThread};
use anyhow::Result;
use translator::DecodedInstruction;

const MAX_FAULTY_ACCESSES: u64 = 4;

/// The model that emulates pin-level faults on the processor's memory bus.
pub struct BusFaultModel(pub FaultModelContext);

impl RandomFaultModel for BusFaultModel {
    fn choose_fault(&self, target: &TargetThread, rng: &mut SeededRng) -> Result<Option<PlannedFault>> {
        let spec = &*self.0.spec;
        let pins = if spec.bits.pins.is_empty() { &BusPin::ALL[..] } else { &spec.bits.pins };
        let Some((&pin, _)) = rng.choose_weighted(pins, |pin| pin.weight()) else { return Ok(None) };
        let bits = rng.sample((0..pin.line_count()).collect(), spec.bits.count as usize);
        let fault = BusPinFault {
            pin,
            lines: bits.iter().map(|bit| 1 << bit).sum(),
            accesses: 1 + rng.below(MAX_FAULTY_ACCESSES) as u32,
        };
        let instruction = DecodedInstruction::decode_next(target.tracee)?;
        let details =
            FaultDetails { bit: lowest_bit(&bits), opcode: Some(instruction.opcode()), ..FaultDetails::default() };
        let description = format!(
            "{}{} for {} access{} from `{}`",
            pin.name(),
            if bits.is_empty() { String::new() } else { format!(" {}", format_bits(bits.into_iter())) },
            fault.accesses,
            if fault.accesses > 1 { "es" } else { "" },
            instruction,
        );
        let mut planned = planned_bit_fault(FaultAction::Bus(fault), &description, details, spec);
        planned.label.kind = Some(pin.name().into());
        Ok(Some(planned))
    }
}
