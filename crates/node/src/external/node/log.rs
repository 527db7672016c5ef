//! The node's log, as its manager keeps it.

use crate::external::manager::{ExternalNodeHandle, ExternalNodeStatus, ProcessIdentity};
use crate::external::subprocess;
use anyhow::Result;
use std::os::fd::BorrowedFd;
use std::time::UNIX_EPOCH;

pub struct LogFollower {
    /// From when on it is wanted, in seconds since 1970.
    since: f64,
    follower: Option<ProcessIdentity>,
}

fn unix_time() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl LogFollower {
    pub fn new(is_wanted_whole: bool) -> Self {
        Self { since: if is_wanted_whole { 0.0 } else { unix_time() }, follower: None }
    }

    /// From the start of this life, so that nothing is told twice.
    pub fn follow(&mut self, handle: &ExternalNodeHandle, info: &ExternalNodeStatus, output: BorrowedFd) -> Result<()> {
        self.follower.take().inspect(|follower| follower.signal(libc::SIGKILL));
        let spawned = info.process().map_or(0.0, |process| unix_time() - process.age() - 0.05);
        let Some(mut command) = handle.log_follower(info, spawned.max(self.since)) else { return Ok(()) };
        self.follower = ProcessIdentity::for_pid(subprocess::spawn(|| subprocess::exec(&mut command), [output; 2])?);
        self.since = unix_time();
        Ok(())
    }
}
