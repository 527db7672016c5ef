//! The virtual time of exact mode. It advances when the program reads it or sleeps, and never with the real clock or
//! with the instructions executed.

use crate::clock_calls::{ClockSource, MICROSECOND, SECOND};
use libc::*;

pub(super) const WALL_CLOCK_IDS: [i32; 4] = [CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_REALTIME_ALARM, CLOCK_TAI];

/// Every run starts at the beginning of 2030, later than any file that it reads was made.
pub(super) const EPOCH: u64 = 1_893_456_000;

pub(super) const UPTIME: u64 = 1000;

const TIME_PER_READ: u64 = 100 * MICROSECOND;

/// Leaves room to add the epoch.
pub(super) const MAX_TIME: u64 = 200 * 365 * 86_400 * SECOND;

#[derive(Clone, Default, PartialEq)]
pub(super) struct VirtualTime {
    /// Nanoseconds since the start.
    pub now: u64,
    pub slept: u64,
    /// How much of that time the date has stood still.
    pub wall_clock_lag: u64,
    pub alarm: Option<AlarmTimer>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct AlarmTimer {
    pub due: u64,
    pub interval: u64,
}

impl VirtualTime {
    pub fn read(&mut self) -> u64 {
        self.now += TIME_PER_READ;
        self.now
    }

    pub fn advance_to(&mut self, then: u64) {
        let then = then.min(MAX_TIME).max(self.now);
        self.slept += then - self.now;
        self.now = then;
    }

    /// How long it is until `clock` shows `reading`.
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

impl ClockSource for VirtualTime {
    fn now(&self, clock: i32) -> Option<u64> {
        Some(self.clock_value(clock))
    }

    /// The real kernel never waits for a deadline in exact mode.
    fn real_deadline(&self, _: Option<i32>, _: u64) -> Option<u64> {
        None
    }
}
