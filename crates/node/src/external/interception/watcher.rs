//! Finds the processes of a container from the moment at which runc starts the first.

use crate::external::manager::ExternalNodeLocator;
use crate::processes;
use anyhow::Result;
use linux::descriptors;
use linux::process::{self, Pid};
use rustc_hash::FxHashSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

/// How often the container's cgroup is read. runc takes several times as long to start a program in it.
pub const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Lists the processes of a container, through all of its lives.
pub struct ContainerWatcher<'a> {
    /// The container's full id.
    container: &'a str,
    /// The container's cgroup, once a process has been seen in it. Docker gives it the same path after a restart.
    cgroup: Option<PathBuf>,
    /// The processes that are older than the container.
    earlier: FxHashSet<Pid>,
    /// The pidfd of the watchdog.
    pub watchdog: OwnedFd,
}

impl<'a> ContainerWatcher<'a> {
    /// Begins to watch a container that has not been started, for as long as the `watchdog` lives.
    pub fn new(container: &'a str, watchdog: Pid) -> Result<Self> {
        let earlier = process::all_pids().collect();
        Ok(Self { container, cgroup: None, earlier, watchdog: process::open_pidfd(watchdog)? })
    }

    fn find_cgroup(&self) -> Option<PathBuf> {
        let is_member =
            |pid: &Pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|all| all.contains(self.container));
        let member = process::all_pids().filter(|pid| !self.earlier.contains(pid)).find(is_member)?;
        ExternalNodeLocator::Container(self.container.into()).processes(member).cgroup().map(PathBuf::from)
    }

    /// Returns the container's processes, or `None` once the watchdog has ended.
    pub fn poll(&mut self) -> Result<Option<Vec<Pid>>> {
        if descriptors::ready_events(&self.watchdog, libc::POLLIN)? != 0 {
            return Ok(None);
        }
        if self.cgroup.is_none() {
            self.cgroup = self.find_cgroup();
        }
        Ok(Some(self.cgroup.as_deref().map(processes::in_cgroup).unwrap_or_default()))
    }
}
