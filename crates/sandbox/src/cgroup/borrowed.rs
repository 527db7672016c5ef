//! The cgroup of a container or a systemd unit, which is limited for a while and then set back to what its owner gave
//! it.

use super::{
    CPU_PERIOD, CPU_QUOTA, Cgroup, CgroupController, CgroupDir, CgroupFileNameByVersion, MEMORY_LIMIT, PIDS_MAX, SWAP,
    lookup,
};
use anyhow::{Context, Result};
use linux::memory::proc_fd_path;
use linux::process::Pid;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The value that a cgroup's control file had before a fault changed it.
#[derive(Serialize, Deserialize)]
pub struct SavedCgroupValue {
    path: PathBuf,
    /// The inode number of the cgroup's directory. A restarted container gets a new cgroup with the same name.
    inode: u64,
    value: String,
}

impl SavedCgroupValue {
    /// Writes the value back. It is no error if the cgroup is gone.
    pub fn restore(&self) -> Result<()> {
        let is_there = || self.path.parent().is_some_and(|dir| dir.metadata().is_ok_and(|dir| dir.ino() == self.inode));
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
    /// Finds the cgroup that a process is in for a controller.
    pub fn for_process(pid: Pid, controller: CgroupController) -> Result<Self> {
        lookup::for_process(&pid.to_string(), controller)
    }

    /// Finds the nearest cgroup whose name `is_wanted`, starting with this one and going up.
    pub fn find_ancestor(self, is_wanted: impl Fn(&str) -> bool) -> Option<Self> {
        let has_wanted_name = |path: &&Path| path.file_name().is_some_and(|name| is_wanted(&name.to_string_lossy()));
        Some(Self { path: self.path.ancestors().find(has_wanted_name)?.into(), ..self })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn controller(&self) -> CgroupController {
        self.controller
    }
}

impl Cgroup {
    /// Opens a cgroup that somebody else owns. No limit that is set on it will be looser than the one that it has now.
    pub fn borrow(dirs: &[CgroupDir]) -> Result<Self> {
        let mut cgroup = Self::open(dirs)?;
        for CgroupDir { controller, path, .. } in dirs {
            let text = |file| {
                let text = cgroup.control_file(*controller, file).and_then(fs::read_to_string);
                text.with_context(|| format!("the {} controller is not on for {}", controller.name(), path.display()))
            };
            // For no limit, version 2 has "max", and version 1 has -1 or nearly 2^63.
            let number = |word: Option<&str>| word?.parse::<f64>().ok().filter(|value| (0.0..1e18).contains(value));
            let first = |file| Ok::<_, anyhow::Error>(number(text(file)?.split_whitespace().next()));
            let limit = match controller {
                CgroupController::Cpu => {
                    let period = number(text(CPU_PERIOD)?.split_whitespace().next_back());
                    first(CPU_QUOTA)?.zip(period).map(|(quota, period)| quota / period)
                }
                CgroupController::Memory => first(MEMORY_LIMIT)?,
                CgroupController::Pids => first(PIDS_MAX)?,
            };
            cgroup.owner_limits.extend(limit.map(|limit| (*controller, limit)));
        }
        Ok(cgroup)
    }

    pub fn dirs(&self) -> impl Iterator<Item = &CgroupDir> {
        self.directories.iter().map(|(dir, _)| dir)
    }

    /// Reads every control file that setting a limit can change, in the order in which to restore them.
    pub fn save_limits(&self) -> Vec<SavedCgroupValue> {
        let read = |(dir, directory): &(CgroupDir, File), file: &CgroupFileNameByVersion| {
            let name = file.name_in(dir);
            // A kernel that cannot swap lacks the file for that.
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
            .flat_map(|entry| files(entry.0.controller).iter().filter_map(|file| read(entry, file)))
            .collect()
    }

    /// Whether the cgroup's owner has removed it.
    pub fn is_removed(&self) -> bool {
        self.directories.iter().any(|(_, directory)| File::open(proc_fd_path(directory).join("cgroup.procs")).is_err())
    }
}
