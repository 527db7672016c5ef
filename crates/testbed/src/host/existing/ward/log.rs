//! The node's log, as its manager keeps it.

use crate::host::existing::manager::{Handle, Life, Sight};
use crate::host::existing::tools;
use anyhow::Result;
use std::os::fd::BorrowedFd;
use std::time::UNIX_EPOCH;

pub struct Log {
    /// From when on it is wanted, in seconds since 1970.
    since: f64,
    follower: Option<Life>,
}

fn seconds_since_1970() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Log {
    pub fn new(is_wanted_whole: bool) -> Self {
        Self { since: if is_wanted_whole { 0.0 } else { seconds_since_1970() }, follower: None }
    }

    /// From the start of this life, so that nothing is told twice.
    pub fn follow(&mut self, handle: &Handle, sight: &Sight, output: BorrowedFd) -> Result<()> {
        self.follower.take().inspect(|follower| follower.end(libc::SIGKILL));
        let born = sight.life().map_or(0.0, |life| seconds_since_1970() - life.age() - 0.05);
        let Some(mut command) = handle.log_follower(sight, born.max(self.since)) else { return Ok(()) };
        self.follower = Life::of(tools::begin(|| tools::exec(&mut command), [output; 2])?);
        self.since = seconds_since_1970();
        Ok(())
    }
}
