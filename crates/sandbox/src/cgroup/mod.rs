//! Limits on processor time, memory and processes, by control groups of version 1 or 2.
//!
//! The tool's groups are children of the one that it was started in. A [`Lease`] makes them possible and removes them.
//! The group of a container or a unit is only [borrowed].

mod borrowed;
mod lease;
mod lookup;

pub use borrowed::SavedCgroupValue;
pub use lease::{CgroupLease, reexec_in_systemd_scope};

use anyhow::{Context, Result};
use linux::memory::proc_fd_path;
use linux::process::{self, Pid};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::rc::Rc;

/// Short enough for a limit to feel like a slow processor, and not like pauses.
const PERIOD_US: f64 = 20_000.0;
const MIN_QUOTA_US: f64 = 1000.0;
const CPU_PERIOD: [&str; 2] = ["cpu.cfs_period_us", "cpu.max"];
const CPU_QUOTA: [&str; 2] = ["cpu.cfs_quota_us", "cpu.max"];
const SWAP: [&str; 2] = ["memory.swappiness", "memory.swap.max"];
const PIDS_MAX: [&str; 2] = ["pids.max"; 2];
const MEMORY_LIMIT: [&str; 2] = ["memory.limit_in_bytes", "memory.max"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CgroupController {
    Cpu,
    Memory,
    Pids,
}

impl CgroupController {
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Memory, Self::Pids];

    pub fn name(self) -> &'static str {
        ["cpu", "memory", "pids"][self as usize]
    }
}

/// A group's directory for one controller. In version 2 it is the same for all.
#[derive(Clone, Serialize, Deserialize)]
pub struct CgroupDir {
    controller: CgroupController,
    is_unified: bool,
    path: PathBuf,
}

/// It holds its directories open, and so stays writable from inside a sandbox.
pub struct Cgroup {
    directories: Vec<(CgroupDir, File)>,
    proc: Rc<File>,
    /// By controller, the limit that it has from its owner. No other is looser.
    owner_limits: [Option<f64>; 3],
}

impl Cgroup {
    /// To be called outside the sandbox, with a lease's homes.
    pub fn open(dirs: &[CgroupDir]) -> Result<Self> {
        let directories = dirs.iter().map(|dir| Ok((dir.clone(), File::open(&dir.path)?))).collect::<Result<_>>()?;
        Ok(Self { directories, proc: File::open("/proc")?.into(), owner_limits: [None; 3] })
    }

    /// Makes it, unless it is there.
    pub fn child(&self, name: &str) -> Result<Self> {
        let make = |(dir, parent): &(CgroupDir, File)| {
            let path = proc_fd_path(parent).join(name);
            fs::create_dir_all(&path).with_context(|| format!("cannot make a cgroup in {}", dir.path.display()))?;
            Ok((CgroupDir { path: dir.path.join(name), ..dir.clone() }, File::open(path)?))
        };
        let directories = self.directories.iter().map(make).collect::<Result<_>>()?;
        Ok(Self { directories, proc: self.proc.clone(), owner_limits: [None; 3] })
    }

    /// Its later children are in the group too. 0 is this process.
    pub fn add(&self, pid: Pid) -> Result<()> {
        let add = |(_, directory): &(CgroupDir, File)| {
            fs::write(proc_fd_path(directory).join("cgroup.procs"), pid.to_string())
        };
        self.directories.iter().try_for_each(add).context("cannot move a process into its cgroup")
    }

    /// Adds this process as one that the kernel kills before any other in the group, when memory runs out.
    pub fn join_as_oom_victim(&self) -> Result<()> {
        fs::write(proc_fd_path(&*self.proc).join("self/oom_score_adj"), "1000")?;
        self.add(Pid::from_raw(0))
    }

    /// A controller's file has one name in version 1 and another in version 2.
    fn control_file(&self, controller: CgroupController, names: [&str; 2]) -> io::Result<(PathBuf, usize)> {
        let (dir, directory) =
            self.directories.iter().find(|(dir, _)| dir.controller == controller).ok_or(io::ErrorKind::Unsupported)?;
        let version = usize::from(dir.is_unified);
        Ok((proc_fd_path(directory).join(names[version]), version))
    }

    fn write(&self, controller: CgroupController, names: [&str; 2], values: [String; 2]) -> io::Result<()> {
        let (path, version) = self.control_file(controller, names)?;
        File::options().write(true).open(path)?.write_all(values[version].as_bytes())
    }

    /// The number after `key`.
    fn read(&self, controller: CgroupController, names: [&str; 2], key: &str) -> Result<u64> {
        let text = fs::read_to_string(self.control_file(controller, names)?.0)?;
        let number = text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok());
        number.with_context(|| format!("the kernel does not count {} {key}", controller.name()))
    }

    /// In cores, bytes or processes. Memory that is in use and no longer fits gets a process killed.
    pub fn set_limit(&self, controller: CgroupController, value: Option<f64>) -> Result<()> {
        let value = value.into_iter().chain(self.owner_limits[controller as usize]).reduce(f64::min);
        let or_none = |value: Option<f64>| ["-1", "max"].map(|none| value.map_or(none.into(), |it| format!("{it:.0}")));
        let set = || match controller {
            CgroupController::Pids => {
                Ok(self.write(controller, PIDS_MAX, [0; 2].map(|_| or_none(value)[1].clone()))?)
            }
            CgroupController::Cpu => {
                let period = value.map_or(PERIOD_US, |cores| (MIN_QUOTA_US / cores).ceil().max(PERIOD_US));
                let [quota, unified] = or_none(value.map(|cores| cores * period));
                let both = format!("{unified} {period}");
                self.write(controller, CPU_PERIOD, [period.to_string(), both.clone()])?;
                Ok(self.write(controller, CPU_QUOTA, [quota, both])?)
            }
            CgroupController::Memory => {
                self.disable_swap();
                self.limit_memory(or_none(value))
            }
        };
        set().with_context(|| format!("cannot set the cgroup's {} limit", controller.name()))
    }

    /// Version 1 refuses a limit below what is in use, where version 2 kills. So it is made to kill.
    fn limit_memory(&self, wanted: [String; 2]) -> Result<()> {
        const MAX_KILLS: usize = 1000;
        for _ in 0..MAX_KILLS {
            match self.write(CgroupController::Memory, MEMORY_LIMIT, wanted.clone()) {
                Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
                done => return Ok(done?),
            }
            // With no process left to kill, the rest is held by files.
            if self.read(CgroupController::Memory, ["cgroup.procs"; 2], "").is_err() {
                return self.try_limit_memory(self.memory_in_use()? + (256 << 10));
            }
            process::wait(process::fork(|| i32::from(self.exhaust_memory().is_err()))?)?;
            // The victim's memory is freed as it exits.
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        anyhow::bail!("its processes keep coming back")
    }

    /// Joins the group and takes memory while `goes_on` says so, or until the kernel kills. Returns how much.
    pub fn fill_memory(&self, mut should_continue: impl FnMut(u64) -> bool) -> Result<u64> {
        // In a file it does not make this process the largest, and so the victim.
        let (mut ballast, chunk, mut taken) = (linux::memory::anonymous_file("hoard")?, vec![1; 128 << 10], 0);
        let kills = self.enforcement_count(CgroupController::Memory)?;
        self.add(Pid::from_raw(0))?;
        while should_continue(taken) && self.enforcement_count(CgroupController::Memory)? == kills {
            taken += ballast.write(&chunk).unwrap_or(0) as u64;
        }
        Ok(taken)
    }

    /// Has the kernel kill one process in the group. This one joins it, and leaves a limit behind.
    pub fn exhaust_memory(&self) -> Result<()> {
        // A victim's head start is as large as the limit, and has to outweigh this process.
        const HEADROOM: u64 = 32 << 20;
        self.try_limit_memory(self.memory_in_use()? + HEADROOM)?;
        self.fill_memory(|_| true).map(drop)
    }

    /// In version 1 the limit stays as it is if more is in use. This never waits for a child.
    pub fn try_limit_memory(&self, bytes: u64) -> Result<()> {
        self.disable_swap();
        let bytes =
            self.owner_limits[CgroupController::Memory as usize].map_or(bytes, |ceiling| bytes.min(ceiling as u64));
        match self.write(CgroupController::Memory, MEMORY_LIMIT, [0; 2].map(|_| bytes.to_string())) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
            done => done.context("cannot set the cgroup's memory limit"),
        }
    }

    fn disable_swap(&self) {
        // A kernel that cannot swap lacks the file.
        let _ = self.write(CgroupController::Memory, SWAP, ["0".into(), "0".into()]);
    }

    pub fn memory_in_use(&self) -> Result<u64> {
        self.read(CgroupController::Memory, ["memory.usage_in_bytes", "memory.current"], "")
    }

    /// The kernel's own count of how often it has throttled the group, killed in it, or refused it a process.
    pub fn enforcement_count(&self, controller: CgroupController) -> Result<u64> {
        match controller {
            CgroupController::Cpu => self.read(controller, ["cpu.stat"; 2], "nr_throttled "),
            CgroupController::Memory => self.read(controller, ["memory.oom_control", "memory.events"], "oom_kill "),
            CgroupController::Pids => self.read(controller, ["pids.events"; 2], "max "),
        }
    }
}
