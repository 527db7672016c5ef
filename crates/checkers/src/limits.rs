//! The time and memory that a linearizability check may take.

use std::time::{Duration, Instant};

/// The memory for the search's states. With its checkpoints and the allocator's slack, it stays within 1 GiB.
const MAX_STATE_BYTES: usize = 512 << 20;
/// The memory for the saved copies of a sweep, to which the search can rewind.
pub const MAX_CHECKPOINT_BYTES: usize = 128 << 20;

/// The limit that a linearizability check hit before it reached a verdict.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExceededCheckerLimit {
    Time,
    Memory,
}

/// Enforces the time and memory limits of one linearizability check. Its clock starts when it is made.
#[derive(Clone, Copy)]
pub struct CheckerBudget {
    start: Instant,
    budget: Duration,
}

impl CheckerBudget {
    pub fn new(budget: Duration) -> Self {
        Self { start: Instant::now(), budget }
    }

    pub fn time_left(&self) -> Duration {
        self.budget.saturating_sub(self.start.elapsed())
    }

    pub fn check_time(&self) -> Result<(), ExceededCheckerLimit> {
        if self.start.elapsed() < self.budget { Ok(()) } else { Err(ExceededCheckerLimit::Time) }
    }

    /// Fails if the time is up, or if the search's states take too much memory.
    pub fn check(&self, state_bytes: usize) -> Result<(), ExceededCheckerLimit> {
        if state_bytes <= MAX_STATE_BYTES { self.check_time() } else { Err(ExceededCheckerLimit::Memory) }
    }
}
