//! The virtual time of exact mode. It advances when the program reads it, when every thread waits, and when a
//! thread uses up a time slice. It never advances with the real clock.

use crate::clock_calls::{MICROSECOND, SECOND, TraceeClockSource};
use libc::*;

/// The ids of the clocks that tell the date.
pub(super) const WALL_CLOCK_IDS: [i32; 4] = [CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_REALTIME_ALARM, CLOCK_TAI];

/// The date at which every run starts, in seconds since 1970. It is the beginning of 2030, later than any file that a
/// run reads.
pub(super) const EPOCH: u64 = 1_893_456_000;

/// The seconds since boot at which every run starts.
pub(super) const UPTIME: u64 = 1000;

/// How far virtual time advances each time that the program reads it, so that a loop which waits for the clock ends.
const TIME_PER_READ: u64 = 100 * MICROSECOND;
/// The same once a run has had several threads. Their runtimes read the clock often, and have timeouts.
const TIME_PER_READ_WITH_THREADS: u64 = 10 * MICROSECOND;

/// The furthest that virtual time advances, in nanoseconds. It leaves room to add the epoch.
pub(super) const MAX_TIME: u64 = 200 * 365 * 86_400 * SECOND;

/// The clocks of an exact-mode run.
#[derive(Clone, Default, PartialEq)]
pub(super) struct VirtualTime {
    /// The nanoseconds since the start of the run.
    pub now: u64,
    /// The part of `now` that was spent asleep, and so is not CPU time.
    pub slept: u64,
    /// The part of `now` during which the date stood still.
    pub wall_clock_lag: u64,
    pub has_several_threads: bool,
}

impl VirtualTime {
    /// Advances the time by one reading, and returns the nanoseconds since the start.
    pub fn read(&mut self) -> u64 {
        self.now += self.time_per_read();
        self.now
    }

    pub fn time_per_read(&self) -> u64 {
        if self.has_several_threads { TIME_PER_READ_WITH_THREADS } else { TIME_PER_READ }
    }

    pub fn advance_to(&mut self, then: u64) {
        let then = then.min(MAX_TIME).max(self.now);
        self.slept += then - self.now;
        self.now = then;
    }

    /// The nanoseconds until the clock with this id shows `reading`.
    pub fn time_until(&self, clock: i32, reading: u64) -> u64 {
        reading.saturating_sub(self.clock_value(clock))
    }

    pub fn clock_value(&self, clock: i32) -> u64 {
        match clock {
            _ if WALL_CLOCK_IDS.contains(&clock) => EPOCH * SECOND + self.now - self.wall_clock_lag,
            CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID | ..0 => self.now - self.slept,
            _ => UPTIME * SECOND + self.now,
        }
    }
}

impl TraceeClockSource for VirtualTime {
    fn now(&self, clock: i32) -> Option<u64> {
        Some(self.clock_value(clock))
    }

    /// The real kernel never waits for a deadline in exact mode.
    fn real_deadline(&self, _: Option<i32>, _: u64) -> Option<u64> {
        None
    }
}
