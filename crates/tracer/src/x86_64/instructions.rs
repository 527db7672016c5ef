//! The instructions whose results vary between runs or machines: `cpuid`, `rdtsc`, `rdtscp` and `xgetbv`.

use super::{CpuLevel, VirtualCpuid};
use anyhow::Result;
use linux::privileges::ARCH_SET_CPUID;
use linux::tracee::{GeneralPurposeRegisters, Tracee};
use translator::{DecodedX86Instruction, EmulatedInstruction};

/// The virtual time-stamp counter runs at 3 GHz.
const CYCLES_PER_NANOSECOND: u64 = 3;

/// Makes `rdtsc`, and `cpuid` where the processor supports that, raise a signal in a tracee that runs natively.
pub fn trap_emulated_instructions(tracee: &mut Tracee) -> Result<()> {
    tracee.checked_syscall(libc::SYS_prctl, &[libc::PR_SET_TSC as u64, libc::PR_TSC_SIGSEGV as u64])?;
    // The call's own result is ignored, because some processors cannot trap `cpuid`.
    tracee.syscall(libc::SYS_arch_prctl, &[ARCH_SET_CPUID, 0]).map(drop)
}

/// Returns the instruction to emulate, if a signal with this `si_code` was raised by one that is trapped.
pub fn trapped_instruction(tracee: &Tracee, signal: i32, code: i32) -> Result<Option<EmulatedInstruction>> {
    if (signal, code) != (libc::SIGSEGV, libc::SI_KERNEL) {
        return Ok(None);
    }
    Ok(DecodedX86Instruction::decode_next(tracee)?.as_emulated())
}

/// Moves the tracee past its next instruction without executing it.
pub fn skip_instruction(tracee: &mut Tracee) -> Result<()> {
    tracee.registers.rip = DecodedX86Instruction::decode_next(tracee)?.next_address();
    Ok(())
}

/// Sets the registers as `cpuid` would on the virtual processor.
pub fn answer_cpuid(registers: &mut GeneralPurposeRegisters, cpuid: &VirtualCpuid) {
    let answer = cpuid.query(registers.rax as u32, registers.rcx as u32);
    [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer.map(u64::from);
}

/// Sets the registers as `rdtsc` or `rdtscp` would on core 0, this many nanoseconds into the run.
pub fn answer_timestamp(registers: &mut GeneralPurposeRegisters, instruction: EmulatedInstruction, nanoseconds: u64) {
    let cycles = nanoseconds * CYCLES_PER_NANOSECOND;
    registers.rax = cycles & 0xffff_ffff;
    registers.rdx = cycles >> 32;
    if instruction == EmulatedInstruction::Rdtscp {
        registers.rcx = 0;
    }
}

/// Removes from the result of `xgetbv` the register sets that the virtual processor lacks.
pub fn mask_xgetbv(registers: &mut GeneralPurposeRegisters, level: Option<CpuLevel>) {
    registers.rax &= u64::from(level.map_or(u32::MAX, CpuLevel::xcr0));
}
