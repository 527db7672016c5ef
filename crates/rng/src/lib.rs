//! The only source of randomness for faults: a seeded generator that gives the same numbers on every machine, with a
//! separate stream for each user of it.

#![forbid(unsafe_code)]

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// A reproducible random number generator (ChaCha8). It is boxed to keep it small, since the proxy has room for several
/// in each connection.
#[derive(Clone)]
pub struct SeededRng(Box<ChaCha8Rng>);

/// Derives a separate seed for a named component. The hash is FNV-1a, since those of the standard library may change
/// between releases.
pub fn derive_seed(seed: u64, name: &str) -> u64 {
    let bytes = seed.to_le_bytes().into_iter().chain(name.bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Returns number `index` of the sequence that a seed gives, reduced to below `bound`. It serves state that has to be
/// copied and compared, since a seed and an index are all that it keeps. The sequence is SplitMix64.
pub fn indexed_below(seed: u64, index: u64, bound: u64) -> u64 {
    let mut mixed = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((u128::from(mixed ^ mixed >> 31) * u128::from(bound)) >> 64) as u64
}

impl SeededRng {
    /// Creates the generator for stream `id` of a seed.
    pub fn new(seed: u64, id: u64) -> Self {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        generator.set_stream(id);
        Self(generator.into())
    }

    /// Creates the generator that decides where fault `id` is injected. Its numbers do not overlap those of
    /// [`new`](Self::new), which decide when.
    pub fn for_location(seed: u64, id: u64) -> Self {
        let mut rng = Self::new(seed, id);
        rng.0.set_word_pos(1 << 32);
        rng
    }

    /// Draws `count` items without replacement, or all if there are no more than that, and returns them in the order
    /// drawn.
    pub fn sample<T>(&mut self, mut items: Vec<T>, count: usize) -> Vec<T> {
        for index in 0..count.min(items.len()) {
            let other = index + self.below((items.len() - index) as u64) as usize;
            items.swap(index, other);
        }
        items.truncate(count);
        items
    }

    /// Draws a number uniformly from 0 up to, but not including, 1.
    pub fn next_f64(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Returns true with the given probability. A probability of 0 consumes no random number.
    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.next_f64() < probability
    }

    /// Draws from the exponential distribution with mean 1, which gives the intervals of a Poisson process.
    pub fn exponential(&mut self) -> f64 {
        -(1.0 - self.next_f64()).ln()
    }

    /// Draws an integer below `bound`. It is uniform but for a bias of at most `bound` in 2⁶⁴.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.0.next_u64()) * u128::from(bound)) >> 64) as u64
    }

    /// Draws one unit uniformly from all items, each of which has `units(item)` of them. Returns the item and the
    /// unit's index within it, or `None` if there are no units.
    pub fn choose_weighted<'a, T>(&mut self, items: &'a [T], units: impl Fn(&T) -> u64) -> Option<(&'a T, u64)> {
        let mut index = self.below(items.iter().map(&units).sum());
        items.iter().find_map(|item| match index.checked_sub(units(item)) {
            Some(rest) => {
                index = rest;
                None
            }
            None => Some((item, index)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored campaigns are replayed from their seeds, so these numbers must never change.
    #[test]
    fn a_seed_and_an_id_always_give_the_same_numbers() {
        assert_eq!(
            [(1, 1), (1, 2), (2, 1)].map(|(seed, id)| SeededRng::new(seed, id).below(1_000_000)),
            [851912, 876394, 96299]
        );
    }

    #[test]
    fn every_unit_is_as_likely_as_any_other() {
        let mut rng = SeededRng::new(7, 7);
        let mut hits = std::collections::BTreeMap::new();
        for _ in 0..40_000 {
            *hits.entry(rng.choose_weighted(&[1, 0, 3], |&units| units).unwrap()).or_insert(0) += 1;
        }
        assert_eq!(hits.keys().copied().collect::<Vec<_>>(), [(&1, 0), (&3, 0), (&3, 1), (&3, 2)]);
        assert!(hits.values().all(|count| (9_700..10_300).contains(count)), "{hits:?}");
        assert_eq!(rng.choose_weighted(&[0], |&units| units), None);
    }
}
