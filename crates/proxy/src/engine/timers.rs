//! The deadlines of the links. `epoll` has a timeout in whole milliseconds only, so a timerfd ends its wait.

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

/// The last part of each wait is spent spinning for this long, because a timer wakes a sleeping core late.
const SPIN_DURATION: Duration = Duration::from_micros(200);

/// The time at which each link next has to be served, with the timerfd that wakes the event loop for the earliest.
pub struct ConnectionTimerQueue {
    pub timer_fd: TimerFd,
    armed_for: Option<Instant>,
    deadlines: BTreeSet<(Instant, usize)>,
}

impl ConnectionTimerQueue {
    pub fn new() -> io::Result<Self> {
        let timer_fd = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { timer_fd, armed_for: None, deadlines: BTreeSet::new() })
    }

    /// Moves a link's deadline. `None` stands for no deadline.
    pub fn reschedule(&mut self, key: usize, from: Option<Instant>, to: Option<Instant>) {
        if from == to {
            return;
        }
        if let Some(time) = from {
            self.deadlines.remove(&(time, key));
        }
        if let Some(time) = to {
            self.deadlines.insert((time, key));
        }
    }

    /// Returns the keys of the links whose deadlines have passed.
    pub fn due(&self, now: Instant) -> impl Iterator<Item = usize> {
        self.deadlines.range(..=(now, usize::MAX)).map(|(_, key)| *key)
    }

    /// Arms the timer for the earliest deadline, and returns whether that is far enough away for the event loop to
    /// sleep.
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
