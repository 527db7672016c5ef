//! The group of a container or a unit: limited for a time, and then set back to what its owner gave it.

use super::{CPU_PERIOD, CPU_QUOTA, Cgroup, CgroupController, CgroupDir, MEMORY_LIMIT, PIDS_MAX, SWAP, lookup};
use anyhow::{Context, Result};
use linux::memory::proc_fd_path;
use linux::process::Pid;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What one file of a group held.
#[derive(Serialize, Deserialize)]
pub struct SavedCgroupValue {
    path: PathBuf,
    /// Of the group. A container that starts again gets a new one under the same name.
    inode: u64,
    value: String,
}

impl SavedCgroupValue {
    /// It is no error if the group has gone.
    pub fn restore(&self) -> Result<()> {
        let is_there = || self.path.parent().and_then(|it| it.metadata().ok()).is_some_and(|it| it.ino() == self.inode);
        let write = || File::options().write(true).open(&self.path)?.write_all(self.value.as_bytes());
        match is_there().then(write) {
            Some(Err(error)) if is_there() => {
                Err(error).with_context(|| format!("cannot set {} back to {}", self.path.display(), self.value))
            }
            _ => Ok(()),
        }
    }
}

impl CgroupDir {
    pub fn for_process(pid: Pid, controller: CgroupController) -> Result<Self> {
        lookup::for_process(&pid.to_string(), controller)
    }

    /// This group or the nearest around it whose name is the one that is wanted.
    pub fn find_ancestor(self, is_wanted: impl Fn(&str) -> bool) -> Option<Self> {
        let is_it = |path: &&Path| path.file_name().is_some_and(|name| is_wanted(&name.to_string_lossy()));
        Some(Self { path: self.path.ancestors().find(is_it)?.into(), ..self })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn controller(&self) -> CgroupController {
        self.controller
    }
}

impl Cgroup {
    /// No limit that is put on it will be looser than the one that it has now.
    pub fn borrow(dirs: &[CgroupDir]) -> Result<Self> {
        let mut cgroup = Self::open(dirs)?;
        for CgroupDir { controller, path, .. } in dirs {
            let text = |names| {
                let text = cgroup.control_file(*controller, names).and_then(|(path, _)| fs::read_to_string(path));
                text.with_context(|| format!("the {} controller is not on for {}", controller.name(), path.display()))
            };
            // For none, version 2 has "max", and version 1 has -1 or nearly 2^63.
            let number = |word: Option<&str>| word?.parse::<f64>().ok().filter(|value| (0.0..1e18).contains(value));
            let first = |names| Ok::<_, anyhow::Error>(number(text(names)?.split_whitespace().next()));
            cgroup.owner_limits[*controller as usize] = match controller {
                CgroupController::Cpu => {
                    let period = number(text(CPU_PERIOD)?.split_whitespace().next_back());
                    first(CPU_QUOTA)?.zip(period).map(|(quota, period)| quota / period)
                }
                CgroupController::Memory => first(MEMORY_LIMIT)?,
                CgroupController::Pids => first(PIDS_MAX)?,
            };
        }
        Ok(cgroup)
    }

    pub fn dirs(&self) -> impl Iterator<Item = &CgroupDir> {
        self.directories.iter().map(|(dir, _)| dir)
    }

    /// All that a limit can change, in the order in which to restore it.
    pub fn save_limits(&self) -> Vec<SavedCgroupValue> {
        let read = |(dir, directory): &(CgroupDir, File), names: &[&str; 2]| {
            let name = names[usize::from(dir.is_unified)];
            let value = fs::read_to_string(proc_fd_path(directory).join(name)).ok()?.trim().into();
            Some(SavedCgroupValue { path: dir.path.join(name), inode: directory.metadata().ok()?.ino(), value })
        };
        let files = |controller| match controller {
            CgroupController::Cpu => &[CPU_PERIOD, CPU_QUOTA][..],
            CgroupController::Memory => &[MEMORY_LIMIT, SWAP],
            CgroupController::Pids => &[PIDS_MAX],
        };
        self.directories
            .iter()
            .flat_map(|it| files(it.0.controller).iter().filter_map(|names| read(it, names)))
            .collect()
    }

    pub fn is_removed(&self) -> bool {
        self.directories.iter().any(|(_, directory)| File::open(proc_fd_path(directory).join("cgroup.procs")).is_err())
    }
}
