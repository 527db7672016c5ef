//! The date in timed mode. It is the same in every run, while the clocks that measure durations are the real ones.

use super::virtual_time::{EPOCH, WALL_CLOCK_IDS};
use crate::clock_calls::{SECOND, TraceeClockSource};
use std::time::{Instant, SystemTime};

/// The date that a program is shown in timed mode. It starts at the same moment in every run.
#[derive(Clone, Copy)]
pub enum VirtualWallClock {
    /// The date stands still, which makes the program's output repeat best.
    Frozen,
    /// The date has advanced with real time `since` this instant, for a program that needs it to.
    Running { since: Instant },
}

impl VirtualWallClock {
    /// The date in nanoseconds since 1970.
    fn date(self) -> u64 {
        match self {
            Self::Frozen => EPOCH * SECOND,
            Self::Running { since } => EPOCH * SECOND + since.elapsed().as_nanos() as u64,
        }
    }
}

impl TraceeClockSource for VirtualWallClock {
    fn now(&self, clock: i32) -> Option<u64> {
        WALL_CLOCK_IDS.contains(&clock).then(|| self.date())
    }

    fn real_deadline(&self, clock: Option<i32>, deadline: u64) -> Option<u64> {
        // A timer's clock is not known here, but only a date can be this late.
        let is_date = deadline / SECOND > EPOCH / 2 && clock.is_none_or(|clock| WALL_CLOCK_IDS.contains(&clock));
        if !is_date {
            return None;
        }
        let real_now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        Some(real_now + deadline.saturating_sub(self.date()))
    }
}
