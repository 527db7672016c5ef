//! One decoded instruction of the program.

use anyhow::Result;
use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter, Mnemonic};
use linux::tracee::Tracee;
use std::fmt;

pub(crate) const MAX_INSTRUCTION_BYTES: usize = 15;

#[derive(Clone, Copy)]
pub struct DecodedInstruction(pub(crate) iced_x86::Instruction);

/// An instruction whose answer differs from run to run unless the tracer gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmulatedInstruction {
    Cpuid,
    Rdtsc,
    Rdtscp,
}

impl DecodedInstruction {
    pub(crate) fn decode(bytes: &[u8], address: u64) -> Self {
        // Makers disagree on branches with an operand-size prefix. Read AMD's way they stand out, and get stepped.
        Self(Decoder::with_ip(64, bytes, address, DecoderOptions::AMD).decode())
    }

    /// The instruction that the tracee executes next.
    pub fn decode_next(tracee: &Tracee) -> Result<Self> {
        let mut bytes = [0; MAX_INSTRUCTION_BYTES];
        let length = tracee.peek(tracee.registers.rip, &mut bytes)?;
        Ok(Self::decode(&bytes[..length], tracee.registers.rip))
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn is_return(&self) -> bool {
        self.0.mnemonic() == Mnemonic::Ret
    }

    pub fn next_address(&self) -> u64 {
        self.0.next_ip()
    }

    pub fn as_emulated(&self) -> Option<EmulatedInstruction> {
        match self.0.mnemonic() {
            Mnemonic::Cpuid => Some(EmulatedInstruction::Cpuid),
            Mnemonic::Rdtsc => Some(EmulatedInstruction::Rdtsc),
            Mnemonic::Rdtscp => Some(EmulatedInstruction::Rdtscp),
            _ => None,
        }
    }

    pub fn is_system_call(&self) -> bool {
        self.0.mnemonic() == Mnemonic::Syscall
    }

    /// A string instruction that the processor interrupts after each round when it is stepped.
    pub fn has_rep_prefix(&self) -> bool {
        self.0.is_string_instruction() && (self.0.has_rep_prefix() || self.0.has_repne_prefix())
    }
}

impl fmt::Display for DecodedInstruction {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let mut formatter = IntelFormatter::new();
        let options = formatter.options_mut();
        options.set_space_after_operand_separator(true);
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        let mut text = String::new();
        formatter.format(&self.0, &mut text);
        output.write_str(&text)
    }
}
