//! Single-stepping, which lets the processor execute in place any instruction that cannot be translated.

use crate::instruction::DecodedX86Instruction;
use crate::stop::{TranslatorStopCondition, TranslatorStopReason};
use crate::translator::{Translator, TranslatorState};
use anyhow::Result;
use iced_x86::{InstructionInfoFactory, Mnemonic};
use linux::tracee::{GeneralPurposeRegisters, Tracee, TraceeStop};

impl Translator {
    /// Single-steps and counts one instruction. Returns an event if the caller needs to know of one.
    pub(crate) fn step(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        until: TranslatorStopCondition,
    ) -> Result<Option<TranslatorStopReason>> {
        let address = tracee.registers.rip;
        let instruction = DecodedX86Instruction::decode_next(tracee)?;
        let is_site = self.regions.is_site(&state.code, &instruction);
        if is_site && state.count.sites >= until.site {
            return Ok(Some(TranslatorStopReason::Reached));
        }
        if until.before_syscall && instruction.is_system_call() {
            return Ok(Some(TranslatorStopReason::BeforeSyscall));
        }
        if let Some(stuck_bits) = state.code.stuck_bits
            && stuck_bits.kind().is_read_by(&instruction, &mut InstructionInfoFactory::new())
            && !stuck_bits.force(tracee)?
        {
            self.set_stuck_bits(state, None);
        }
        match &mut self.shadow {
            // Memory outside the regions may be compared as data, so fetching from it is an access as well.
            Some(shadow) if self.regions.find(&state.code, address).is_none() => shadow.record_unknown(),
            Some(shadow) => shadow.record(&instruction, tracee.registers),
            None => {}
        }
        let event = execute(tracee, &instruction)?;
        let faulted = matches!(event, Some(TranslatorStopReason::Stopped(TraceeStop::Signal(_))))
            && tracee.registers.rip == address;
        if !faulted {
            state.count.instructions += 1;
            state.count.sites += u64::from(is_site);
        }
        if event.is_some() {
            return Ok(event);
        }
        if instruction.is_pause() {
            let Some(left) = state.pauses_left.checked_sub(1) else { return Ok(Some(TranslatorStopReason::Spinning)) };
            state.pauses_left = left;
        }
        if instruction.is_system_call() {
            // The seccomp filter traces changes of mappings only when they are made from the code cache.
            self.remap(tracee, state, 0..0, true)?;
        }
        Ok(None)
    }
}

/// Executes one instruction. Single-stepping sets the trap flag, so this also clears the copies of it that `syscall`
/// and `pushf` make.
fn execute(tracee: &mut Tracee, instruction: &DecodedX86Instruction) -> Result<Option<TranslatorStopReason>> {
    let GeneralPurposeRegisters { rip, flags, .. } = tracee.registers;
    let traps_itself = flags & GeneralPurposeRegisters::TRAP_FLAG != 0 || instruction.0.mnemonic() == Mnemonic::Int1;
    if let Some(emulated) = instruction.as_emulated() {
        return Ok(Some(TranslatorStopReason::Emulate(emulated)));
    }
    if traps_itself {
        return Ok(Some(TranslatorStopReason::Stopped(tracee.resume()?)));
    }
    let mut stop = tracee.step()?;
    while stop.is_none() && instruction.has_rep_prefix() && tracee.registers.rip == rip {
        stop = tracee.step()?;
    }
    if instruction.is_system_call() && tracee.registers.rip == instruction.next_address() {
        tracee.registers.r11 &= !GeneralPurposeRegisters::TRAP_FLAG;
    }
    if stop.is_none() && matches!(instruction.0.mnemonic(), Mnemonic::Pushfq | Mnemonic::Pushf) {
        // The trap flag is the lowest bit of the second byte that was pushed.
        let address = tracee.registers.rsp + 1;
        let mut high = [0];
        tracee.read(address, &mut high)?;
        tracee.write(address, &[high[0] & !1])?;
    }
    Ok(match stop {
        Some(stop) => Some(TranslatorStopReason::Stopped(stop)),
        None if instruction.0.mnemonic() == Mnemonic::Xgetbv => Some(TranslatorStopReason::Xgetbv),
        None => None,
    })
}
