//! When each connection next needs attention. `epoll` waits in whole milliseconds, so a timer of the kernel ends it.

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

/// A timer wakes a sleeping core late, so the last of a wait is spent awake.
const SPIN: Duration = Duration::from_micros(200);

pub struct Timers {
    pub alarm: TimerFd,
    alarm_is_for: Option<Instant>,
    waiting: BTreeSet<(Instant, usize)>,
}

impl Timers {
    pub fn new() -> io::Result<Self> {
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { alarm, alarm_is_for: None, waiting: BTreeSet::new() })
    }

    pub fn change(&mut self, key: usize, from: Option<Instant>, to: Option<Instant>) {
        if from != to {
            from.map(|time| self.waiting.remove(&(time, key)));
            self.waiting.extend(to.map(|time| (time, key)));
        }
    }

    pub fn due(&self, now: Instant) -> impl Iterator<Item = usize> {
        self.waiting.range(..=(now, usize::MAX)).map(|(_, key)| *key)
    }

    /// Sets the alarm, and says whether there is time to sleep.
    pub fn prepare(&mut self, also: Option<Instant>) -> io::Result<bool> {
        let Some(next) = self.waiting.first().map(|(time, _)| *time).into_iter().chain(also).min() else {
            return Ok(true);
        };
        let sleep = next.saturating_duration_since(Instant::now() + SPIN);
        if !sleep.is_zero() && self.alarm_is_for.replace(next) != Some(next) {
            self.alarm.set(Expiration::OneShot(sleep.into()), TimerSetTimeFlags::empty())?;
        }
        Ok(!sleep.is_zero())
    }
}
