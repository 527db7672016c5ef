//! The decoding and printing of single x86-64 instructions.

use anyhow::Result;
use iced_x86::{Decoder, DecoderOptions, FormatMnemonicOptions, Formatter, IntelFormatter, Mnemonic};
use linux::tracee::Tracee;
use std::fmt;

pub(crate) const MAX_INSTRUCTION_BYTES: usize = 15;

/// A decoded x86-64 instruction of the traced program, with its address.
#[derive(Clone, Copy)]
pub struct DecodedX86Instruction(pub(crate) iced_x86::Instruction);

/// An instruction whose result would differ from run to run, so that the tracer has to emulate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmulatedInstruction {
    Cpuid,
    Rdtsc,
    Rdtscp,
}

impl DecodedX86Instruction {
    pub(crate) fn decode(bytes: &[u8], address: u64) -> Self {
        // Intel and AMD disagree on branches with an operand-size prefix. Decoded AMD's way they can be recognised, and
        // are then single-stepped.
        Self(Decoder::with_ip(64, bytes, address, DecoderOptions::AMD).decode())
    }

    /// Decodes the instruction that the tracee will execute next.
    pub fn decode_next(tracee: &Tracee) -> Result<Self> {
        let mut bytes = [0; MAX_INSTRUCTION_BYTES];
        let length = tracee.peek(tracee.registers.rip, &mut bytes)?;
        Ok(Self::decode(&bytes[..length], tracee.registers.rip))
    }

    /// Returns the instruction's length in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Returns the mnemonic as it is printed, without prefixes such as `lock` or `rep`.
    pub fn opcode(&self) -> String {
        let mut text = String::new();
        formatter().format_mnemonic_options(&self.0, &mut text, FormatMnemonicOptions::NO_PREFIXES);
        text
    }

    pub fn is_return(&self) -> bool {
        self.0.mnemonic() == Mnemonic::Ret
    }

    pub fn next_address(&self) -> u64 {
        self.0.next_ip()
    }

    /// Returns which instruction this is, if it is one that the tracer has to emulate.
    pub fn as_emulated(&self) -> Option<EmulatedInstruction> {
        match self.0.mnemonic() {
            Mnemonic::Cpuid => Some(EmulatedInstruction::Cpuid),
            Mnemonic::Rdtsc => Some(EmulatedInstruction::Rdtsc),
            Mnemonic::Rdtscp => Some(EmulatedInstruction::Rdtscp),
            _ => None,
        }
    }

    /// Whether this is `pause`, with which a program says that it is in a spin loop.
    pub fn is_pause(&self) -> bool {
        self.0.mnemonic() == Mnemonic::Pause
    }

    pub fn is_conditional_branch(&self) -> bool {
        self.0.is_jcc_short_or_near()
    }

    pub fn is_system_call(&self) -> bool {
        self.0.mnemonic() == Mnemonic::Syscall
    }

    /// Returns whether this is a repeated string instruction, which traps after each iteration when it is
    /// single-stepped.
    pub fn has_rep_prefix(&self) -> bool {
        self.0.is_string_instruction() && (self.0.has_rep_prefix() || self.0.has_repne_prefix())
    }
}

/// Returns a formatter for Intel syntax, with numbers written as in C.
fn formatter() -> IntelFormatter {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_space_after_operand_separator(true);
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    formatter
}

impl fmt::Display for DecodedX86Instruction {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let mut text = String::new();
        formatter().format(&self.0, &mut text);
        output.write_str(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_opcode_has_no_prefixes_and_no_operands() {
        let opcode = |bytes: &[u8]| DecodedX86Instruction::decode(bytes, 0).opcode();
        assert_eq!(opcode(&[0xf0, 0x01, 0x03]), "add"); // lock add [rbx], eax
        assert_eq!(opcode(&[0xf3, 0xa4]), "movsb"); // rep movsb
        assert_eq!(opcode(&[0x74, 0x00]), "je"); // je short 2
    }
}
