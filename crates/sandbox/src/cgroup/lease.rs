//! The cgroup that faultload makes for itself. The kernel does not remove a cgroup, so a cleanup process outlives
//! faultload to do it.

use super::{CgroupController, CgroupDir, lookup};
use crate::doctor::MissingPrerequisiteError;
use anyhow::{Context, Result, ensure};
use linux::cleanup::CleanupProcess;
use linux::directory_lock::DirectoryLock;
use linux::process::Pid;
use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, UNIX_EPOCH};

const PREFIX: &str = "faultload-";
/// The child group that faultload's own processes move to. In cgroup v2, a group that limits its children can hold no
/// processes.
const TOOL_GROUP: &str = ".tool";
const IN_SCOPE_VARIABLE: &str = "FAULTLOAD_HAS_SCOPE";

/// The cgroups that one run owns. Dropping it waits until they are removed, which is when all forks of this process
/// have ended.
pub struct CgroupLease {
    pub dirs: Vec<CgroupDir>,
    cleanup_process: CleanupProcess,
    /// The file locks that tell this run's groups from those that a killed cleanup process has left behind.
    locks: Vec<DirectoryLock>,
}

fn scope_command() -> Vec<&'static str> {
    let user = (!nix::unistd::geteuid().is_root()).then_some("--user");
    ["systemd-run"].into_iter().chain(user).chain(["--scope", "--quiet", "-p", "Delegate=yes"]).collect()
}

/// Starts this command again in a systemd scope of its own, if the controllers cannot be used here but systemd would
/// delegate them. Otherwise it returns.
pub fn reexec_in_systemd_scope(controllers: &[CgroupController]) {
    let is_unified = controllers.iter().any(|&controller| lookup::for_self(controller).is_ok_and(|dir| dir.is_unified));
    if !is_unified || std::env::var_os(IN_SCOPE_VARIABLE).is_some() || CgroupLease::acquire(controllers).is_ok() {
        return;
    }
    let in_scope = || {
        let words = scope_command();
        let mut command = Command::new("systemd-run");
        command.args(&words[1..]).env(IN_SCOPE_VARIABLE, "1");
        command
    };
    let works =
        in_scope().arg("true").stdin(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|status| status.success());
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

/// Removes a cgroup and those below it, which fails while any of them holds a process.
fn remove(group: &Path) -> io::Result<()> {
    let children = fs::read_dir(group)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    for child in children {
        // If a child stays, removing its parent fails too.
        let _ = remove(&child);
    }
    fs::remove_dir(group)
}

/// Removes a run's cgroups, trying for up to a minute. `borrowed` are the controllers that the run had to enable in the
/// parent group, which are disabled again.
fn release_groups(dirs: &[CgroupDir], borrowed: &[CgroupController]) {
    let start = Instant::now();
    for CgroupDir { path, is_unified, .. } in dirs {
        while path.exists() && remove(path).is_err() && start.elapsed() < Duration::from_secs(60) {
            if let Some(parent) = path.parent().filter(|_| *is_unified && path.join(TOOL_GROUP).exists()) {
                // The parent accepts processes only once its controllers are off. The loop retries what fails.
                for group in [&**path, parent] {
                    for controller in borrowed {
                        let _ = fs::write(group.join("cgroup.subtree_control"), format!("-{}", controller.name()));
                    }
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

/// Removes the cgroups of earlier runs that nobody holds a lock on.
fn remove_abandoned(parent: &Path) {
    let is_ours = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(PREFIX);
    for group in fs::read_dir(parent).into_iter().flatten().flatten().filter(is_ours).map(|entry| entry.path()) {
        if DirectoryLock::try_acquire(&group).is_ok() {
            // A group that still holds a process is left for a later run.
            let _ = remove(&group);
        }
    }
}

impl CgroupLease {
    /// Makes a cgroup with these controllers below the caller's own. The caller must have one thread. The error is a
    /// [`MissingPrerequisiteError`].
    pub fn acquire(controllers: &[CgroupController]) -> Result<Self> {
        Self::try_acquire(controllers).map_err(|error| {
            let is_unified =
                controllers.iter().all(|&controller| lookup::for_self(controller).is_ok_and(|dir| dir.is_unified));
            let fix = if is_unified {
                format!("run it as root or under `{}`", scope_command().join(" "))
            } else {
                "run it as root, with /sys/fs/cgroup writable".into()
            };
            MissingPrerequisiteError { cause: format!("{error:#}"), fix }.into()
        })
    }

    fn try_acquire(controllers: &[CgroupController]) -> Result<Self> {
        let name = format!("{PREFIX}{}-{:x}", std::process::id(), UNIX_EPOCH.elapsed()?.subsec_nanos());
        let parents = controllers.iter().map(|&controller| lookup::for_self(controller)).collect::<Result<Vec<_>>>()?;
        let is_borrowed = |parent: &&CgroupDir| {
            parent.is_unified
                && !read_words(&parent.path.join("cgroup.subtree_control")).contains(&parent.controller.name().into())
        };
        let borrowed: Vec<_> = parents.iter().filter(is_borrowed).map(|parent| parent.controller).collect();
        let dirs: Vec<_> =
            parents.iter().map(|parent| CgroupDir { path: parent.path.join(&name), ..parent.clone() }).collect();
        let cleanup_process = CleanupProcess::start(c"cgroup-janitor", || release_groups(&dirs, &borrowed))?;
        let mut lease = Self { dirs: dirs.clone(), cleanup_process, locks: Vec::new() };
        for (parent, dir) in parents.iter().zip(&dirs) {
            let controller = dir.controller.name();
            let location = parent.path.display();
            lease
                .set_up(&parent.path, dir)
                .with_context(|| format!("cannot make a {controller} cgroup in {location}"))?;
        }
        Ok(lease)
    }

    fn set_up(&mut self, parent: &Path, CgroupDir { controller, is_unified, path }: &CgroupDir) -> Result<()> {
        if !path.exists() {
            // Another run must not take the new group for an abandoned one before it is locked.
            let _turn = DirectoryLock::acquire(parent)?;
            remove_abandoned(parent);
            fs::create_dir(path)?;
            self.locks.push(DirectoryLock::acquire(path)?);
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
        // The next run removes any group that is left.
        let _ = self.cleanup_process.finish();
    }
}
