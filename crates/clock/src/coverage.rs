//! Which instructions a run executes, and when first.
//!
//! While this is recorded a trace is one basic block, so that it is translated just when all of it is about to run.

use crate::counter::Weights;
use crate::instruction::{Instruction, LONGEST};
use anyhow::Result;
use iced_x86::FlowControl;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

pub struct Visit {
    pub instruction: Instruction,
    pub bytes: Vec<u8>,
    /// How many instructions had been executed before.
    pub first: u64,
}

#[derive(Default)]
pub struct Coverage {
    /// By address.
    pub visits: BTreeMap<u64, Visit>,
    block_lengths: FxHashMap<u64, u8>,
}

impl Coverage {
    /// As if all of this code had been executed, from its first byte on.
    pub fn of_code(mut code: &[u8], mut address: u64) -> Self {
        let mut coverage = Self::default();
        while !code.is_empty() {
            let instruction = Instruction::decode(code, address);
            let (bytes, rest) = code.split_at(instruction.size().clamp(1, code.len()));
            coverage.visits.insert(address, Visit { instruction, bytes: bytes.into(), first: 0 });
            (code, address) = (rest, address + bytes.len() as u64);
        }
        coverage
    }

    /// Notes the block where the tracee stands after `executed` instructions, and returns its length.
    pub(crate) fn enter_block(&mut self, tracee: &Tracee, executed: u64) -> Result<u8> {
        let start = tracee.registers.rip;
        if let Some(&length) = self.block_lengths.get(&start) {
            return Ok(length);
        }
        let mut code = vec![0; usize::from(Weights::LONGEST) * LONGEST];
        let (readable, mut offset, mut length) = (tracee.peek(start, &mut code)?, 0, 0);
        while length < Weights::LONGEST {
            let (address, first) = (start + offset as u64, executed + u64::from(length));
            let instruction = Instruction::decode(&code[offset..readable], address);
            let bytes = code[offset..][..instruction.size()].into();
            self.visits.entry(address).or_insert(Visit { instruction, bytes, first });
            (offset, length) = (offset + instruction.size(), length + 1);
            if instruction.0.flow_control() != FlowControl::Next {
                break;
            }
        }
        self.block_lengths.insert(start, length);
        Ok(length)
    }
}
