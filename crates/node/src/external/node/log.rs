//! Copies an external node's log from its manager into the experiment's log.

use crate::external::manager::{ExternalNodeLocator, ExternalNodeStatus};
use crate::external::process_identity::ProcessIdentity;
use crate::external::subprocess;
use anyhow::Result;
use std::os::fd::BorrowedFd;
use std::time::UNIX_EPOCH;

/// Runs `docker logs` or `journalctl` for each life of an external node.
pub struct ExternalNodeLogFollower {
    /// The Unix time, in seconds, from which on log lines are wanted.
    since: f64,
    follower: Option<ProcessIdentity>,
}

fn unix_time() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl ExternalNodeLogFollower {
    /// Makes a follower that starts at the present, or at the node's start if `is_wanted_whole` is set.
    pub fn new(is_wanted_whole: bool) -> Self {
        Self { since: if is_wanted_whole { 0.0 } else { unix_time() }, follower: None }
    }

    /// Starts to copy the log of the node's current life to `output`, without repeating lines of an earlier one.
    pub fn follow(
        &mut self,
        handle: &ExternalNodeLocator,
        status: &ExternalNodeStatus,
        output: BorrowedFd,
    ) -> Result<()> {
        if let Some(previous) = self.follower.take() {
            previous.signal(libc::SIGKILL);
        }
        let spawned = status.process().map_or(0.0, |process| unix_time() - process.age() - 0.05);
        let Some(mut command) = handle.log_follower(status, spawned.max(self.since)) else { return Ok(()) };
        self.follower = ProcessIdentity::for_pid(subprocess::spawn(|| subprocess::exec(&mut command), [output; 2])?);
        self.since = unix_time();
        Ok(())
    }
}
