//! The processes of a node, as its keeper sees them in `/proc`.

use super::protocol::NodeResourceUsage;
use anyhow::{Result, ensure};
use linux::process::{self, Pid};
use linux::status::ProcStatus;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub const TICKS_PER_SECOND: f64 = 100.0;

/// Which processes are a node's.
#[derive(Clone)]
pub enum NodeProcesses {
    /// All that descend from this one, which only holds them.
    DescendantsOf(Pid),
    /// This one too.
    Tree(Pid),
    /// Those of a cgroup and of the groups in it.
    Cgroup(PathBuf),
}

impl NodeProcesses {
    pub fn pids(&self) -> Vec<Pid> {
        match self {
            Self::DescendantsOf(subreaper) => descendants(*subreaper),
            Self::Tree(first) => [*first].into_iter().chain(descendants(*first)).collect(),
            Self::Cgroup(group) => {
                // The keeper's own loads join the group.
                let own = descendants(Pid::this());
                in_cgroup(group).into_iter().filter(|pid| !own.contains(pid)).collect()
            }
        }
    }
}

pub fn in_cgroup(group: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    let inner = fs::read_dir(group).into_iter().flatten().flatten().map(|it| it.path()).filter(|it| it.is_dir());
    // One that has no number in this namespace is listed as 0.
    let own = listed.lines().flat_map(str::parse).filter(|&number| number > 0).map(Pid::from_raw);
    own.chain(inner.flat_map(|group| in_cgroup(&group))).collect()
}

/// The fields of `/proc/PID/stat` by their numbers in the manual, from the third on.
pub fn stat_fields(pid: Pid) -> impl Fn(usize) -> u64 {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<u64> =
        stat.rsplit(") ").next().unwrap_or_default().split(' ').map(|field| field.parse().unwrap_or(0)).collect();
    move |number| fields.get(number - 3).copied().unwrap_or(0)
}

/// All that descend from `holder`.
pub fn descendants(subreaper: Pid) -> Vec<Pid> {
    let (mut found, mut next) = (vec![subreaper], 0);
    while let Some(pid) = found.get(next) {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let children: String = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
        found.extend(children.split_whitespace().flat_map(str::parse).map(Pid::from_raw));
        next += 1;
    }
    found.split_off(1)
}

/// Stops them all, those too that are made meanwhile.
pub fn freeze(members: &NodeProcesses) -> Result<BTreeSet<Pid>> {
    let (mut frozen, start) = (BTreeSet::new(), Instant::now());
    let is_still = |pid: &Pid| {
        ProcStatus::for_pid(pid).map_or(true, |status| matches!(status.field("State"), Ok("T" | "t" | "Z" | "X" | "D")))
    };
    loop {
        let were_still = frozen.iter().all(is_still);
        let new: Vec<_> = members.pids().into_iter().filter(|&pid| frozen.insert(pid)).collect();
        if were_still && new.is_empty() {
            return Ok(frozen);
        }
        ensure!(start.elapsed() < Duration::from_secs(10), "its processes do not stop");
        new.into_iter().for_each(|pid| drop(process::send_signal(pid, libc::SIGSTOP)));
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Returns how many got the signal. Before a kill they are stopped, so that none can act on another's death.
pub fn signal_all(members: &NodeProcesses, signal: i32) -> Result<usize> {
    let all = if matches!(signal, libc::SIGKILL | libc::SIGSTOP) {
        freeze(members)?
    } else {
        members.pids().into_iter().collect()
    };
    let count = all.into_iter().filter(|&pid| process::send_signal(pid, signal).is_ok()).count();
    ensure!(count > 0, "it is not running");
    Ok(count)
}

/// The bytes are those of the network that `networked` is in, or else of this one.
pub fn usage(members: Option<&NodeProcesses>, networked: Option<Pid>) -> Result<NodeResourceUsage> {
    let (mut usage, subreaper) = (
        NodeResourceUsage::default(),
        if let Some(NodeProcesses::DescendantsOf(pid)) = members { Some(*pid) } else { None },
    );
    for pid in members.into_iter().flat_map(NodeProcesses::pids).chain(subreaper) {
        let field = stat_fields(pid);
        usage.cpu_seconds += (field(16) + field(17)) as f64 / TICKS_PER_SECOND;
        if Some(pid) != subreaper {
            usage.cpu_seconds += process::cpu_time(pid).unwrap_or_default().as_secs_f64();
            usage.memory += field(24) * linux::PAGE_SIZE;
        }
    }
    let table = fs::read_to_string(networked.map_or("/proc/net/dev".into(), |pid| format!("/proc/{pid}/net/dev")))?;
    let rows = table.lines().filter_map(|line| line.trim_start().split_once(':')).filter(|(name, _)| *name != "lo");
    let counter =
        |index| rows.clone().filter_map(|(_, row)| row.split_whitespace().nth(index)?.parse::<u64>().ok()).sum();
    Ok(NodeResourceUsage { bytes_in: counter(0), bytes_out: counter(8), ..usage })
}
