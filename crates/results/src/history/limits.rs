//! The time and memory that a check may take.

use std::time::{Duration, Instant};

/// The search stays within 1 GiB: this much for its states, and the rest for checkpoints and the allocator's slack.
const STATE_BYTES: usize = 512 << 20;
pub const CHECKPOINT_BYTES: usize = 128 << 20;

/// Why there is no verdict.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exhausted {
    Time,
    Memory,
}

#[derive(Clone, Copy)]
pub struct Limits {
    start: Instant,
    budget: Duration,
}

impl Limits {
    pub fn new(budget: Duration) -> Self {
        Self { start: Instant::now(), budget }
    }

    pub fn time_left(&self) -> Duration {
        self.budget.saturating_sub(self.start.elapsed())
    }

    pub fn check_time(&self) -> Result<(), Exhausted> {
        if self.start.elapsed() < self.budget { Ok(()) } else { Err(Exhausted::Time) }
    }

    pub fn check(&self, state_bytes: usize) -> Result<(), Exhausted> {
        if state_bytes <= STATE_BYTES { self.check_time() } else { Err(Exhausted::Memory) }
    }
}
