//! Has the `sync` and `syncfs` calls of a container's processes save its disk.

use super::watcher::{ContainerWatcher, POLL_INTERVAL};
use crate::{disk, processes};
use anyhow::Result;
use linux::process::{self, Pid};
use linux::tracee::{self, InterruptedThread};
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::Path;
use std::time::{Duration, Instant};

/// How long the helper tries to give a filter to a process, which may be dying or have another tracer for a moment.
const RETRY_TIME: Duration = Duration::from_secs(1);

/// Has the `sync` calls of a process and its later descendants save `disk`. Returns false if they do so already.
pub fn intercept_syncs(thread: &mut InterruptedThread, disk: &Path) -> Result<bool> {
    let Some(listener) = thread.add_filter_with_listener(&disk::sync_filter())? else { return Ok(false) };
    let (disk, has_started) = (disk.to_owned(), !processes::is_launcher(thread.tracee.pid()));
    std::thread::Builder::new().spawn(move || {
        if has_started {
            // The program may have called `sync` already. An error here is a fault's, and would have failed that too.
            let _ = disk::sync_all(&disk);
        }
        disk::serve_syncs(&listener, &disk)
    })?;
    Ok(true)
}

/// Gives the filter for `sync` to a process, and to the descendants that it has already.
fn intercept_syncs_of_tree(pid: Pid, disk: &Path) -> Result<()> {
    let intercept = |pid| {
        tracee::with_interrupted(pid, |tracee| {
            if tracee.registers.is_64_bit() {
                tracee.while_interrupted(|thread| intercept_syncs(thread, disk))
            } else {
                Ok(false)
            }
        })
    };
    if intercept(pid)? {
        for child in processes::descendants(pid) {
            intercept(child).or_else(|error| if processes::has_ended(child) { Ok(false) } else { Err(error) })?;
        }
    }
    Ok(())
}

/// Serves a container without clock faults. Its processes are traced only while they get their filter, so that other
/// faults can trace them too.
pub fn intercept_syncs_only(mut watcher: ContainerWatcher, disk: &Path) -> Result<()> {
    process::block_sigchld()?;
    let mut served = FxHashSet::default();
    let mut failing_since = FxHashMap::default();
    while let Some(members) = watcher.poll()? {
        let members = FxHashSet::from_iter(members);
        served.retain(|pid| members.contains(pid));
        failing_since.retain(|pid, _| members.contains(pid));
        for pid in &members - &served {
            let inherits_filter = process::ancestors(pid).next().is_some_and(|parent| members.contains(&parent));
            let is_exempt = inherits_filter || processes::is_own_fork(pid) || processes::has_ended(pid);
            match if is_exempt { Ok(()) } else { intercept_syncs_of_tree(pid, disk) } {
                Ok(()) => drop(served.insert(pid)),
                Err(_) if failing_since.entry(pid).or_insert_with(Instant::now).elapsed() < RETRY_TIME => {}
                Err(error) => return Err(error.context(format!("process {pid}"))),
            }
        }
        // Docker learns of a process that has died while it was traced only once it has been reaped here.
        while process::reap(false).is_some() {}
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
