//! The only source of a fault's randomness: a portable generator with a stream of its own for each thing that draws.

#![forbid(unsafe_code)]

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Boxed, as the proxy has room for several in each connection.
#[derive(Clone)]
pub struct SeededRng(Box<ChaCha8Rng>);

/// A seed for the part that has this name. It is FNV-1a, since the standard hashers may change.
pub fn derive_seed(seed: u64, name: &str) -> u64 {
    let bytes = seed.to_le_bytes().into_iter().chain(name.bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

impl SeededRng {
    pub fn new(seed: u64, id: u64) -> Self {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        generator.set_stream(id);
        Self(generator.into())
    }

    /// For where a fault lands. These numbers are apart from those of [`new`](Self::new), which are for when.
    pub fn for_location(seed: u64, id: u64) -> Self {
        let mut rng = Self::new(seed, id);
        rng.0.set_word_pos(1 << 32);
        rng
    }

    /// So many different items, or all if there are no more, in the order in which they were drawn.
    pub fn sample<T>(&mut self, mut items: Vec<T>, count: usize) -> Vec<T> {
        for index in 0..count.min(items.len()) {
            let other = index + self.below((items.len() - index) as u64) as usize;
            items.swap(index, other);
        }
        items.truncate(count);
        items
    }

    /// Uniform from 0 to below 1.
    pub fn next_f64(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.next_f64() < probability
    }

    /// The time until the next of events that come at random, in units of their mean interval.
    pub fn exponential(&mut self) -> f64 {
        -(1.0 - self.next_f64()).ln()
    }

    /// Uniform, to within one part in 2⁶⁴ of `bound`.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.0.next_u64()) * u128::from(bound)) >> 64) as u64
    }

    /// One unit of all those that the items have between them: the item, and the unit's index in it.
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

    /// Stored campaigns are replayed from their seeds, so these must never change.
    #[test]
    fn a_seed_and_an_id_always_give_the_same_numbers() {
        assert_eq!(
            [(1, 1), (1, 2), (2, 1)].map(|(seed, id)| SeededRng::new(seed, id).below(1_000_000)),
            [851912, 876394, 96299]
        );
    }

    #[test]
    fn every_unit_is_as_likely_as_any_other() {
        let (mut rng, mut hits) = (SeededRng::new(7, 7), std::collections::BTreeMap::new());
        for _ in 0..40_000 {
            *hits.entry(rng.choose_weighted(&[1, 0, 3], |&units| units).unwrap()).or_insert(0) += 1;
        }
        assert_eq!(hits.keys().copied().collect::<Vec<_>>(), [(&1, 0), (&3, 0), (&3, 1), (&3, 2)]);
        assert!(hits.values().all(|count| (9_700..10_300).contains(count)), "{hits:?}");
        assert_eq!(rng.choose_weighted(&[0], |&units| units), None);
    }
}
