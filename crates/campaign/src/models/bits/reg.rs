//! `reg`: one bit of a register that an instruction reads or writes, each such bit as likely as any other.

use super::{Flip, shot};
use crate::models::{Aim, Blow, Dice, Shot, Target, Tools};
use anyhow::Result;
use clock::{Access, Instruction, Operand};

pub struct Reg(pub Tools);

impl Aim for Reg {
    fn needs_operands(&self) -> bool {
        !self.0.spec.bits.program_counter
    }

    fn aim(&self, target: &Target, dice: &mut Dice) -> Result<Option<Shot>> {
        let (spec, instruction) = (&*self.0.spec, Instruction::next_of(target.tracee)?);
        let mut operands = instruction.operands();
        operands.extend(spec.bits.program_counter.then(Operand::program_counter));
        Ok(dice.among(&operands, |operand| operand.bits.len() as u64).and_then(|(operand, index)| {
            let (flip, bits) = Flip::in_register(operand, operand.bits[index as usize], spec.bits.count, dice)?;
            let afterwards = operand.access == Access::Write;
            let description =
                format!("{} {bits} {} `{instruction}`", operand.name, if afterwards { "after" } else { "before" });
            Some(shot(Blow::Flip(Flip { afterwards, ..flip }), description, spec))
        }))
    }
}
