//! When each connection next needs attention. `epoll` waits in whole milliseconds, so a timer of the kernel ends it.

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

/// A timer wakes a sleeping core late, so the last of a wait is spent awake.
const SPIN_DURATION: Duration = Duration::from_micros(200);

pub struct ConnectionTimerQueue {
    pub timer_fd: TimerFd,
    armed_for: Option<Instant>,
    deadlines: BTreeSet<(Instant, usize)>,
}

impl ConnectionTimerQueue {
    pub fn new() -> io::Result<Self> {
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { timer_fd: alarm, armed_for: None, deadlines: BTreeSet::new() })
    }

    pub fn reschedule(&mut self, key: usize, from: Option<Instant>, to: Option<Instant>) {
        if from != to {
            from.map(|time| self.deadlines.remove(&(time, key)));
            self.deadlines.extend(to.map(|time| (time, key)));
        }
    }

    pub fn due(&self, now: Instant) -> impl Iterator<Item = usize> {
        self.deadlines.range(..=(now, usize::MAX)).map(|(_, key)| *key)
    }

    /// Sets the alarm, and says whether there is time to sleep.
    pub fn arm(&mut self, other_deadline: Option<Instant>) -> io::Result<bool> {
        let Some(next) = self.deadlines.first().map(|(time, _)| *time).into_iter().chain(other_deadline).min() else {
            return Ok(true);
        };
        let sleep = next.saturating_duration_since(Instant::now() + SPIN_DURATION);
        if !sleep.is_zero() && self.armed_for.replace(next) != Some(next) {
            self.timer_fd.set(Expiration::OneShot(sleep.into()), TimerSetTimeFlags::empty())?;
        }
        Ok(!sleep.is_zero())
    }
}
