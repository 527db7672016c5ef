//! Bits of one word, inverted or forced.

use super::name_bits;
use crate::models::Dice;
use crate::run::{Fault, Run, Then};
use crate::{Persistence, Spec};
use anyhow::Result;
use clock::{Clock, Defect, Operand, Storage, Word};
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Flip {
    pub word: Word,
    pub bits: u64,
    /// The instruction is executed first, and what it wrote is hit.
    pub afterwards: bool,
}

/// `first`, and with it up to `count` - 1 others of those `beside` it.
fn with_others(first: u64, beside: impl Iterator<Item = u64>, count: u32, dice: &mut Dice) -> Vec<u64> {
    let mut bits = dice.pick(beside.filter(|&bit| bit != first).collect(), count as usize - 1);
    bits.push(first);
    bits
}

impl Flip {
    /// `None` unless the bits lie in one word.
    pub fn of(places: impl Iterator<Item = (Word, u32)>, afterwards: bool) -> Option<Self> {
        let flips = places.map(|(word, bit)| Some(Self { word, bits: 1 << bit, afterwards }));
        let joined = |one: Option<Self>, other: Option<Self>| {
            one.zip(other)
                .filter(|(one, other)| one.word == other.word)
                .map(|(one, other)| Self { bits: one.bits | other.bits, ..one })
        };
        flips.reduce(joined)?
    }

    /// Around one bit of an operand. Also gives the bits' names.
    pub fn in_register(operand: &Operand, first: u16, count: u32, dice: &mut Dice) -> Option<(Self, String)> {
        let beside = operand.bits.iter().filter(|&&bit| bit / 64 == first / 64).map(|&bit| bit.into());
        let bits = with_others(first.into(), beside, count, dice);
        let flip = Self::of(bits.iter().map(|&bit| Word::of_register(operand.storage, bit as u16)), false)?;
        Some((flip, name_bits(bits.iter().map(|&bit| operand.number_of(bit as u16).into()))))
    }

    /// Around one bit of the byte at `address`, within `range`. Also gives the bits, counted from the range's start.
    pub fn in_memory(range: &Range<u64>, address: u64, count: u32, dice: &mut Dice) -> Option<(Self, Vec<u64>)> {
        let [start, end] =
            [range.start.max(address & !7), range.end.min((address | 7) + 1)].map(|end| end - range.start);
        let first = 8 * (address - range.start) + dice.below(8);
        let bits = with_others(first, 8 * start..8 * end, count, dice);
        Some((Self::of(bits.iter().map(|&bit| Word::of_memory(range.start, bit)), false)?, bits))
    }

    pub fn corrupt(self, word: u64, stuck_at: Option<bool>) -> u64 {
        corrupt(word, self.bits, stuck_at)
    }
}

pub(super) fn corrupt(word: u64, bits: u64, stuck_at: Option<bool>) -> u64 {
    match stuck_at {
        None => word ^ bits,
        Some(true) => word | bits,
        Some(false) => word & !bits,
    }
}

/// A flip as it happens in a run.
#[derive(Clone)]
pub struct Upset {
    flip: Flip,
    stuck_at: Option<bool>,
    is_permanent: bool,
}

impl Upset {
    pub fn new(flip: Flip, spec: &Spec) -> Self {
        Self { flip, stuck_at: spec.bits.stuck_at, is_permanent: spec.persistence == Some(Persistence::Permanent) }
    }
}

impl Fault for Upset {
    fn act(&mut self, run: &mut Run, clock: &mut Clock) -> Result<Then> {
        if std::mem::take(&mut self.flip.afterwards) {
            return Ok(Then::after(1, run));
        }
        let Flip { word, bits, .. } = self.flip;
        // When an intermittent fault comes again, its memory may be gone.
        if matches!(word, Word::Memory(address) if run.tracee.peek(address, &mut [0])? == 0) {
            return Ok(Then::Done);
        }
        let [old, value] = word.change(&mut run.tracee, |old| self.flip.corrupt(old, self.stuck_at))?;
        run.evidence.had_chance = true;
        run.evidence.applied |= old != value || self.is_permanent;
        if let Word::Memory(address) = word {
            run.note_poke(clock, address..address + 8)?;
        }
        if self.is_permanent && word != Word::Register(Storage::ProgramCounter, 0) {
            clock.set_defect(&mut run.reading, Some(Defect { word, bits, value }));
        }
        Ok(Then::Done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn several_bits_stay_in_their_range_and_their_word(start in 0u64..32, length in 1u64..20, count in 1u32..=64, id: u64) {
            let (range, dice) = (start..start + length, &mut Dice::new(1, id));
            let address = start + dice.below(length);
            let (flip, bits) = Flip::in_memory(&range, address, count, dice).unwrap();
            let room = range.clone().filter(|byte| byte / 8 == address / 8).count() as u32 * 8;
            prop_assert_eq!((flip.word, flip.bits.count_ones()), (Word::Memory(address & !7), count.min(room)));
            prop_assert!(bits.iter().all(|bit| bit / 8 < length) && bits.iter().any(|bit| start + bit / 8 == address));
        }
    }
}
