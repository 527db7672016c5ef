//! What puts back one change. Each can be carried out twice, and is no error if its target has gone.

use super::compose::ComposeTeardown;
use super::manager::{ExternalNodeHandle, ProcessIdentity};
use super::subprocess::ShellCommand;
use super::{gateway, manager, subprocess};
use crate::processes;
use crate::processes::NodeProcesses;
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

/// For the user's own undo command.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// A number that each process has, and hands down.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessTunable {
    OpenFiles,
    /// How willing the kernel is to kill it when memory runs out.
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

/// In the order in which they are carried out: what the kernel does at once comes before what others take long for.
#[derive(Serialize, Deserialize, strum::EnumDiscriminants)]
#[strum_discriminants(name(Urgency), derive(PartialOrd, Ord))]
#[serde(rename_all = "snake_case")]
pub enum UndoAction {
    /// From the network namespace with this inode, which the process was in.
    Disconnect(ProcessIdentity, u64),
    Limits {
        boot: String,
        settings: Vec<SavedCgroupValue>,
    },
    /// All the processes of each first cgroup go to the second.
    MoveBack {
        boot: String,
        groups: Vec<(PathBuf, PathBuf)>,
    },
    /// Those that were born since get their parent's.
    Knobs(ProcessTunable, Vec<(ProcessIdentity, i64)>),
    Resume(Vec<ProcessIdentity>),
    /// With the process that has been asked to end, if any has.
    Start(ExternalNodeHandle, Option<ProcessIdentity>),
    /// In the network of this process, if the node had one of its own.
    Command(ShellCommand, Option<ProcessIdentity>),
    TakeDown(ComposeTeardown),
}

fn with_descendants(process: &ProcessIdentity) -> Vec<Pid> {
    if process.is_alive() { NodeProcesses::Tree(process.pid()).pids() } else { Vec::new() }
}

impl UndoAction {
    pub fn describe(&self) -> String {
        match self {
            Self::Disconnect(..) => format!("remove {} from its network", gateway::VETH_NAME),
            Self::Limits { .. } => "set its cgroup's limits back".into(),
            Self::MoveBack { .. } => "move its processes back to their cgroups".into(),
            Self::Knobs(ProcessTunable::OpenFiles, _) => "set its limit on open files back".into(),
            Self::Knobs(ProcessTunable::OomScore, _) => "set its oom_score_adj back".into(),
            Self::Resume(_) => "let its processes go on".into(),
            Self::Start(..) => "start it, if it is down".into(),
            Self::Command(shell, _) => format!("run {}", shell.line),
            Self::TakeDown(teardown) => teardown.describe(),
        }
    }

    pub fn apply(&self) -> Result<()> {
        match self {
            Self::Disconnect(process, inode) if process.is_from_current_boot() => {
                // The namespace may have outlived that process.
                let others = fs::read_dir("/proc")?.flatten().filter_map(|it| it.file_name().into_string().ok());
                let mut networks =
                    [process.pid().to_string()].into_iter().chain(others).flat_map(process::open_network_namespace);
                networks.find(|it| it.metadata().is_ok_and(|it| it.ino() == *inode)).map_or(Ok(()), gateway::disconnect)
            }
            Self::Limits { boot, settings } if *boot == manager::boot_id() => {
                // One may only fit once another is back.
                settings.iter().for_each(|setting| drop(setting.restore()));
                settings.iter().try_for_each(SavedCgroupValue::restore)
            }
            Self::MoveBack { boot, groups } if *boot == manager::boot_id() => groups.iter().try_for_each(move_back),
            Self::Disconnect(..) | Self::Limits { .. } | Self::MoveBack { .. } => Ok(()),
            Self::Knobs(tunable, values) => {
                // Parents come first, so that each has the last word on itself and on its new children.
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
            Self::Start(handle, stopping) => match ensure_started(handle, stopping.as_ref()) {
                Err(error) if manager::is_removed_error(&error) => Ok(()),
                done => done,
            },
            Self::Command(shell, owner) => {
                let run = |start: Instant| {
                    subprocess::run("it", || shell.exec(), || start.elapsed() > COMMAND_TIMEOUT).map(drop)
                };
                gateway::with_network_namespace(&network_for(owner.as_ref())?, || run(Instant::now()))
            }
            Self::TakeDown(teardown) => teardown.run(),
        }
    }
}

/// What was meant for a node's own network must not be run in the host's, so it gets an empty one if that has gone.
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

fn move_back((from, to): &(PathBuf, PathBuf)) -> Result<()> {
    // They may be forking meanwhile.
    for _ in 0..100 {
        let left: Vec<_> =
            processes::in_cgroup(from).into_iter().filter(|&pid| ProcessIdentity::for_pid(pid).is_some()).collect();
        if left.is_empty() {
            break;
        }
        // systemd removes a scope that is empty, and in version 2 most groups around that can hold no process.
        let homes = || to.ancestors().map(|group| group.join("cgroup.procs")).filter(|list| list.exists());
        let put = |pid: Pid| {
            let is_taken = homes().any(|list| fs::write(list, pid.to_string()).is_ok());
            if is_taken { Ok(()) } else { Err(io::Error::other(format!("{} does not take it", to.display()))) }
        };
        left.into_iter().try_for_each(|pid| ignore_if_exited(pid, put(pid)))?;
    }
    Ok(())
}

fn ensure_started(handle: &ExternalNodeHandle, stopping: Option<&ProcessIdentity>) -> Result<()> {
    let is_ending = || stopping.is_some_and(ProcessIdentity::is_alive);
    handle.poll_until(Duration::from_secs(if handle.is_managed() { 2 } else { 10 }), |_| !is_ending())?;
    if is_ending() { handle.restart() } else { handle.start(&process::open_network_namespace("self")?).map(drop) }
}
