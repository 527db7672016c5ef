//! Chooses the time at which a bit fault is injected in timed mode.
//!
//! A run spends much of its time in the kernel or stopped by the tracer, where no fault can be injected. Taking the
//! next chance after such a miss would pile the faults onto the code that follows. So another time is drawn instead,
//! and a new run is started if this one is already past it.

use models::SeededRng;
use std::time::Duration;

/// The number of equal slots into which the golden run's duration is divided. An injection time is a slot's number.
pub const TIME_SLOTS: u64 = 1 << 32;
/// The number of times drawn after which a fault takes its next chance, since the code that `--in` names may hardly
/// ever run.
const MAX_DRAWS: u32 = 8;
/// The number of tries at each drawn time. Of several runnable threads, most have only just been woken.
const TRIES_PER_DRAW: u32 = 4;

/// The time at which a bit fault is due in a timed run, which is drawn again after repeated misses.
pub struct TimedInjectionDueTime {
    /// The injection time, as a slot out of [`TIME_SLOTS`].
    current: u64,
    /// The expected duration of the run.
    pub run_duration: Duration,
    /// Whether the run is already past the newly drawn time, so that another run is needed.
    pub is_past: bool,
    misses: u32,
    rng: SeededRng,
}

impl TimedInjectionDueTime {
    pub fn new(first: u64, length: Duration) -> Self {
        Self { current: first, run_duration: length, is_past: false, misses: 0, rng: SeededRng::new(first, 0) }
    }

    /// The time after the run's start at which the fault is due.
    pub fn due_time(&self) -> Duration {
        self.run_duration.mul_f64(self.current as f64 / TIME_SLOTS as f64)
    }

    /// Counts a try that could not inject the fault, and draws another time after every [`TRIES_PER_DRAW`] of them.
    pub fn record_miss(&mut self, elapsed: Duration) {
        self.misses += 1;
        if self.misses < MAX_DRAWS * TRIES_PER_DRAW && self.misses.is_multiple_of(TRIES_PER_DRAW) {
            self.current = self.rng.below(TIME_SLOTS);
            self.is_past = self.due_time() <= elapsed;
        }
    }
}
