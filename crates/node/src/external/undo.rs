//! The actions that undo changes to external nodes. Each can be carried out twice, and succeeds if its target is gone.
//!
//! They are stored as JSON in the undo journal, where a later version of faultload must still be able to read them.

use super::compose::ComposeTeardown;
use super::manager::ExternalNodeLocator;
use super::process_identity::{ProcessIdentity, boot_id};
use super::subprocess::ExternalNodeShellCommand;
use super::volumes::ReplacedVolumes;
use super::{gateway, manager, subprocess};
use crate::processes;
use crate::processes::NodeProcessScope;
use anyhow::{Context, Result};
use libc::RLIMIT_NOFILE;
use linux::privileges::{get_limits, set_soft_limit};
use linux::process;
use linux::process::Pid;
use sandbox::cgroup::SavedCgroupValue;
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

/// How long an undo command of the user's may run.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// A setting that each process has, and that its children inherit.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessTunable {
    /// The soft limit on open files.
    OpenFiles,
    /// The `oom_score_adj`, which says how readily the kernel kills the process when memory runs out.
    OomScore,
}

impl ProcessTunable {
    pub fn read(self, pid: Pid) -> Option<i64> {
        match self {
            Self::OpenFiles => Some(get_limits(pid, RLIMIT_NOFILE).ok()?[0] as i64),
            Self::OomScore => fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).ok()?.trim().parse().ok(),
        }
    }

    pub fn set(self, pid: Pid, value: i64) -> Result<()> {
        let done = match self {
            Self::OpenFiles => set_soft_limit(pid, RLIMIT_NOFILE, value as u64),
            Self::OomScore => fs::write(format!("/proc/{pid}/oom_score_adj"), value.to_string()),
        };
        ignore_if_exited(pid, done)
    }
}

fn ignore_if_exited(pid: Pid, done: io::Result<()>) -> Result<()> {
    if done.is_err() && ProcessIdentity::for_pid(pid).is_none() {
        Ok(())
    } else {
        done.with_context(|| format!("process {pid}"))
    }
}

/// An action that undoes one change to an external node.
///
/// A journal is carried out in the order of these variants: what the kernel does at once comes before what takes long.
#[derive(Serialize, Deserialize, strum::EnumDiscriminants)]
#[strum_discriminants(name(UndoOrder), derive(PartialOrd, Ord))]
#[serde(rename_all = "snake_case")]
pub enum ExternalNodeUndoAction {
    /// Removes the gateway's interface from the network namespace that `process` was in, and turns that namespace's
    /// reverse path filters on again.
    Disconnect {
        process: ProcessIdentity,
        namespace_inode: u64,
        #[serde(default)]
        filters: Vec<gateway::ReversePathFilter>,
    },
    /// Ends the redirection of DNS queries in the network namespace that `process` was in.
    RestoreDns { process: ProcessIdentity, namespace_inode: u64 },
    /// Writes a cgroup's original limits back, unless the machine has rebooted.
    #[serde(rename = "limits")]
    RestoreLimits { boot: String, settings: Vec<SavedCgroupValue> },
    /// Moves the node's processes out of faultload's cgroups, unless the machine has rebooted.
    MoveBack { boot: String, groups: Vec<CgroupMoveUndoRecord> },
    /// Gives each process its original value of a tunable. Those that were forked since get their parent's.
    #[serde(rename = "knobs")]
    RestoreTunable { tunable: ProcessTunable, values: Vec<(ProcessIdentity, i64)> },
    /// Sends `SIGCONT` to these processes and their descendants.
    Resume(Vec<ProcessIdentity>),
    /// Starts the node if it is down. `stopping` is its main process, if that has been asked to end.
    Start { handle: ExternalNodeLocator, stopping: Option<ProcessIdentity> },
    /// Runs an undo command of the user's, in the network namespace of `network_owner` if the node had its own.
    Command { shell: ExternalNodeShellCommand, network_owner: Option<ProcessIdentity> },
    /// Stops a container, and removes the disk that it had in place of its volumes.
    RestoreVolumes(ReplacedVolumes),
    /// Takes down a Compose project that the run brought up.
    TakeDown(ComposeTeardown),
}

/// The way back for processes that were moved into one of faultload's cgroups.
#[derive(Serialize, Deserialize)]
pub struct CgroupMoveUndoRecord {
    pub from: PathBuf,
    pub to: PathBuf,
}

fn with_descendants(process: &ProcessIdentity) -> Vec<Pid> {
    if process.is_alive() { NodeProcessScope::Tree(process.pid()).pids() } else { Vec::new() }
}

impl ExternalNodeUndoAction {
    pub fn describe(&self) -> String {
        match self {
            Self::Disconnect { .. } => format!("remove {} from its network", gateway::VETH_NAME),
            Self::RestoreDns { .. } => "stop redirecting its DNS queries".into(),
            Self::RestoreLimits { .. } => "set its cgroup's limits back".into(),
            Self::MoveBack { .. } => "move its processes back to their cgroups".into(),
            Self::RestoreTunable { tunable: ProcessTunable::OpenFiles, .. } => {
                "set its limit on open files back".into()
            }
            Self::RestoreTunable { tunable: ProcessTunable::OomScore, .. } => "set its oom_score_adj back".into(),
            Self::Resume(_) => "let its processes go on".into(),
            Self::Start { .. } => "start it, if it is down".into(),
            Self::Command { shell, .. } => format!("run {}", shell.line),
            Self::RestoreVolumes(_) => "stop it, and unmount the disk that covers its volumes".into(),
            Self::TakeDown(teardown) => teardown.describe(),
        }
    }

    pub fn apply(&self) -> Result<()> {
        match self {
            Self::Disconnect { process, namespace_inode, filters } if process.is_from_current_boot() => {
                match find_network_namespace(process, *namespace_inode)? {
                    Some(network) => gateway::disconnect(network, filters),
                    None => Ok(()),
                }
            }
            Self::RestoreDns { process, namespace_inode } if process.is_from_current_boot() => {
                let network = find_network_namespace(process, *namespace_inode)?;
                network.map_or(Ok(()), |network| gateway::with_network_namespace(&network, linux::redirect::remove_all))
            }
            Self::RestoreLimits { boot, settings } if *boot == boot_id() => {
                // The kernel may accept one setting only once another is back, so only a second pass must succeed.
                for setting in settings {
                    let _ = setting.restore();
                }
                settings.iter().try_for_each(SavedCgroupValue::restore)
            }
            Self::MoveBack { boot, groups } if *boot == boot_id() => groups.iter().try_for_each(move_back),
            Self::Disconnect { .. } | Self::RestoreDns { .. } | Self::RestoreLimits { .. } | Self::MoveBack { .. } => {
                Ok(())
            }
            Self::RestoreTunable { tunable, values } => {
                // Parents come first, so that each process's own value is the last written to it and to its new
                // children.
                let mut values: Vec<_> = values.iter().collect();
                values.sort_by_key(|(process, _)| std::cmp::Reverse(with_descendants(process).len()));
                let mut all = values
                    .into_iter()
                    .flat_map(|(process, value)| with_descendants(process).into_iter().map(move |pid| (pid, *value)));
                all.try_for_each(|(pid, value)| tunable.set(pid, value))
            }
            Self::Resume(identities) => identities
                .iter()
                .flat_map(with_descendants)
                .try_for_each(|pid| ignore_if_exited(pid, process::send_signal(pid, libc::SIGCONT))),
            Self::Start { handle, stopping } => match ensure_started(handle, stopping.as_ref()) {
                Err(error) if manager::is_removed_error(&error) => Ok(()),
                done => done,
            },
            Self::Command { shell, network_owner } => {
                let run = |start: Instant| {
                    subprocess::run("it", || shell.exec(), || start.elapsed() > COMMAND_TIMEOUT).map(drop)
                };
                gateway::with_network_namespace(&network_for(network_owner.as_ref())?, || run(Instant::now()))
            }
            Self::RestoreVolumes(volumes) => volumes.restore(),
            Self::TakeDown(teardown) => teardown.run(),
        }
    }
}

/// Opens the network namespace with this inode number. It may have outlived `process`, so all others are searched too.
fn find_network_namespace(process: &ProcessIdentity, inode: u64) -> Result<Option<fs::File>> {
    let others = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut networks = [process.pid().to_string()].into_iter().chain(others).flat_map(process::open_network_namespace);
    Ok(networks.find(|network| network.metadata().is_ok_and(|metadata| metadata.ino() == inode)))
}

/// Opens the network namespace for an undo command. A command that was meant for a node's own network must not run in
/// the machine's, so it gets an empty namespace if the node's is gone.
fn network_for(owner: Option<&ProcessIdentity>) -> Result<fs::File> {
    match owner {
        None => Ok(process::open_network_namespace("self")?),
        Some(process) if process.is_alive() => Ok(process::open_network_namespace(process.pid())?),
        Some(_) => gateway::with_network_namespace(&process::open_network_namespace("self")?, || {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET)?;
            Ok(process::open_network_namespace("self")?)
        }),
    }
}

fn move_back(CgroupMoveUndoRecord { from, to }: &CgroupMoveUndoRecord) -> Result<()> {
    // The processes may be forking meanwhile, so this repeats until the group is empty.
    for _ in 0..100 {
        let left: Vec<_> =
            processes::in_cgroup(from).into_iter().filter(|&pid| ProcessIdentity::for_pid(pid).is_some()).collect();
        if left.is_empty() {
            break;
        }
        // The nearest ancestor that accepts the process stands in for a group that is gone. systemd removes a scope
        // once it is empty, and in cgroup v2 most inner groups can hold no process.
        let process_lists = || to.ancestors().map(|group| group.join("cgroup.procs")).filter(|list| list.exists());
        let put = |pid: Pid| {
            let is_taken = process_lists().any(|list| fs::write(list, pid.to_string()).is_ok());
            if is_taken { Ok(()) } else { Err(io::Error::other(format!("{} does not take it", to.display()))) }
        };
        left.into_iter().try_for_each(|pid| ignore_if_exited(pid, put(pid)))?;
    }
    Ok(())
}

/// Starts a node that is down, or restarts one that was asked to stop and still has not.
fn ensure_started(handle: &ExternalNodeLocator, stopping: Option<&ProcessIdentity>) -> Result<()> {
    let is_ending = || stopping.is_some_and(ProcessIdentity::is_alive);
    handle.poll_until(Duration::from_secs(if handle.is_managed() { 2 } else { 10 }), |_| !is_ending())?;
    if is_ending() { handle.restart() } else { handle.start(&process::open_network_namespace("self")?).map(drop) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn entries_with_positional_fields_as_version_0_1_wrote_them_can_be_read() {
        let process = json!({"number": 7, "started": 1, "boot": "b"});
        let shell = json!({"line": "rm made", "directory": "/", "variables": [], "user": null});
        let entries = [
            (json!({"disconnect": [process, 42]}), "remove faultload0 from its network"),
            (json!({"limits": {"boot": "b", "settings": []}}), "set its cgroup's limits back"),
            (json!({"move_back": {"boot": "b", "groups": [["/a", "/b"]]}}), "move its processes back to their cgroups"),
            (json!({"knobs": ["oom_score", [[process, 0]]]}), "set its oom_score_adj back"),
            (json!({"start": [{"pid_file": ["/pid", shell]}, process]}), "start it, if it is down"),
            (json!({"command": [shell, null]}), "run rm made"),
        ];
        for (entry, description) in entries {
            assert_eq!(
                serde_json::from_str::<ExternalNodeUndoAction>(&entry.to_string()).unwrap().describe(),
                description
            );
        }
    }
}
