//! Bit flips and stuck-at faults within one 64-bit word of a register or of memory.

use crate::{FaultPersistence, ProgramCampaignSpec, SeededRng};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use translator::{RegisterId, RegisterOperand, RegisterOrMemoryWord, StuckBits};

/// A fault in one or more bits of a 64-bit word of a register or of memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WordBitFlip {
    pub word: RegisterOrMemoryWord,
    /// The mask of the faulted bits.
    pub bits: u64,
    /// Whether the next instruction is executed before the bits are corrupted, so that the fault hits its result.
    pub afterwards: bool,
}

/// Returns the bit `first` together with up to `count` - 1 others, which are drawn from `neighbours`.
fn pick_bits(first: u64, neighbours: impl Iterator<Item = u64>, count: u32, rng: &mut SeededRng) -> Vec<u64> {
    let mut bits = rng.sample(neighbours.filter(|&bit| bit != first).collect(), count as usize - 1);
    bits.push(first);
    bits
}

impl WordBitFlip {
    /// Combines bits, each given as a word and a position in it. Returns `None` unless they all lie in one word.
    pub fn from_bits(locations: impl Iterator<Item = (RegisterOrMemoryWord, u32)>, afterwards: bool) -> Option<Self> {
        let mut joined: Option<Self> = None;
        for (word, bit) in locations {
            let flip = joined.get_or_insert(Self { word, bits: 0, afterwards });
            if flip.word != word {
                return None;
            }
            flip.bits |= 1 << bit;
        }
        joined
    }

    /// Chooses up to `count` bits in one word of a register operand, including the bit `first`. Also returns their
    /// numbers within the operand.
    pub fn in_register(
        operand: &RegisterOperand,
        first: u16,
        count: u32,
        rng: &mut SeededRng,
    ) -> Option<(Self, Vec<u64>)> {
        let neighbours = operand.bits.iter().filter(|&&bit| bit / 64 == first / 64).map(|&bit| bit.into());
        let bits = pick_bits(first.into(), neighbours, count, rng);
        let flip = Self::from_bits(
            bits.iter().map(|&bit| RegisterOrMemoryWord::for_register_bit(operand.storage, bit as u16)),
            false,
        )?;
        Some((flip, bits.iter().map(|&bit| operand.bit_number(bit as u16).into()).collect()))
    }

    /// Chooses up to `count` bits in one aligned word within `range`, including a bit of the byte at `address`. Also
    /// returns their numbers, counted from the start of the range.
    pub fn in_memory(range: &Range<u64>, address: u64, count: u32, rng: &mut SeededRng) -> Option<(Self, Vec<u64>)> {
        let [start, end] =
            [range.start.max(address & !7), range.end.min((address | 7) + 1)].map(|end| end - range.start);
        let first = 8 * (address - range.start) + rng.below(8);
        let bits = pick_bits(first, 8 * start..8 * end, count, rng);
        Some((
            Self::from_bits(bits.iter().map(|&bit| RegisterOrMemoryWord::for_memory_bit(range.start, bit)), false)?,
            bits,
        ))
    }

    /// Returns `word` with the faulted bits inverted, or forced to `stuck_at` if that is given.
    pub fn corrupt(self, word: u64, stuck_at: Option<bool>) -> u64 {
        corrupt(word, self.bits, stuck_at)
    }
}

pub(crate) fn corrupt(word: u64, bits: u64, stuck_at: Option<bool>) -> u64 {
    match stuck_at {
        None => word ^ bits,
        Some(true) => word | bits,
        Some(false) => word & !bits,
    }
}

/// The hook that applies a bit flip or a stuck-at fault to a run.
#[derive(Clone)]
pub struct BitFlipHook {
    flip: WordBitFlip,
    stuck_at: Option<bool>,
    is_permanent: bool,
}

impl BitFlipHook {
    pub fn new(flip: WordBitFlip, spec: &ProgramCampaignSpec) -> Self {
        Self { flip, stuck_at: spec.bits.stuck_at, is_permanent: spec.persistence == Some(FaultPersistence::Permanent) }
    }
}

impl InjectionHook for BitFlipHook {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        if std::mem::take(&mut self.flip.afterwards) {
            return Ok(FaultHookNextAction::after(1, run));
        }
        let WordBitFlip { word, bits, .. } = self.flip;
        // When an intermittent fault recurs, its memory may have been unmapped.
        if matches!(word, RegisterOrMemoryWord::Memory(address) if run.tracee.peek(address, &mut [0])? == 0) {
            return Ok(FaultHookNextAction::Done);
        }
        let [old, value] = word.modify(run.tracee, |old| self.flip.corrupt(old, self.stuck_at))?;
        run.effects.reached = true;
        run.effects.applied |= old != value || self.is_permanent;
        if let RegisterOrMemoryWord::Memory(address) = word {
            run.record_memory_write(address..address + 8)?;
        }
        if self.is_permanent && word != RegisterOrMemoryWord::Register(RegisterId::ProgramCounter, 0) {
            run.translator.set_stuck_bits(run.translator_state, Some(StuckBits { word, mask: bits, value }));
        }
        Ok(FaultHookNextAction::Done)
    }
}

/// Formats bit numbers in ascending order, as in `bit 3` or `bits 3,17`.
pub(crate) fn format_bits(numbers: impl Iterator<Item = u64>) -> String {
    let numbers: std::collections::BTreeSet<_> = numbers.collect();
    let listed: Vec<_> = numbers.iter().map(u64::to_string).collect();
    format!("bit{} {}", if listed.len() > 1 { "s" } else { "" }, listed.join(","))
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
            let (range, rng) = (start..start + length, &mut SeededRng::new(1, id));
            let address = start + rng.below(length);
            let (flip, bits) = WordBitFlip::in_memory(&range, address, count, rng).unwrap();
            let room = range.clone().filter(|byte| byte / 8 == address / 8).count() as u32 * 8;
            prop_assert_eq!((flip.word, flip.bits.count_ones()), (RegisterOrMemoryWord::Memory(address & !7), count.min(room)));
            prop_assert!(bits.iter().all(|bit| bit / 8 < length) && bits.iter().any(|bit| start + bit / 8 == address));
        }
    }
}
