//! Executes one instruction where it is: for what cannot be translated, the processor knows best.

use crate::{DecodedInstruction, StopCondition, Translator, TranslatorEvent, TranslatorState};
use anyhow::Result;
use iced_x86::{InstructionInfoFactory, Mnemonic};
use linux::tracee::{Registers, Tracee, TraceeStop};

/// How many steps through generated code pass between two [`Event::Crawling`].
const GENERATED_REPORT_INTERVAL: u64 = 10_000;

impl Translator {
    pub(crate) fn step(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        until: StopCondition,
    ) -> Result<Option<TranslatorEvent>> {
        let address = tracee.registers.rip;
        let instruction = DecodedInstruction::decode_next(tracee)?;
        let is_site = self.regions.is_site(&state.regions, &instruction);
        if is_site && state.count.sites >= until.site {
            return Ok(Some(TranslatorEvent::Reached));
        }
        if until.before_syscall && instruction.is_system_call() {
            return Ok(Some(TranslatorEvent::BeforeSyscall));
        }
        if let Some(stuck_bits) = state.stuck_bits
            && stuck_bits.kind().is_read_by(&instruction, &mut InstructionInfoFactory::new())
            && !stuck_bits.force(tracee)?
        {
            self.set_stuck_bits(state, None);
        }
        match &mut self.shadow {
            // Code that can change is data too.
            Some(shadow) if self.regions.find(&state.regions, address).is_none() => shadow.record_unknown(),
            Some(shadow) => shadow.record(&instruction, tracee.registers),
            None => {}
        }
        let event = execute(tracee, &instruction)?;
        let faulted =
            matches!(event, Some(TranslatorEvent::Stopped(TraceeStop::Signal(_)))) && tracee.registers.rip == address;
        if !faulted {
            state.count.instructions += 1;
            state.count.sites += u64::from(is_site);
        }
        if event.is_some() {
            return Ok(event);
        }
        if instruction.is_system_call() {
            // The filter only traces changes of mappings that are made from the cache.
            self.remap(tracee, state, 0..0, true)?;
        }
        if self.regions.find(&state.regions, address).is_none() {
            state.generated_instructions += 1;
            return Ok(state
                .generated_instructions
                .is_multiple_of(GENERATED_REPORT_INTERVAL)
                .then_some(TranslatorEvent::SteppingGeneratedCode));
        }
        Ok(None)
    }
}

/// Steps, and removes the traces that stepping leaves.
fn execute(tracee: &mut Tracee, instruction: &DecodedInstruction) -> Result<Option<TranslatorEvent>> {
    let Registers { rip, flags, .. } = tracee.registers;
    let traps_itself = flags & Registers::TRAP_FLAG != 0 || instruction.0.mnemonic() == Mnemonic::Int1;
    if let Some(emulated) = instruction.as_emulated() {
        return Ok(Some(TranslatorEvent::Emulate(emulated)));
    }
    if traps_itself {
        return Ok(Some(TranslatorEvent::Stopped(tracee.resume()?)));
    }
    let mut stop = tracee.step()?;
    while stop.is_none() && instruction.has_rep_prefix() && tracee.registers.rip == rip {
        stop = tracee.step()?;
    }
    if instruction.is_system_call() && tracee.registers.rip == instruction.next_address() {
        tracee.registers.r11 &= !Registers::TRAP_FLAG;
    }
    if stop.is_none() && matches!(instruction.0.mnemonic(), Mnemonic::Pushfq | Mnemonic::Pushf) {
        let (address, mut high) = (tracee.registers.rsp + 1, [0]);
        tracee.read(address, &mut high)?;
        tracee.write(address, &[high[0] & !1])?;
    }
    Ok(stop
        .map(TranslatorEvent::Stopped)
        .or((instruction.0.mnemonic() == Mnemonic::Xgetbv).then_some(TranslatorEvent::Xgetbv)))
}
