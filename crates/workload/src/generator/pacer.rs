//! Decides when operations are due, and waits until then. They are due at even intervals, answered or not.

use anyhow::Result;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::os::fd::AsFd;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

/// Spaces operations evenly at a rate that may change. Its times are in seconds from the start of the measured time.
pub struct RatePacer {
    /// The current rate, in operations a second.
    rate: f64,
    next_due: f64,
}

impl RatePacer {
    pub fn new(rate: f64) -> Self {
        Self { rate, next_due: 0.0 }
    }

    /// Changes the rate, and scales what is left of the wait for the next operation to match.
    pub fn set_rate(&mut self, now: f64, rate: f64) {
        if rate == self.rate {
            return;
        }
        let intervals_left = if self.rate > 0.0 { (self.next_due - now) * self.rate } else { 0.0 };
        if rate == 0.0 {
            self.next_due = f64::INFINITY;
        } else if intervals_left >= 0.0 {
            self.next_due = now + intervals_left / rate;
        }
        self.rate = rate;
    }

    pub fn next_due(&self) -> f64 {
        self.next_due
    }

    /// Whether the next operation is due before the time `limit`.
    pub fn is_due_before(&self, limit: f64) -> bool {
        // Rounding must not let in an operation that is due exactly at the end of the run.
        self.next_due + 1e-9 < limit
    }

    /// Takes the next operation if it is due before `limit`, and returns the time at which it is due.
    pub fn take_before(&mut self, limit: f64) -> Option<f64> {
        self.is_due_before(limit).then(|| {
            let due = self.next_due;
            self.next_due += 1.0 / self.rate;
            due
        })
    }

    /// Skips the operations that are due before `limit`, and returns how many they were.
    pub fn skip_before(&mut self, limit: f64) -> u64 {
        let count = if self.next_due < limit { ((limit - self.next_due) * self.rate).ceil() } else { 0.0 };
        if count > 0.0 {
            self.next_due += count / self.rate;
        }
        count as u64
    }
}

/// An asynchronous timer on a timerfd. Tokio's own timers round to whole milliseconds, which would add to every
/// latency.
pub struct HighResolutionTimer {
    timer: TimerFd,
    /// A second descriptor of the timerfd, which Tokio reads like a pipe.
    expiries: Receiver,
}

impl HighResolutionTimer {
    pub fn new() -> Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { expiries: Receiver::from_owned_fd_unchecked(timer.as_fd().try_clone_to_owned()?)?, timer })
    }

    pub async fn sleep(&mut self, time: Duration) -> Result<()> {
        // A time of zero would turn the timer off.
        self.timer.set(Expiration::OneShot(time.max(Duration::from_nanos(1)).into()), TimerSetTimeFlags::empty())?;
        Ok(self.expiries.read_u64().await.map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_second_has_as_many_operations_as_its_rate_says(rates in prop::collection::vec(0u32..200, 1..6), skips: bool) {
            let mut pace = RatePacer::new(1.0);
            for (second, &rate) in rates.iter().enumerate() {
                pace.set_rate(second as f64, rate.into());
                let skipped = if skips { pace.skip_before(second as f64 + 0.5) } else { 0 };
                let taken = std::iter::from_fn(|| pace.take_before(second as f64 + 1.0)).count() as u64;
                prop_assert!((skipped + taken).abs_diff(rate.into()) <= 1);
            }
        }
    }
}
