//! Periodic tasks, and how well they keep their time.

use super::lock;
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

static START_TIME: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Seconds since the first call.
pub fn now() -> f64 {
    START_TIME.elapsed().as_secs_f64()
}

/// Each period's deadline is the start of the next.
pub struct PeriodicRealTimeTask {
    hertz: f64,
    stats: Mutex<TaskDeadlineStats>,
}

struct TaskDeadlineStats {
    on_time: u64,
    /// The last period that was on time.
    last_on_time_period: Option<u64>,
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

    /// Periods that have passed meanwhile are left out.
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
            (record.on_time, record.last_on_time_period) = (record.on_time + 1, Some(period));
        }
        if let Some(before) = record.last_end.replace(time) {
            record.jitter = record.jitter.max((time - before - 1.0 / self.hertz).abs());
        }
    }

    /// Counted from outside, so that a task which is stuck goes on missing them.
    pub fn deadline_misses(&self, time: f64) -> u64 {
        let (record, over) = (lock(&self.stats), self.period_at(time));
        (over + u64::from(record.last_on_time_period >= Some(over))).saturating_sub(record.on_time)
    }

    /// Since the last call, how far the time between two ends was from the period at worst, an open one included.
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
