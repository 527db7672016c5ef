//! Instruction coverage: which instructions a run executes, and when it first executes each.
//!
//! While coverage is recorded, each trace is a single basic block, so a block is translated only when all of it is
//! about to run.

use crate::counter::TraceInstructionCounts;
use crate::instruction::{DecodedX86Instruction, MAX_INSTRUCTION_BYTES};
use anyhow::Result;
use iced_x86::FlowControl;
use linux::maps::MemoryMapping;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// An instruction that a run has executed, with its machine code and the time of its first execution.
pub struct CoveredInstruction {
    pub instruction: DecodedX86Instruction,
    pub bytes: Vec<u8>,
    /// The number of instructions that the run had executed before it first reached this one.
    pub first_executed_at: u64,
}

/// A mapping of code, with the instructions in it that a run has executed.
pub struct CoveredMapping {
    pub mapping: MemoryMapping,
    /// Whether the code is that of a process's executable, and not of a library.
    pub is_executable_file: bool,
    pub coverage: InstructionCoverage,
}

/// The set of instructions that a run has executed in one mapping.
#[derive(Default)]
pub struct InstructionCoverage {
    /// The executed instructions, by address.
    pub executed: BTreeMap<u64, CoveredInstruction>,
    block_lengths: FxHashMap<u64, u8>,
}

impl InstructionCoverage {
    /// Builds the coverage that would result from executing every instruction of `code`, which is loaded at `address`.
    pub fn from_code(mut code: &[u8], mut address: u64) -> Self {
        let mut coverage = Self::default();
        while !code.is_empty() {
            let instruction = DecodedX86Instruction::decode(code, address);
            let (bytes, rest) = code.split_at(instruction.size().clamp(1, code.len()));
            coverage
                .executed
                .insert(address, CoveredInstruction { instruction, bytes: bytes.into(), first_executed_at: 0 });
            code = rest;
            address += bytes.len() as u64;
        }
        coverage
    }

    /// Records the basic block at the tracee's `rip`, which was reached after `executed` instructions. Returns the
    /// number of instructions in the block.
    pub(crate) fn enter_block(&mut self, tracee: &Tracee, executed: u64) -> Result<u8> {
        let start = tracee.registers.rip;
        if let Some(&length) = self.block_lengths.get(&start) {
            return Ok(length);
        }
        let mut code = vec![0; usize::from(TraceInstructionCounts::MAX_LENGTH) * MAX_INSTRUCTION_BYTES];
        let readable = tracee.peek(start, &mut code)?;
        let mut offset = 0;
        let mut length = 0;
        while length < TraceInstructionCounts::MAX_LENGTH {
            let address = start + offset as u64;
            let first_executed_at = executed + u64::from(length);
            let instruction = DecodedX86Instruction::decode(&code[offset..readable], address);
            let bytes = code[offset..][..instruction.size()].into();
            self.executed.entry(address).or_insert(CoveredInstruction { instruction, bytes, first_executed_at });
            offset += instruction.size();
            length += 1;
            if instruction.0.flow_control() != FlowControl::Next {
                break;
            }
        }
        self.block_lengths.insert(start, length);
        Ok(length)
    }
}
