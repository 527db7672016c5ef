//! What puts back one change. Each can be carried out twice, and is no error if its target has gone.

use super::compose::Visit;
use super::gateway;
use super::manager::{self, Handle, Life};
use super::tools::{self, Shell};
use crate::host::processes::{self, Members};
use anyhow::{Context, Result};
use libc::RLIMIT_NOFILE;
use linux::privileges::{limits_of, set_limit};
use linux::process::{self, Pid};
use sandbox::cgroup::Setting;
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

/// For the user's own undo command.
const PATIENCE: Duration = Duration::from_secs(60);

/// A number that each process has, and hands down.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Knob {
    OpenFiles,
    /// How willing the kernel is to kill it when memory runs out.
    OomScore,
}

impl Knob {
    pub fn read(self, pid: Pid) -> Option<i64> {
        match self {
            Self::OpenFiles => Some(limits_of(pid, RLIMIT_NOFILE).ok()?[0] as i64),
            Self::OomScore => fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).ok()?.trim().parse().ok(),
        }
    }

    pub fn set(self, pid: Pid, value: i64) -> Result<()> {
        let done = match self {
            Self::OpenFiles => set_limit(pid, RLIMIT_NOFILE, value as u64),
            Self::OomScore => fs::write(format!("/proc/{pid}/oom_score_adj"), value.to_string()),
        };
        unless_gone(pid, done)
    }
}

fn unless_gone(pid: Pid, done: io::Result<()>) -> Result<()> {
    if done.is_err() && Life::of(pid).is_none() { Ok(()) } else { done.with_context(|| format!("process {pid}")) }
}

/// In the order in which they are carried out: what the kernel does at once comes before what others take long for.
#[derive(Serialize, Deserialize, strum::EnumDiscriminants)]
#[strum_discriminants(name(Urgency), derive(PartialOrd, Ord))]
#[serde(rename_all = "snake_case")]
pub enum Undo {
    /// From the network namespace with this inode, which the process was in.
    Disconnect(Life, u64),
    Limits {
        boot: String,
        settings: Vec<Setting>,
    },
    /// All the processes of each first cgroup go to the second.
    MoveBack {
        boot: String,
        groups: Vec<(PathBuf, PathBuf)>,
    },
    /// Those that were born since get their parent's.
    Knobs(Knob, Vec<(Life, i64)>),
    Resume(Vec<Life>),
    /// With the process that has been asked to end, if any has.
    Start(Handle, Option<Life>),
    /// In the network of this process, if the node had one of its own.
    Command(Shell, Option<Life>),
    TakeDown(Visit),
}

fn with_descendants(life: &Life) -> Vec<Pid> {
    if life.is_alive() { Members::From(life.pid()).all() } else { Vec::new() }
}

impl Undo {
    pub fn describe(&self) -> String {
        match self {
            Self::Disconnect(..) => format!("remove {} from its network", gateway::TUBE),
            Self::Limits { .. } => "set its cgroup's limits back".into(),
            Self::MoveBack { .. } => "move its processes back to their cgroups".into(),
            Self::Knobs(Knob::OpenFiles, _) => "set its limit on open files back".into(),
            Self::Knobs(Knob::OomScore, _) => "set its oom_score_adj back".into(),
            Self::Resume(_) => "let its processes go on".into(),
            Self::Start(..) => "start it, if it is down".into(),
            Self::Command(shell, _) => format!("run {}", shell.line),
            Self::TakeDown(visit) => visit.describe_end(),
        }
    }

    pub fn carry_out(&self) -> Result<()> {
        match self {
            Self::Disconnect(life, inode) if life.is_of_this_boot() => {
                // The namespace may have outlived that process.
                let others = fs::read_dir("/proc")?.flatten().filter_map(|it| it.file_name().into_string().ok());
                let mut networks = [life.pid().to_string()].into_iter().chain(others).flat_map(process::network_of);
                networks.find(|it| it.metadata().is_ok_and(|it| it.ino() == *inode)).map_or(Ok(()), gateway::disconnect)
            }
            Self::Limits { boot, settings } if *boot == manager::boot() => {
                // One may only fit once another is back.
                settings.iter().for_each(|setting| drop(setting.restore()));
                settings.iter().try_for_each(Setting::restore)
            }
            Self::MoveBack { boot, groups } if *boot == manager::boot() => groups.iter().try_for_each(move_back),
            Self::Disconnect(..) | Self::Limits { .. } | Self::MoveBack { .. } => Ok(()),
            Self::Knobs(knob, values) => {
                // Parents come first, so that each has the last word on itself and on its new children.
                let mut values: Vec<_> = values.iter().collect();
                values.sort_by_key(|(life, _)| std::cmp::Reverse(with_descendants(life).len()));
                let mut all = values
                    .into_iter()
                    .flat_map(|(life, value)| with_descendants(life).into_iter().map(move |pid| (pid, *value)));
                all.try_for_each(|(pid, value)| knob.set(pid, value))
            }
            Self::Resume(lives) => lives
                .iter()
                .flat_map(with_descendants)
                .try_for_each(|pid| unless_gone(pid, process::send_signal(pid, libc::SIGCONT))),
            Self::Start(handle, asked_to_end) => match start(handle, asked_to_end.as_ref()) {
                Err(error) if manager::is_removal(&error) => Ok(()),
                done => done,
            },
            Self::Command(shell, owner) => {
                let run = |start: Instant| tools::run("it", || shell.exec(), || start.elapsed() > PATIENCE).map(drop);
                gateway::within(&network_for(owner.as_ref())?, || run(Instant::now()))
            }
            Self::TakeDown(visit) => visit.end(),
        }
    }
}

/// What was meant for a node's own network must not be run in the host's, so it gets an empty one if that has gone.
fn network_for(owner: Option<&Life>) -> Result<fs::File> {
    match owner {
        None => Ok(process::network_of("self")?),
        Some(life) if life.is_alive() => Ok(process::network_of(life.pid())?),
        Some(_) => gateway::within(&process::network_of("self")?, || {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET)?;
            Ok(process::network_of("self")?)
        }),
    }
}

fn move_back((from, to): &(PathBuf, PathBuf)) -> Result<()> {
    // They may be forking meanwhile.
    for _ in 0..100 {
        let left: Vec<_> = processes::in_group(from).into_iter().filter(|&pid| Life::of(pid).is_some()).collect();
        if left.is_empty() {
            break;
        }
        // systemd removes a scope that is empty, and in version 2 most groups around that can hold no process.
        let homes = || to.ancestors().map(|group| group.join("cgroup.procs")).filter(|list| list.exists());
        let put = |pid: Pid| {
            let is_taken = homes().any(|list| fs::write(list, pid.to_string()).is_ok());
            if is_taken { Ok(()) } else { Err(io::Error::other(format!("{} does not take it", to.display()))) }
        };
        left.into_iter().try_for_each(|pid| unless_gone(pid, put(pid)))?;
    }
    Ok(())
}

fn start(handle: &Handle, asked_to_end: Option<&Life>) -> Result<()> {
    let is_ending = || asked_to_end.is_some_and(Life::is_alive);
    handle.look_until(Duration::from_secs(if handle.is_managed() { 2 } else { 10 }), |_| !is_ending())?;
    if is_ending() { handle.restart() } else { handle.start(&process::network_of("self")?).map(drop) }
}
