//! Puts a container's processes on a skewed clock, and has their `sync` calls reach its disk.
//!
//! Both take a seccomp filter, which a node with a `command` inherits from its agent. A container's processes descend
//! from Docker, so a helper watches the container's cgroup from before its start, and injects the filters with ptrace.
//! It normally finds runc's launcher there, which still has the privileges for that and has not run the program yet.

mod clock;
mod syncs;
mod watcher;

use crate::clock::NodeClock;
use anyhow::{Result, bail};
use clock::ContainerClockTracer;
use linux::descriptors;
use linux::process::{self, Pid};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use watcher::ContainerWatcher;

/// The helper process that intercepts the system calls of one container, as the run sees it.
pub struct ContainerInterceptor {
    pub pid: Pid,
    /// The container's clocks, if clock faults may hit it.
    pub clock: Option<NodeClock>,
    /// The socket on which the helper sends the reasons of its failures.
    pub failures: UnixStream,
}

impl ContainerInterceptor {
    /// Forks the helper for a container that has not been started. `disk` is the directory that `sync` is to save. The
    /// caller must have one thread.
    ///
    /// A process with a skewed clock cannot outlive its tracer. So that the container is stopped in good order even if
    /// the run is killed, the helper ends only after the `watchdog`, which takes the project down.
    pub fn start(container: &str, has_clock: bool, disk: Option<&Path>, watchdog: Pid) -> Result<Self> {
        let clock = has_clock.then(NodeClock::new).transpose()?;
        let (failures, helper_end) = UnixStream::pair()?;
        let watcher = ContainerWatcher::new(container, watchdog)?;
        helper_end.set_nonblocking(true)?;
        // Writing fails only if the run has ended, or has unread reasons already.
        let report = |error: &anyhow::Error| drop((&helper_end).write_all(format!("{error:#}\n").as_bytes()));
        let serve = || {
            nix::unistd::setsid()?;
            let kept = [helper_end.as_fd(), watcher.watchdog.as_fd()];
            descriptors::release_inherited(&Vec::from_iter(
                kept.into_iter().chain(clock.as_ref().map(NodeClock::descriptor)),
            ))?;
            // At the usual priority, more programs are found only after their start.
            let _ = process::raise_priority();
            match (&clock, disk) {
                (Some(clock), _) => ContainerClockTracer::run(watcher, clock, disk, &report),
                (None, Some(disk)) => syncs::intercept_syncs_only(watcher, disk),
                (None, None) => Ok(()),
            }
        };
        let pid = process::fork(|| serve().inspect_err(report).is_err().into())?;
        failures.set_nonblocking(true)?;
        Ok(Self { pid, clock, failures })
    }

    /// Fails if any process of the container has gone without its filters.
    pub fn check(&self) -> Result<()> {
        let mut reasons = Vec::new();
        let has_ended = (&self.failures).read_to_end(&mut reasons).is_ok();
        match String::from_utf8_lossy(&reasons).lines().next() {
            Some(reason) => bail!("its system calls cannot be intercepted: {reason}"),
            None if has_ended => bail!("the process that intercepts its system calls has ended"),
            None => Ok(()),
        }
    }
}
