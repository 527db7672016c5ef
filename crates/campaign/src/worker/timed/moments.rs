//! When a bit fault is to strike in timed mode.
//!
//! Much of a run's time is the kernel's or the tracer's. Taking the next chance after such a moment would heap the
//! faults on the code that follows, so another moment is drawn instead, in a new run if this one is past it.

use crate::models::Dice;
use std::time::Duration;

/// A moment is so many parts of the golden run's time.
pub const MOMENTS: u64 = 1 << 32;
/// After so many the next chance is taken, as the code that `--in` names may hardly ever run.
const DRAWS: u32 = 8;
/// For each. Of several threads that could run, most have only just been woken.
const TRIES: u32 = 4;

pub struct Moments {
    current: u64,
    /// Of the run.
    pub length: Duration,
    /// The run is already past the current one.
    pub is_past: bool,
    misses: u32,
    dice: Dice,
}

impl Moments {
    pub fn new(first: u64, length: Duration) -> Self {
        Self { current: first, length, is_past: false, misses: 0, dice: Dice::new(first, 0) }
    }

    pub fn due(&self) -> Duration {
        self.length.mul_f64(self.current as f64 / MOMENTS as f64)
    }

    pub fn miss(&mut self, elapsed: Duration) {
        self.misses += 1;
        if self.misses < DRAWS * TRIES && self.misses.is_multiple_of(TRIES) {
            self.current = self.dice.below(MOMENTS);
            self.is_past = self.due() <= elapsed;
        }
    }
}
