//! Periodic tasks, and the measurement of their deadline misses and jitter.

use super::mutex::lock;
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

static START_TIME: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Returns the number of seconds since the first call.
pub fn now() -> f64 {
    START_TIME.elapsed().as_secs_f64()
}

/// A real-time task that runs at a fixed rate. The deadline of each period is the start of the next.
pub struct PeriodicRealTimeTask {
    hertz: f64,
    stats: Mutex<TaskDeadlineStats>,
}

/// The record of how well a periodic task has kept its deadlines.
struct TaskDeadlineStats {
    /// The number of periods whose work was completed on time.
    on_time: u64,
    /// The latest period whose work was completed on time.
    last_on_time_period: Option<u64>,
    /// The time at which the work was last completed.
    last_end: Option<f64>,
    jitter: f64,
}

impl PeriodicRealTimeTask {
    pub const fn new(hertz: f64) -> Self {
        Self {
            hertz,
            stats: Mutex::new(TaskDeadlineStats { on_time: 0, last_on_time_period: None, last_end: None, jitter: 0.0 }),
        }
    }

    fn period_at(&self, time: f64) -> u64 {
        (time * self.hertz) as u64
    }

    /// Runs `work` once in each period. Periods that pass while it is running are skipped.
    pub fn run_forever(&self, mut work: impl FnMut()) -> ! {
        loop {
            let period = self.period_at(now());
            work();
            self.record_completion(period, now());
            while self.period_at(now()) == period {
                thread::sleep(Duration::from_secs_f64(((period + 1) as f64 / self.hertz - now()).max(0.0)));
            }
        }
    }

    fn record_completion(&self, period: u64, time: f64) {
        let mut record = lock(&self.stats);
        if self.period_at(time) == period {
            record.on_time += 1;
            record.last_on_time_period = Some(period);
        }
        if let Some(before) = record.last_end.replace(time) {
            record.jitter = record.jitter.max((time - before - 1.0 / self.hertz).abs());
        }
    }

    /// Returns the number of deadlines missed up to `time`. It is computed from the clock, so a task that is stuck
    /// keeps missing them.
    pub fn deadline_misses(&self, time: f64) -> u64 {
        let record = lock(&self.stats);
        let over = self.period_at(time);
        (over + u64::from(record.last_on_time_period >= Some(over))).saturating_sub(record.on_time)
    }

    /// Returns, in seconds, the most by which the time between two completions has differed from the period since the
    /// last call. An interval that is still open counts too.
    pub fn take_jitter(&self, time: f64) -> f64 {
        let mut record = lock(&self.stats);
        std::mem::take(&mut record.jitter).max(time - record.last_end.unwrap_or(0.0) - 1.0 / self.hertz)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_is_missed_if_it_ends_late_or_never_begins() {
        let task = PeriodicRealTimeTask::new(2.0);
        task.record_completion(0, 0.125);
        assert_eq!([task.deadline_misses(0.25), task.deadline_misses(0.75), task.deadline_misses(1.25)], [0, 0, 1]);
        assert_eq!(task.take_jitter(1.25), 0.625);
        task.record_completion(1, 2.125);
        task.record_completion(4, 2.25);
        assert_eq!([task.deadline_misses(2.375), task.deadline_misses(2.75)], [3, 3]);
        assert_eq!([task.take_jitter(2.375), task.take_jitter(2.375)], [1.5, 0.0]);
    }
}
