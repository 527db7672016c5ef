//! The tool's own control group. The kernel does not remove one by itself, so a janitor outlives the tool to do it.

use super::{CgroupController, CgroupDir, lookup};
use crate::SetupError;
use anyhow::{Context, Result, ensure};
use linux::cleanup::CleanupProcess;
use linux::process::Pid;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, UNIX_EPOCH};

const PREFIX: &str = "faultload-";
/// In version 2 a group with limits for its children can have no processes, so the tool's move here.
const TOOL_GROUP: &str = ".tool";
const IN_SCOPE_VARIABLE: &str = "FAULTLOAD_HAS_SCOPE";

/// Dropping it waits until the groups are gone, which is when all of this process's forks are.
pub struct CgroupLease {
    pub dirs: Vec<CgroupDir>,
    cleanup_process: CleanupProcess,
    /// They tell this run's groups from those that a killed janitor has left.
    locks: Vec<File>,
}

fn scope_command() -> Vec<&'static str> {
    let user = (!nix::unistd::geteuid().is_root()).then_some("--user");
    ["systemd-run"].into_iter().chain(user).chain(["--scope", "--quiet", "-p", "Delegate=yes"]).collect()
}

/// If the groups cannot be had here but systemd would delegate them, starts this command again in a scope of its own.
pub fn reexec_in_systemd_scope(controllers: &[CgroupController]) {
    let is_unified = controllers.iter().any(|&it| lookup::for_self(it).is_ok_and(|dir| dir.is_unified));
    if !is_unified || std::env::var_os(IN_SCOPE_VARIABLE).is_some() || CgroupLease::acquire(controllers).is_ok() {
        return;
    }
    let in_scope = || {
        let (words, mut command) = (scope_command(), Command::new("systemd-run"));
        command.args(&words[1..]).env(IN_SCOPE_VARIABLE, "1");
        command
    };
    let works = in_scope().arg("true").stdin(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|it| it.success());
    if let Some(program) = std::env::current_exe().ok().filter(|_| works) {
        // If this fails, so does the lease, which says what to do.
        let _ = in_scope().arg(program).args(std::env::args_os().skip(1)).exec();
    }
}

fn read_words(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap_or_default().split_whitespace().map(String::from).collect()
}

fn move_processes(from: &Path, to: &Path) -> io::Result<()> {
    read_words(&from.join("cgroup.procs")).iter().try_for_each(|pid| fs::write(to.join("cgroup.procs"), pid))
}

/// Fails while a process is in the group or below it.
fn remove(group: &Path) -> io::Result<()> {
    let children = fs::read_dir(group)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    children.for_each(|child| drop(remove(&child)));
    fs::remove_dir(group)
}

/// `borrowed` are the controllers that the parent did not hand to its children before.
fn release_groups(dirs: &[CgroupDir], borrowed: &[CgroupController]) {
    let start = Instant::now();
    for CgroupDir { path, is_unified, .. } in dirs {
        while path.exists() && remove(path).is_err() && start.elapsed() < Duration::from_secs(60) {
            if let Some(parent) = path.parent().filter(|_| *is_unified && path.join(TOOL_GROUP).exists()) {
                for (group, controller) in
                    [&**path, parent].into_iter().flat_map(|it| borrowed.iter().map(move |c| (it, c)))
                {
                    let _ = fs::write(group.join("cgroup.subtree_control"), format!("-{}", controller.name()));
                }
                let _ = move_processes(&path.join(TOOL_GROUP), parent);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    for (dir, parent) in dirs.iter().filter_map(|dir| Some((dir, dir.path.parent()?))) {
        if borrowed.contains(&dir.controller) {
            // The kernel refuses if another run has come to rely on it.
            let _ = fs::write(parent.join("cgroup.subtree_control"), format!("-{}", dir.controller.name()));
        }
    }
}

fn remove_abandoned(parent: &Path) {
    let is_ours = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(PREFIX);
    for group in fs::read_dir(parent).into_iter().flatten().flatten().filter(is_ours).map(|entry| entry.path()) {
        if File::open(&group).is_ok_and(|directory| directory.try_lock().is_ok()) {
            let _ = remove(&group);
        }
    }
}

impl CgroupLease {
    /// The caller must have one thread. The error is a [`SetupError`].
    pub fn acquire(controllers: &[CgroupController]) -> Result<Self> {
        Self::try_acquire(controllers).map_err(|error| {
            let is_unified = controllers.iter().all(|&it| lookup::for_self(it).is_ok_and(|dir| dir.is_unified));
            let fix = if is_unified {
                format!("run it as root or under `{}`", scope_command().join(" "))
            } else {
                "run it as root, with /sys/fs/cgroup writable".into()
            };
            SetupError { cause: format!("{error:#}"), fix }.into()
        })
    }

    fn try_acquire(controllers: &[CgroupController]) -> Result<Self> {
        let name = format!("{PREFIX}{}-{:x}", std::process::id(), UNIX_EPOCH.elapsed()?.subsec_nanos());
        let parents = controllers.iter().map(|&controller| lookup::for_self(controller)).collect::<Result<Vec<_>>>()?;
        let is_borrowed = |it: &&CgroupDir| {
            it.is_unified && !read_words(&it.path.join("cgroup.subtree_control")).contains(&it.controller.name().into())
        };
        let borrowed: Vec<_> = parents.iter().filter(is_borrowed).map(|parent| parent.controller).collect();
        let dirs: Vec<_> = parents.iter().map(|it| CgroupDir { path: it.path.join(&name), ..it.clone() }).collect();
        let cleanup_process = CleanupProcess::start(c"cgroup-janitor", || release_groups(&dirs, &borrowed))?;
        let mut lease = Self { dirs: dirs.clone(), cleanup_process, locks: Vec::new() };
        for (parent, dir) in parents.iter().zip(&dirs) {
            let (controller, place) = (dir.controller.name(), parent.path.display());
            lease.set_up(&parent.path, dir).with_context(|| format!("cannot make a {controller} cgroup in {place}"))?;
        }
        Ok(lease)
    }

    fn set_up(&mut self, parent: &Path, CgroupDir { controller, is_unified, path }: &CgroupDir) -> Result<()> {
        if !path.exists() {
            // Another run must not take the new group for an abandoned one before it is locked.
            let turn = File::open(parent)?;
            turn.lock()?;
            remove_abandoned(parent);
            fs::create_dir(path)?;
            self.locks.push(File::open(path).and_then(|directory| directory.lock().map(|()| directory))?);
        }
        if !is_unified {
            return Ok(());
        }
        ensure!(
            read_words(&parent.join("cgroup.controllers")).contains(&controller.name().into()),
            "it is not delegated"
        );
        // Only the machine's root group has no type, and may have both processes and limited children.
        if parent.join("cgroup.type").exists() {
            let is_ours =
                |pid: &String| [Pid::this(), self.cleanup_process.pid].iter().any(|own| own.to_string() == *pid);
            ensure!(read_words(&parent.join("cgroup.procs")).iter().all(is_ours), "other processes are in that group");
            fs::create_dir_all(path.join(TOOL_GROUP))?;
            move_processes(parent, &path.join(TOOL_GROUP))?;
        }
        let enable = |group: &Path| fs::write(group.join("cgroup.subtree_control"), format!("+{}", controller.name()));
        Ok(enable(parent).and_then(|()| enable(path))?)
    }
}

impl Drop for CgroupLease {
    fn drop(&mut self) {
        let _ = self.cleanup_process.finish();
    }
}
