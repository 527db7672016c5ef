//! Limits on processor time, memory and processes, through cgroups of version 1 or 2.
//!
//! faultload's cgroups are children of the one that it was started in. A [`CgroupLease`] makes them and removes them.
//! The cgroup of a container or a unit is only [borrowed](Cgroup::borrow).

mod borrowed;
mod lease;
mod lookup;
mod throttling;

pub use borrowed::SavedCgroupValue;
pub use lease::{CgroupLease, reexec_in_systemd_scope};
pub use throttling::OwnCpuLimit;

use anyhow::{Context, Result};
use linux::memory::proc_fd_path;
use linux::process::{self, Pid};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::rc::Rc;

/// The period of a processor limit in microseconds. It is short enough to feel like a slow processor, and not like
/// pauses.
const PERIOD_US: f64 = 20_000.0;
const MIN_QUOTA_US: f64 = 1000.0;
const CPU_PERIOD: CgroupFileNameByVersion = CgroupFileNameByVersion { v1: "cpu.cfs_period_us", v2: "cpu.max" };
const CPU_QUOTA: CgroupFileNameByVersion = CgroupFileNameByVersion { v1: "cpu.cfs_quota_us", v2: "cpu.max" };
const CPU_STAT: CgroupFileNameByVersion = CgroupFileNameByVersion { v1: "cpu.stat", v2: "cpu.stat" };
const SWAP: CgroupFileNameByVersion = CgroupFileNameByVersion { v1: "memory.swappiness", v2: "memory.swap.max" };
const MEMORY_LIMIT: CgroupFileNameByVersion = CgroupFileNameByVersion { v1: "memory.limit_in_bytes", v2: "memory.max" };
const MEMORY_USAGE: CgroupFileNameByVersion =
    CgroupFileNameByVersion { v1: "memory.usage_in_bytes", v2: "memory.current" };
const MEMORY_EVENTS: CgroupFileNameByVersion =
    CgroupFileNameByVersion { v1: "memory.oom_control", v2: "memory.events" };
const PIDS_MAX: CgroupFileNameByVersion = CgroupFileNameByVersion { v1: "pids.max", v2: "pids.max" };
const PIDS_EVENTS: CgroupFileNameByVersion = CgroupFileNameByVersion { v1: "pids.events", v2: "pids.events" };
const PROCESS_LIST: CgroupFileNameByVersion = CgroupFileNameByVersion { v1: "cgroup.procs", v2: "cgroup.procs" };

/// A file in a cgroup's directory, with its name in each version of cgroups.
#[derive(Clone, Copy)]
struct CgroupFileNameByVersion {
    v1: &'static str,
    v2: &'static str,
}

impl CgroupFileNameByVersion {
    fn name_in(self, dir: &CgroupDir) -> &'static str {
        if dir.is_unified { self.v2 } else { self.v1 }
    }
}

/// A cgroup controller whose resource faults can limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CgroupController {
    Cpu,
    Memory,
    Pids,
}

impl CgroupController {
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Memory, Self::Pids];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Pids => "pids",
        }
    }
}

/// A cgroup's directory for one controller. In cgroup v2 all controllers share one directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct CgroupDir {
    controller: CgroupController,
    /// Whether the directory is in the hierarchy of cgroup v2.
    is_unified: bool,
    path: PathBuf,
}

/// The tightest memory limit on this process's cgroup and those above it, in bytes, if one can be read.
pub fn own_memory_limit() -> Option<u64> {
    let own = lookup::for_self(CgroupController::Memory).ok()?;
    let file = if own.is_unified { "memory.max" } else { "memory.limit_in_bytes" };
    own.path.ancestors().filter_map(|group| fs::read_to_string(group.join(file)).ok()?.trim().parse().ok()).min()
}

/// An open cgroup. It holds its directories open, and so stays writable from inside a sandbox.
pub struct Cgroup {
    directories: Vec<(CgroupDir, File)>,
    proc: Rc<File>,
    /// The limits that the owner of a borrowed cgroup has set. No fault's limit is looser than these.
    owner_limits: BTreeMap<CgroupController, f64>,
}

impl Cgroup {
    /// Opens a cgroup by its directories, such as those of a [`CgroupLease`]. This must be done outside the sandbox.
    pub fn open(dirs: &[CgroupDir]) -> Result<Self> {
        let directories = dirs.iter().map(|dir| Ok((dir.clone(), File::open(&dir.path)?))).collect::<Result<_>>()?;
        Ok(Self { directories, proc: File::open("/proc")?.into(), owner_limits: BTreeMap::new() })
    }

    /// Opens the child group with this name, after making it if necessary.
    pub fn child(&self, name: &str) -> Result<Self> {
        let make = |(dir, parent): &(CgroupDir, File)| {
            let path = proc_fd_path(parent).join(name);
            fs::create_dir_all(&path).with_context(|| format!("cannot make a cgroup in {}", dir.path.display()))?;
            Ok((CgroupDir { path: dir.path.join(name), ..dir.clone() }, File::open(path)?))
        };
        let directories = self.directories.iter().map(make).collect::<Result<_>>()?;
        Ok(Self { directories, proc: self.proc.clone(), owner_limits: BTreeMap::new() })
    }

    /// Moves a process into the cgroup, where its later children will be too. A `pid` of 0 means the calling process.
    pub fn add(&self, pid: Pid) -> Result<()> {
        let add = |(_, directory): &(CgroupDir, File)| {
            fs::write(proc_fd_path(directory).join("cgroup.procs"), pid.to_string())
        };
        self.directories.iter().try_for_each(add).context("cannot move a process into its cgroup")
    }

    /// Moves the calling process into the cgroup, as the first that the OOM killer is to pick there.
    pub fn join_as_oom_victim(&self) -> Result<()> {
        fs::write(proc_fd_path(&*self.proc).join("self/oom_score_adj"), "1000")?;
        self.add(Pid::from_raw(0))
    }

    fn directory(&self, controller: CgroupController) -> io::Result<&(CgroupDir, File)> {
        self.directories.iter().find(|(dir, _)| dir.controller == controller).ok_or(io::ErrorKind::Unsupported.into())
    }

    fn control_file(&self, controller: CgroupController, file: CgroupFileNameByVersion) -> io::Result<PathBuf> {
        let (dir, directory) = self.directory(controller)?;
        Ok(proc_fd_path(directory).join(file.name_in(dir)))
    }

    /// Writes a control file, with the value for whichever version of cgroups has the controller.
    fn write(
        &self,
        controller: CgroupController,
        file: CgroupFileNameByVersion,
        [v1, v2]: [String; 2],
    ) -> io::Result<()> {
        let (dir, _) = self.directory(controller)?;
        let value = if dir.is_unified { v2 } else { v1 };
        File::options().write(true).open(self.control_file(controller, file)?)?.write_all(value.as_bytes())
    }

    /// Reads the number that follows `key` at the start of a line in a control file.
    fn read(&self, controller: CgroupController, file: CgroupFileNameByVersion, key: &str) -> Result<u64> {
        let text = fs::read_to_string(self.control_file(controller, file)?)?;
        let number = text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok());
        number.with_context(|| format!("the kernel does not count {} {key}", controller.name()))
    }

    /// Sets a limit in cores, bytes or processes, or lifts it if `value` is `None`. If the memory in use no longer
    /// fits, a process is killed.
    pub fn set_limit(&self, controller: CgroupController, value: Option<f64>) -> Result<()> {
        let value = value.into_iter().chain(self.owner_limits.get(&controller).copied()).reduce(f64::min);
        let spellings =
            |value: Option<f64>| ["-1", "max"].map(|none| value.map_or(none.into(), |value| format!("{value:.0}")));
        let set = || match controller {
            CgroupController::Pids => {
                // Both versions take the spelling of version 2.
                let [_, count] = spellings(value);
                Ok(self.write(controller, PIDS_MAX, [count.clone(), count])?)
            }
            CgroupController::Cpu => {
                let period = value.map_or(PERIOD_US, |cores| (MIN_QUOTA_US / cores).ceil().max(PERIOD_US));
                let [quota, unified] = spellings(value.map(|cores| cores * period));
                let both = format!("{unified} {period}");
                self.write(controller, CPU_PERIOD, [period.to_string(), both.clone()])?;
                Ok(self.write(controller, CPU_QUOTA, [quota, both])?)
            }
            CgroupController::Memory => {
                self.disable_swap()?;
                self.limit_memory(spellings(value))
            }
        };
        set().with_context(|| format!("cannot set the cgroup's {} limit", controller.name()))
    }

    /// Sets the memory limit. Where version 2 kills processes until they fit, version 1 refuses the limit, so there
    /// this makes the OOM killer act.
    fn limit_memory(&self, wanted: [String; 2]) -> Result<()> {
        const MAX_KILLS: usize = 1000;
        for _ in 0..MAX_KILLS {
            match self.write(CgroupController::Memory, MEMORY_LIMIT, wanted.clone()) {
                Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
                done => return Ok(done?),
            }
            // With no process left to kill, the rest is held by files.
            if self.read(CgroupController::Memory, PROCESS_LIST, "").is_err() {
                return self.try_limit_memory(self.memory_in_use()? + (256 << 10));
            }
            process::wait(process::fork(|| i32::from(self.exhaust_memory().is_err()))?)?;
            // The victim's memory is freed as it exits.
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        anyhow::bail!("its processes keep coming back")
    }

    /// Joins the cgroup and takes memory until `should_continue` says no or the OOM killer ends a process. Returns the
    /// number of bytes taken.
    pub fn fill_memory(&self, mut should_continue: impl FnMut(u64) -> bool) -> Result<u64> {
        // Memory in a file does not make this process the largest, and so the OOM killer's victim.
        let mut ballast = linux::memory::anonymous_file("hoard")?;
        let chunk = vec![1; 128 << 10];
        let mut taken = 0;
        let kills = self.enforcement_count(CgroupController::Memory)?;
        self.add(Pid::from_raw(0))?;
        while should_continue(taken) && self.enforcement_count(CgroupController::Memory)? == kills {
            // A write may fail for lack of memory just before the kill.
            taken += ballast.write(&chunk).unwrap_or(0) as u64;
        }
        Ok(taken)
    }

    /// Makes the OOM killer end one process in the cgroup. The calling process joins the group, and leaves a memory
    /// limit on it.
    pub fn exhaust_memory(&self) -> Result<()> {
        // A victim's `oom_score_adj` counts for as much memory as the limit, and has to outweigh this process.
        const HEADROOM: u64 = 32 << 20;
        self.try_limit_memory(self.memory_in_use()? + HEADROOM)?;
        self.fill_memory(|_| true).map(drop)
    }

    /// Sets the memory limit without forking or waiting. In cgroup v1, the limit stays as it is if more than `bytes` is
    /// in use.
    pub fn try_limit_memory(&self, bytes: u64) -> Result<()> {
        self.disable_swap()?;
        let bytes =
            self.owner_limits.get(&CgroupController::Memory).map_or(bytes, |&ceiling| bytes.min(ceiling as u64));
        match self.write(CgroupController::Memory, MEMORY_LIMIT, [bytes.to_string(), bytes.to_string()]) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
            done => done.context("cannot set the cgroup's memory limit"),
        }
    }

    /// Keeps the cgroup's processes from escaping a memory limit by swapping.
    fn disable_swap(&self) -> Result<()> {
        match self.write(CgroupController::Memory, SWAP, ["0".into(), "0".into()]) {
            // A kernel that cannot swap lacks the file.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            done => done.context("cannot turn off the cgroup's swapping"),
        }
    }

    pub fn memory_in_use(&self) -> Result<u64> {
        self.read(CgroupController::Memory, MEMORY_USAGE, "")
    }

    /// Returns the kernel's count of how often it has throttled the cgroup, killed a process in it, or refused it a new
    /// one.
    pub fn enforcement_count(&self, controller: CgroupController) -> Result<u64> {
        match controller {
            CgroupController::Cpu => self.read(controller, CPU_STAT, "nr_throttled "),
            CgroupController::Memory => self.read(controller, MEMORY_EVENTS, "oom_kill "),
            CgroupController::Pids => self.read(controller, PIDS_EVENTS, "max "),
        }
    }
}
