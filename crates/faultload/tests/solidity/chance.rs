//! Seeded chance. `SEED` picks another sequence, and `EFFORT` multiplies the number of tries.

use dice::Dice;

fn setting(name: &str) -> usize {
    std::env::var(name).map_or(1, |value| value.parse().unwrap())
}

pub fn tries(usual: usize) -> usize {
    usual * setting("EFFORT")
}

pub struct Chance(Dice);

impl Chance {
    pub fn new() -> Self {
        Self(Dice::new(setting("SEED") as u64, 0))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.below(limit as u64) as usize
    }

    pub fn pick<'a, T>(&mut self, all: &'a [T]) -> &'a T {
        &all[self.below(all.len())]
    }
}
