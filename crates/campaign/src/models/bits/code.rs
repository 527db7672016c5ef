//! `code`: one bit of the instruction that is about to be executed. It stays so in memory.

use super::{Flip, name_bits, shot};
use crate::models::{Aim, Blow, Dice, Shot, Target, Tools};
use anyhow::Result;
use clock::Instruction;

pub struct Code(pub Tools);

impl Aim for Code {
    fn aim(&self, target: &Target, dice: &mut Dice) -> Result<Option<Shot>> {
        let (spec, instruction) = (&*self.0.spec, Instruction::next_of(target.tracee)?);
        let bytes = target.tracee.registers.rip..instruction.end();
        let address = bytes.start + dice.below(instruction.size() as u64);
        Ok(Flip::in_memory(&bytes, address, spec.bits.count, dice).map(|(flip, bits)| {
            shot(Blow::Flip(flip), format!("code {} of `{instruction}`", name_bits(bits.into_iter())), spec)
        }))
    }
}
