//! Finds, signals and measures the processes of a node, through `/proc`.

use anyhow::{Result, ensure};
use linux::process::{self, Pid};
use linux::status::ProcStatus;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The unit of the times in `/proc/PID/stat`.
const TICKS_PER_SECOND: f64 = 100.0;

/// A reading of a node's resource counters. All but `memory` only grow while the node runs.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct NodeResourceUsage {
    pub cpu_seconds: f64,
    /// The resident memory of all of the node's processes, in bytes.
    pub memory: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// The rule that says which processes belong to a node.
#[derive(Clone)]
pub enum NodeProcessScope {
    /// All descendants of some subreapers, which are not themselves part of the node.
    Descendants {
        /// The subreaper of the node's command. The node is up for as long as this one lives.
        main: Pid,
        /// The subreapers of the fault commands that have left processes running.
        adopted: Vec<Pid>,
    },
    /// A process and all of its descendants.
    Tree(Pid),
    /// The processes in a cgroup and in the groups below it.
    Cgroup(PathBuf),
}

impl NodeProcessScope {
    /// Lists the node's processes as they are at this moment.
    pub fn pids(&self) -> Vec<Pid> {
        match self {
            Self::Descendants { main, adopted } => {
                [main].into_iter().chain(adopted).copied().flat_map(descendants).collect()
            }
            Self::Tree(first) => [*first].into_iter().chain(descendants(*first)).collect(),
            Self::Cgroup(group) => {
                // The agent's stressor jobs join the node's cgroup, but are not part of the node.
                let jobs = descendants(Pid::this());
                in_cgroup(group).into_iter().filter(|pid| !jobs.contains(pid)).collect()
            }
        }
    }

    /// Lists the node's processes that may be stopped. A launcher of runc or systemd may not: Docker, for one, would
    /// answer no request about the container until the launcher went on.
    pub fn stoppable_pids(&self) -> Vec<Pid> {
        let is_managers =
            |pid: &Pid| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| is_managers_launcher(&line));
        self.pids().into_iter().filter(|pid| self.cgroup().is_none() || !is_managers(pid)).collect()
    }

    /// Returns the node's cgroup if that defines the node, in which case processes can enter the node from outside.
    pub fn cgroup(&self) -> Option<&Path> {
        if let Self::Cgroup(group) = self { Some(group) } else { None }
    }
}

/// Whether a process is still preparing to run one of a node's programs, in the code of faultload, runc or systemd.
pub fn is_launcher(pid: Pid) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| is_managers_launcher(&line) || is_own_command_line(&line))
}

/// Whether a process is a launcher, or has no command line to tell by because it is in the middle of an `exec`.
pub fn may_be_launcher(pid: Pid) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.is_empty() || is_managers_launcher(&line))
}

/// Whether a process is a fork of faultload that has not run another program.
pub fn is_own_fork(pid: Pid) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| is_own_command_line(&line))
}

fn is_own_command_line(command_line: &[u8]) -> bool {
    fs::read("/proc/self/cmdline").is_ok_and(|own| own == command_line)
}

/// Whether the first thread of a process has ended.
pub fn has_ended(pid: Pid) -> bool {
    ProcStatus::for_pid(pid).map_or(true, |status| matches!(status.field("State"), Ok("Z" | "X")))
}

/// Whether a command line, with a zero byte after each word, is that of a launcher of runc or systemd.
fn is_managers_launcher(command_line: &[u8]) -> bool {
    let mut words = command_line.split(|&byte| byte == 0);
    let (program, argument) = (words.next().unwrap_or_default(), words.next());
    // systemd names its child after the program that it is about to run, in parentheses.
    (program.starts_with(b"(") && program.ends_with(b")"))
        || program.ends_with(b"/systemd-executor")
        || (program.ends_with(b"runc") && argument == Some(b"init"))
}

/// Lists the processes in a cgroup and in the groups below it. A group that has been removed has none.
pub fn in_cgroup(group: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    let subgroups = entries.map(|entry| entry.path()).filter(|path| path.is_dir());
    // A process that has no id in this PID namespace is listed as 0.
    let members = listed.lines().flat_map(str::parse).filter(|&number| number > 0).map(Pid::from_raw);
    members.chain(subgroups.flat_map(|group| in_cgroup(&group))).collect()
}

/// The numbers in a process's `/proc/PID/stat`. They all read as 0 if the process is gone.
pub struct ProcStat {
    /// The fields after the command's name, which start with the third.
    fields: Vec<u64>,
}

impl ProcStat {
    pub fn for_pid(pid: Pid) -> Self {
        let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        let stat = String::from_utf8_lossy(&stat);
        let after_name = stat.rsplit(") ").next().unwrap_or_default();
        Self { fields: after_name.split(' ').map(|field| field.parse().unwrap_or(0)).collect() }
    }

    /// Returns a field by its number in proc(5).
    fn field(&self, number: usize) -> u64 {
        self.fields.get(number - 3).copied().unwrap_or(0)
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.field(9) & libc::PF_KTHREAD as u64 != 0
    }

    /// Returns the processor time, user and system, of the children that the process has reaped.
    fn reaped_cpu_seconds(&self) -> f64 {
        ticks_to_seconds(self.field(16) + self.field(17))
    }

    /// Returns the time at which the process started, in clock ticks since boot.
    pub fn start_ticks(&self) -> u64 {
        self.field(22)
    }

    fn resident_bytes(&self) -> u64 {
        self.field(24) * linux::PAGE_SIZE
    }
}

pub fn ticks_to_seconds(ticks: u64) -> f64 {
    ticks as f64 / TICKS_PER_SECOND
}

/// Lists the descendants of a process, parents before their children.
pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let mut found = vec![ancestor];
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let children: String = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
        found.extend(children.split_whitespace().flat_map(str::parse).map(Pid::from_raw));
        next += 1;
    }
    found.split_off(1)
}

/// Whether a process cannot run at present: it is stopped, dead, or in an uninterruptible wait.
pub fn is_still(pid: &Pid) -> bool {
    ProcStatus::for_pid(pid).map_or(true, |status| matches!(status.field("State"), Ok("T" | "t" | "Z" | "X" | "D")))
}

/// Stops all of a node's processes with `SIGSTOP`, including those that are forked meanwhile, and returns them.
pub fn freeze(members: &NodeProcessScope) -> Result<BTreeSet<Pid>> {
    let mut frozen = BTreeSet::new();
    let start = Instant::now();
    loop {
        let were_still = frozen.iter().all(is_still);
        let new: Vec<_> = members.stoppable_pids().into_iter().filter(|&pid| frozen.insert(pid)).collect();
        if were_still && new.is_empty() {
            return Ok(frozen);
        }
        ensure!(start.elapsed() < Duration::from_secs(10), "its processes do not stop");
        for pid in new {
            // The process may just have ended. One that lives on and does not stop runs into the timeout.
            let _ = process::send_signal(pid, libc::SIGSTOP);
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}

fn thread_ids(pid: Pid) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.flat_map(|entry| entry.file_name().to_string_lossy().parse()).map(Pid::from_raw)
}

/// Makes sure that no thread of these frozen processes returns from its system call to the program. A process's
/// `SIGSTOP` goes to one of its threads, and stops none of the others while that one is in an uninterruptible wait.
pub fn stop_each_thread(frozen: &BTreeSet<Pid>) {
    for &pid in frozen {
        for thread in thread_ids(pid) {
            // The thread may just have ended.
            let _ = process::signal_thread(pid, thread, libc::SIGSTOP);
        }
    }
}

/// Waits for up to `limit` until all threads of these frozen processes have come out of their system calls.
pub fn wait_for_system_calls(frozen: &BTreeSet<Pid>, limit: Duration) {
    let is_in_call = |thread: Pid| {
        ProcStatus::for_pid(thread).is_ok_and(|status| matches!(status.field("State"), Ok("R" | "S" | "D")))
    };
    let start = Instant::now();
    while start.elapsed() < limit && frozen.iter().copied().flat_map(thread_ids).any(is_in_call) {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Sends a signal to all of a node's processes, and returns how many got it. Before a `SIGKILL` they are stopped, so
/// that none can react to another's death.
pub fn signal_all(members: &NodeProcessScope, signal: i32) -> Result<usize> {
    let all = if matches!(signal, libc::SIGKILL | libc::SIGSTOP) {
        freeze(members)?
    } else {
        members.pids().into_iter().collect()
    };
    let count = all.into_iter().filter(|&pid| process::send_signal(pid, signal).is_ok()).count();
    ensure!(count > 0, "it is not running");
    Ok(count)
}

/// Measures a node. The traffic is that of the network namespace of `network_owner`, or else of the caller's.
pub fn usage(members: Option<&NodeProcessScope>, network_owner: Option<Pid>) -> Result<NodeResourceUsage> {
    // The columns of /proc/net/dev, after the interface's name.
    const RECEIVED_BYTES: usize = 0;
    const SENT_BYTES: usize = 8;
    let mut usage = NodeResourceUsage::default();
    for pid in members.into_iter().flat_map(NodeProcessScope::pids) {
        let stat = ProcStat::for_pid(pid);
        usage.cpu_seconds += stat.reaped_cpu_seconds();
        // The process may just have ended.
        usage.cpu_seconds += process::cpu_time(pid).unwrap_or_default().as_secs_f64();
        usage.memory += stat.resident_bytes();
    }
    if let Some(NodeProcessScope::Descendants { main, .. }) = members {
        usage.cpu_seconds += ProcStat::for_pid(*main).reaped_cpu_seconds();
    }
    let table = fs::read_to_string(network_owner.map_or("/proc/net/dev".into(), |pid| format!("/proc/{pid}/net/dev")))?;
    let rows = table.lines().filter_map(|line| line.trim_start().split_once(':')).filter(|(name, _)| *name != "lo");
    let total =
        |column| rows.clone().filter_map(|(_, row)| row.split_whitespace().nth(column)?.parse::<u64>().ok()).sum();
    Ok(NodeResourceUsage { bytes_in: total(RECEIVED_BYTES), bytes_out: total(SENT_BYTES), ..usage })
}

/// Measures the processor time and the memory of a process and all of its descendants.
pub fn measure_process_tree(root: Pid) -> Result<NodeResourceUsage> {
    usage(Some(&NodeProcessScope::Tree(root)), None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_launchers_of_runc_and_systemd_are_told_from_a_nodes_own_programs() {
        for line in ["runc\0init\0", "/usr/bin/runc\0init\0", "(nginx)\0\0\0", "/lib/systemd/systemd-executor\0-d\0"] {
            assert!(is_managers_launcher(line.as_bytes()), "{line:?}");
        }
        for line in ["", "runc\0list\0", "git\0init\0", "postgres: walwriter (idle)\0"] {
            assert!(!is_managers_launcher(line.as_bytes()), "{line:?}");
        }
    }
}
