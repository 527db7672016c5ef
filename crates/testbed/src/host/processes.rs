//! The processes of a node, as its keeper sees them in `/proc`.

use super::protocol::Usage;
use anyhow::{Result, ensure};
use linux::process::{self, Pid, Status};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

/// A file that is written whenever the node starts.
pub const STARTED: &str = "/run/faultload/.started";
const TICKS_PER_SECOND: f64 = 100.0;

/// All that descend from `holder`.
pub fn below(holder: Pid) -> Vec<Pid> {
    let (mut found, mut next) = (vec![holder], 0);
    while let Some(pid) = found.get(next) {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let children: String = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
        found.extend(children.split_whitespace().flat_map(str::parse).map(Pid::from_raw));
        next += 1;
    }
    found.split_off(1)
}

/// Stops them all, those too that are made meanwhile.
fn freeze(holder: Pid) -> Result<BTreeSet<Pid>> {
    let (mut frozen, start) = (BTreeSet::new(), Instant::now());
    let is_still = |pid: &Pid| {
        Status::of(pid).map_or(true, |status| matches!(status.word("State"), Ok("T" | "t" | "Z" | "X" | "D")))
    };
    loop {
        let were_still = frozen.iter().all(is_still);
        let new: Vec<_> = below(holder).into_iter().filter(|&pid| frozen.insert(pid)).collect();
        if were_still && new.is_empty() {
            return Ok(frozen);
        }
        ensure!(start.elapsed() < Duration::from_secs(10), "its processes do not stop");
        new.into_iter().for_each(|pid| drop(process::send_signal(pid, libc::SIGSTOP)));
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Returns how many got the signal. Before a kill they are stopped, so that none can act on another's death.
pub fn signal_all(holder: Pid, signal: i32) -> Result<usize> {
    let all = if matches!(signal, libc::SIGKILL | libc::SIGSTOP) {
        freeze(holder)?
    } else {
        below(holder).into_iter().collect()
    };
    let count = all.into_iter().filter(|&pid| process::send_signal(pid, signal).is_ok()).count();
    ensure!(count > 0, "it is not running");
    Ok(count)
}

fn has_change_since(path: &Path, time: SystemTime) -> bool {
    let mut entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.any(|entry| match entry.metadata() {
        Ok(it) if it.is_dir() => has_change_since(&entry.path(), time),
        found => found.and_then(|it| it.modified()).is_ok_and(|modified| modified >= time),
    })
}

/// Fails if the node is writing to files, and all of them lie outside `directory`.
pub fn require_data_in(directory: &Path, holder: Pid) -> Result<()> {
    let descriptors =
        below(holder).into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten().flatten();
    // The mode of such a link tells how its file is open.
    let writing = descriptors.filter(|it| it.metadata().is_ok_and(|link| !link.permissions().readonly()));
    let files: Vec<_> = writing.flat_map(|it| fs::read_link(it.path())).filter(|it| it.is_absolute()).collect();
    let Some(stray) = files.iter().find(|it| !it.starts_with(directory) && !it.starts_with("/dev") && it.is_file())
    else {
        return Ok(());
    };
    let started = fs::metadata(STARTED)?.modified()?;
    ensure!(
        files.iter().any(|file| file.starts_with(directory)) || has_change_since(directory, started),
        "it writes to {}, and a disk fault hits only $NODE_DIR; keep its data there",
        stray.display()
    );
    Ok(())
}

pub fn usage(holder: Option<Pid>) -> Result<Usage> {
    let mut usage = Usage::default();
    for pid in holder.into_iter().flat_map(|holder| below(holder).into_iter().chain([holder])) {
        // After the name come the fields from the third on.
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        let fields: Vec<u64> =
            stat.rsplit(") ").next().unwrap_or_default().split(' ').map(|field| field.parse().unwrap_or(0)).collect();
        let field = |number: usize| fields.get(number - 3).copied().unwrap_or(0);
        usage.cpu_seconds += (field(16) + field(17)) as f64 / TICKS_PER_SECOND;
        if Some(pid) != holder {
            usage.cpu_seconds += process::cpu_time(pid).unwrap_or_default().as_secs_f64();
            usage.memory += field(24) * linux::PAGE;
        }
    }
    let table = fs::read_to_string("/proc/net/dev")?;
    let counters = table.lines().find_map(|line| line.trim_start().strip_prefix("eth0:")).unwrap_or_default();
    let counter =
        |index| counters.split_whitespace().nth(index).and_then(|count: &str| count.parse().ok()).unwrap_or(0);
    Ok(Usage { bytes_in: counter(0), bytes_out: counter(8), ..usage })
}
