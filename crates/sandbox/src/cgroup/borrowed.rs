//! The group of a container or a unit: limited for a time, and then set back to what its owner gave it.

use super::{CPU_PERIOD, CPU_QUOTA, Cgroup, Controller, Home, MEMORY_LIMIT, MOST_PROCESSES, SWAP, mounted};
use anyhow::{Context, Result};
use linux::memory::path_of;
use linux::process::Pid;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What one file of a group held.
#[derive(Serialize, Deserialize)]
pub struct Setting {
    path: PathBuf,
    /// Of the group. A container that starts again gets a new one under the same name.
    inode: u64,
    value: String,
}

impl Setting {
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

impl Home {
    pub fn of(pid: Pid, controller: Controller) -> Result<Self> {
        mounted::of(&pid.to_string(), controller)
    }

    /// This group or the nearest around it whose name is the one that is wanted.
    pub fn up_to(self, is_wanted: impl Fn(&str) -> bool) -> Option<Self> {
        let is_it = |path: &&Path| path.file_name().is_some_and(|name| is_wanted(&name.to_string_lossy()));
        Some(Self { path: self.path.ancestors().find(is_it)?.into(), ..self })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn controller(&self) -> Controller {
        self.controller
    }
}

impl Cgroup {
    /// No limit that is put on it will be looser than the one that it has now.
    pub fn borrow(homes: &[Home]) -> Result<Self> {
        let mut cgroup = Self::open(homes)?;
        for Home { controller, path, .. } in homes {
            let text = |names| {
                let text = cgroup.file(*controller, names).and_then(|(path, _)| fs::read_to_string(path));
                text.with_context(|| format!("the {} controller is not on for {}", controller.name(), path.display()))
            };
            // For none, version 2 has "max", and version 1 has -1 or nearly 2^63.
            let number = |word: Option<&str>| word?.parse::<f64>().ok().filter(|value| (0.0..1e18).contains(value));
            let first = |names| Ok::<_, anyhow::Error>(number(text(names)?.split_whitespace().next()));
            cgroup.ceilings[*controller as usize] = match controller {
                Controller::Cpu => {
                    let period = number(text(CPU_PERIOD)?.split_whitespace().next_back());
                    first(CPU_QUOTA)?.zip(period).map(|(quota, period)| quota / period)
                }
                Controller::Memory => first(MEMORY_LIMIT)?,
                Controller::Pids => first(MOST_PROCESSES)?,
            };
        }
        Ok(cgroup)
    }

    pub fn homes(&self) -> impl Iterator<Item = &Home> {
        self.directories.iter().map(|(home, _)| home)
    }

    /// All that a limit can change, in the order in which to restore it.
    pub fn settings(&self) -> Vec<Setting> {
        let read = |(home, directory): &(Home, File), names: &[&str; 2]| {
            let name = names[usize::from(home.is_unified)];
            let value = fs::read_to_string(path_of(directory).join(name)).ok()?.trim().into();
            Some(Setting { path: home.path.join(name), inode: directory.metadata().ok()?.ino(), value })
        };
        let files = |controller| match controller {
            Controller::Cpu => &[CPU_PERIOD, CPU_QUOTA][..],
            Controller::Memory => &[MEMORY_LIMIT, SWAP],
            Controller::Pids => &[MOST_PROCESSES],
        };
        self.directories
            .iter()
            .flat_map(|it| files(it.0.controller).iter().filter_map(|names| read(it, names)))
            .collect()
    }

    pub fn is_gone(&self) -> bool {
        self.directories.iter().any(|(_, directory)| File::open(path_of(directory).join("cgroup.procs")).is_err())
    }
}
