//! When a bit fault is to strike in timed mode.
//!
//! Much of a run's time is the kernel's or the tracer's. Taking the next chance after such a moment would heap the
//! faults on the code that follows, so another moment is drawn instead, in a new run if this one is past it.

use models::SeededRng;
use std::time::Duration;

/// A moment is so many parts of the golden run's time.
pub const TIME_SLOTS: u64 = 1 << 32;
/// After so many the next chance is taken, as the code that `--in` names may hardly ever run.
const MAX_DRAWS: u32 = 8;
/// For each. Of several threads that could run, most have only just been woken.
const TRIES_PER_DRAW: u32 = 4;

pub struct InjectionTimeSchedule {
    current: u64,
    /// Of the run.
    pub run_duration: Duration,
    /// The run is already past the current one.
    pub is_past: bool,
    misses: u32,
    rng: SeededRng,
}

impl InjectionTimeSchedule {
    pub fn new(first: u64, length: Duration) -> Self {
        Self { current: first, run_duration: length, is_past: false, misses: 0, rng: SeededRng::new(first, 0) }
    }

    pub fn due_time(&self) -> Duration {
        self.run_duration.mul_f64(self.current as f64 / TIME_SLOTS as f64)
    }

    pub fn record_miss(&mut self, elapsed: Duration) {
        self.misses += 1;
        if self.misses < MAX_DRAWS * TRIES_PER_DRAW && self.misses.is_multiple_of(TRIES_PER_DRAW) {
            self.current = self.rng.below(TIME_SLOTS);
            self.is_past = self.due_time() <= elapsed;
        }
    }
}
