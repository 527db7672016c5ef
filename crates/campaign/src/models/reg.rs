//! `reg`: one bit of a register that an instruction reads or writes, each such bit as likely as any other.

use super::flip::Place;
use super::{Dice, Flip, Model};
use crate::run::Run;
use anyhow::Result;
use clock::{Access, Instruction, Operand, Storage};
use linux::maps::Mapping;

pub struct Reg {
    pub program_counter: bool,
}

impl Model for Reg {
    fn needs_operands(&self) -> bool {
        !self.program_counter
    }

    fn aim(&self, run: &Run, _: &[Mapping], dice: &mut Dice) -> Result<Option<Flip>> {
        let instruction = Instruction::next_of(&run.tracee)?;
        let mut operands = instruction.operands();
        operands.extend(self.program_counter.then(Operand::program_counter));
        let Some((operand, index)) = dice.among(&operands, |operand| operand.bits.len() as u64) else {
            return Ok(None);
        };
        let (bit, afterwards) = (operand.bits[index as usize], operand.access == Access::Write);
        // Flags go by their place in rflags, and `ah` has bits 0 to 7 like any other byte.
        let shown = if operand.storage == Storage::Flags { bit } else { index as u16 };
        let description =
            format!("{} bit {shown} {} `{instruction}`", operand.name, if afterwards { "after" } else { "before" });
        Ok(Some(Flip { place: Place::Register(operand.storage), bit, afterwards, description }))
    }
}
