//! One decoded instruction of the program.

use anyhow::Result;
use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter, Mnemonic};
use linux::tracee::Tracee;
use std::fmt;

pub(crate) const LONGEST: usize = 15;

#[derive(Clone, Copy)]
pub struct Instruction(pub(crate) iced_x86::Instruction);

/// An instruction whose answer differs from run to run unless the tracer gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    Cpuid,
    Timestamp,
    TimestampAndCore,
}

impl Instruction {
    pub(crate) fn decode(bytes: &[u8], address: u64) -> Self {
        // Makers disagree on branches with an operand-size prefix. Read AMD's way they stand out, and get stepped.
        Self(Decoder::with_ip(64, bytes, address, DecoderOptions::AMD).decode())
    }

    /// The instruction that the tracee executes next.
    pub fn next_of(tracee: &Tracee) -> Result<Self> {
        let mut bytes = [0; LONGEST];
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

    pub fn end(&self) -> u64 {
        self.0.next_ip()
    }

    pub fn query(&self) -> Option<Query> {
        match self.0.mnemonic() {
            Mnemonic::Cpuid => Some(Query::Cpuid),
            Mnemonic::Rdtsc => Some(Query::Timestamp),
            Mnemonic::Rdtscp => Some(Query::TimestampAndCore),
            _ => None,
        }
    }

    pub fn is_system_call(&self) -> bool {
        self.0.mnemonic() == Mnemonic::Syscall
    }

    /// A string instruction that the processor interrupts after each round when it is stepped.
    pub fn repeats(&self) -> bool {
        self.0.is_string_instruction() && (self.0.has_rep_prefix() || self.0.has_repne_prefix())
    }
}

impl fmt::Display for Instruction {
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
