//! The time and memory that a check may take.

use std::time::{Duration, Instant};

/// The search stays within 1 GiB: this much for its states, and the rest for checkpoints and the allocator's slack.
const MAX_STATE_BYTES: usize = 512 << 20;
pub const MAX_CHECKPOINT_BYTES: usize = 128 << 20;

/// Why there is no verdict.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BudgetExhausted {
    Time,
    Memory,
}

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

    pub fn check_time(&self) -> Result<(), BudgetExhausted> {
        if self.start.elapsed() < self.budget { Ok(()) } else { Err(BudgetExhausted::Time) }
    }

    pub fn check(&self, state_bytes: usize) -> Result<(), BudgetExhausted> {
        if state_bytes <= MAX_STATE_BYTES { self.check_time() } else { Err(BudgetExhausted::Memory) }
    }
}
