//! Seeded random choices for the tests. The environment variable `SEED` picks another sequence.

use crate::support::env_number;
use rng::SeededRng;

/// A seeded random number generator that chooses a test's inputs and moments.
pub struct TestRng(SeededRng);

impl TestRng {
    pub fn new() -> Self {
        Self(SeededRng::new(env_number("SEED") as u64, 0))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.below(limit as u64) as usize
    }

    pub fn pick<'a, T>(&mut self, all: &'a [T]) -> &'a T {
        &all[self.below(all.len())]
    }
}
