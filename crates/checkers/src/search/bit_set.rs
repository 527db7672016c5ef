//! A bit set that needs no allocation for numbers below 128.

use smallvec::SmallVec;

/// A growable set of small numbers, stored as bits.
#[derive(Clone, Default)]
pub struct BitSet(SmallVec<[u64; 2]>);

impl BitSet {
    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    /// Pairs each word of this set with the corresponding word of the other.
    fn zip_words<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (u64, u64)> + 'a {
        self.0.iter().enumerate().map(|(index, &word)| (word, other.word(index)))
    }

    pub fn contains(&self, bit: usize) -> bool {
        self.word(bit / 64) >> (bit % 64) & 1 == 1
    }

    pub fn insert(&mut self, bit: usize) {
        if self.0.len() <= bit / 64 {
            self.0.resize(bit / 64 + 1, 0);
        }
        self.0[bit / 64] |= 1 << (bit % 64);
    }

    pub fn remove(&mut self, bit: usize) {
        if let Some(word) = self.0.get_mut(bit / 64) {
            *word &= !(1 << (bit % 64));
        }
        while self.0.last() == Some(&0) {
            self.0.pop();
        }
    }

    pub fn difference_with(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word &= !other);
    }

    pub fn intersect_with(&mut self, other: &Self) {
        self.0.iter_mut().enumerate().for_each(|(index, word)| *word &= other.word(index));
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.zip_words(other).all(|(word, other)| word & !other == 0)
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.zip_words(other).any(|(word, other)| word & other != 0)
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    pub fn intersection_count(&self, other: &Self) -> u32 {
        self.zip_words(other).map(|(word, other)| (word & other).count_ones()).sum()
    }

    /// Counts the numbers that are in exactly one of the two sets.
    pub fn hamming_distance(&self, other: &Self) -> u32 {
        self.count() + other.count() - 2 * self.intersection_count(other)
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(index, &word)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| 64 * index + rest.trailing_zeros() as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_of_different_lengths_combine() {
        let of = |bits: &[usize]| {
            let mut set = BitSet::default();
            bits.iter().for_each(|&bit| set.insert(bit));
            set
        };
        let (short, mut long) = (of(&[1, 63]), of(&[1, 63, 64, 300]));
        assert!(short.is_subset(&long) && !long.is_subset(&short) && long.intersects(&short));
        assert_eq!((short.hamming_distance(&long), long.hamming_distance(&short)), (2, 2));
        long.difference_with(&short);
        assert_eq!(Vec::from_iter(long.iter()), [64, 300]);
        long.intersect_with(&of(&[2, 64]));
        assert_eq!(Vec::from_iter(long.iter()), [64]);
    }
}
