//! The limits that faults have put on a node. Of several on one resource, the tightest holds.

use super::processes::NodeProcesses;
use anyhow::{Context, Result};
use bytesize::ByteSize;
use libc::RLIMIT_NOFILE;
use linux::privileges::{get_limits, set_soft_limit};
use linux::process::Pid;
use rustc_hash::FxHashMap;
use sandbox::cgroup::{Cgroup, CgroupController};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LimitedResource {
    /// In cores, bytes or processes.
    #[serde(rename = "Of")]
    Cgroup(CgroupController),
    OpenFiles,
    /// Bytes a second. This one is the disk's to keep.
    Transfer,
}

impl LimitedResource {
    pub fn describe(self, value: f64) -> String {
        match self {
            Self::Cgroup(CgroupController::Cpu) => format!("{}% of a core", (1e3 * value).round() / 10.0),
            Self::Cgroup(CgroupController::Memory) => ByteSize(value as u64).to_string(),
            Self::Cgroup(CgroupController::Pids) => format!("{value:.0} processes and threads"),
            Self::OpenFiles => format!("{value:.0} open files"),
            Self::Transfer => format!("{} a second", ByteSize(value as u64)),
        }
    }
}

pub struct NodeLimits {
    cgroup: Option<Cgroup>,
    /// By their firing, each with the kernel's counter when it began.
    active: FxHashMap<u64, (LimitedResource, f64, u64)>,
    /// The limit on open files that each process had before.
    original_open_files: FxHashMap<Pid, u64>,
    /// Those of them that the processes have set themselves while they were limited.
    raised_open_files: FxHashMap<Pid, u64>,
    /// By controller, how often it was enforced in all of the node's groups so far, and the present one's last reading.
    enforcement_counts: [(u64, Option<u64>); 3],
}

impl NodeLimits {
    pub fn new(cgroup: Option<Cgroup>) -> Self {
        let (active, own_open_files, raises, counts) = Default::default();
        Self {
            cgroup,
            active,
            original_open_files: own_open_files,
            raised_open_files: raises,
            enforcement_counts: counts,
        }
    }

    pub fn cgroup(&self) -> Result<&Cgroup> {
        self.cgroup.as_ref().context("it is down, or has no cgroup as the file has no such fault for it")
    }

    pub fn has_any(&self, is_meant: impl Fn(LimitedResource) -> bool) -> bool {
        self.active.values().any(|it| is_meant(it.0))
    }

    /// A group that has gone with its container keeps its last reading.
    fn update_enforcement_count(&mut self, controller: CgroupController) -> u64 {
        let (total, last) = &mut self.enforcement_counts[controller as usize];
        if let Some(now) = self.cgroup.as_ref().and_then(|cgroup| cgroup.enforcement_count(controller).ok()) {
            *total += now.saturating_sub(last.replace(now).unwrap_or(now));
        }
        *total
    }

    /// For a node whose group lasts only as long as it runs. `was_oom_killed` asks its manager, once the group is read.
    pub fn detach_cgroup(&mut self, was_oom_killed: impl FnOnce() -> bool) {
        let before = self.enforcement_counts[CgroupController::Memory as usize].0;
        let [_, kills, _] = CgroupController::ALL.map(|controller| self.update_enforcement_count(controller));
        self.cgroup = None;
        self.enforcement_counts[CgroupController::Memory as usize].0 += u64::from(was_oom_killed() && kills == before);
        self.enforcement_counts.iter_mut().for_each(|(_, last)| *last = None);
        self.original_open_files.clear();
        self.raised_open_files.clear();
    }

    /// Such a node has started, and gets the limits that are in force.
    pub fn attach_cgroup(&mut self, cgroup: Option<Cgroup>, members: &NodeProcesses) -> Result<()> {
        self.cgroup = cgroup;
        for controller in CgroupController::ALL {
            if self.tightest(LimitedResource::Cgroup(controller)).is_some() {
                self.update_enforcement_count(controller);
                self.enforce(controller)?;
            }
        }
        self.tightest(LimitedResource::OpenFiles).map_or(Ok(()), |_| self.limit_open_files(None, Some(members)))
    }

    fn enforce(&self, controller: CgroupController) -> Result<()> {
        let Some(cgroup) = &self.cgroup else { return Ok(()) };
        // A limit may end a container, whose group then goes too.
        let done = cgroup.set_limit(controller, self.tightest(LimitedResource::Cgroup(controller)));
        if cgroup.is_removed() { Ok(()) } else { done }
    }

    fn tightest(&self, resource: LimitedResource) -> Option<f64> {
        self.active.values().filter(|it| it.0 == resource).map(|it| it.1).reduce(f64::min)
    }

    /// Puts this process under them, as the first of the node.
    pub fn apply_to_self(&self) -> Result<()> {
        self.cgroup.as_ref().map(Cgroup::join_as_oom_victim).transpose()?;
        let open_files = self.tightest(LimitedResource::OpenFiles);
        Ok(open_files.map_or(Ok(()), |count| set_soft_limit(Pid::from_raw(0), RLIMIT_NOFILE, count as u64))?)
    }

    /// Sets a firing's limit or, with `None`, lifts it and gives the kernel's count of how often it was met.
    pub fn update(
        &mut self,
        firing: u64,
        resource: LimitedResource,
        value: Option<f64>,
        members: Option<&NodeProcesses>,
    ) -> Result<String> {
        let LimitedResource::Cgroup(controller) = resource else {
            let before = self.tightest(resource);
            self.active.remove(&firing);
            self.active.extend(value.map(|value| (firing, (resource, value, 0))));
            return self.limit_open_files(before, members).map(|()| String::new());
        };
        let count = self.update_enforcement_count(controller);
        let first_count = self.active.remove(&firing).map_or(count, |(.., count)| count);
        self.active.extend(value.map(|value| (firing, (resource, value, first_count))));
        self.enforce(controller)?;
        let counter = ["nr_throttled", "oom_kill", "pids.events"][controller as usize];
        Ok(if value.is_some() {
            String::new()
        } else {
            format!("the kernel's {counter} rose by {}", count - first_count)
        })
    }

    /// A process may raise its own limit on open files, as Redis, Go and Java do when they start.
    pub fn needs_reapply(&self) -> bool {
        self.tightest(LimitedResource::OpenFiles).is_some()
    }

    pub fn reapply(&mut self, members: Option<&NodeProcesses>) -> Result<()> {
        self.limit_open_files(self.tightest(LimitedResource::OpenFiles), members)
    }

    /// For when no limit is left, after a journal has put back what it noted before them.
    pub fn restore_raised_limits(&mut self) {
        if !self.needs_reapply() {
            // It may have ended.
            self.raised_open_files.drain().for_each(|(pid, count)| drop(set_soft_limit(pid, RLIMIT_NOFILE, count)));
        }
    }

    fn limit_open_files(&mut self, before: Option<f64>, members: Option<&NodeProcesses>) -> Result<()> {
        let (wanted, own) =
            (self.tightest(LimitedResource::OpenFiles), get_limits(Pid::from_raw(0), RLIMIT_NOFILE)?[0]);
        for pid in members.into_iter().flat_map(NodeProcesses::pids) {
            // It may just have ended.
            let Ok([now, _]) = get_limits(pid, RLIMIT_NOFILE) else { continue };
            // One that was born under the limit has none of its own, until it raises that.
            let usual = self.original_open_files.entry(pid).or_insert(own);
            if before.map(|it| it as u64) != Some(now) {
                *usual = now;
                self.raised_open_files.extend(before.filter(|&limit| now as f64 > limit).map(|_| (pid, now)));
            }
            let next = wanted.map_or(*usual, |count| (*usual).min(count as u64));
            // To write the same again could undo a raise that it has just made.
            match if next == now { Ok(()) } else { set_soft_limit(pid, RLIMIT_NOFILE, next) } {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                set => set.context("cannot limit its open files")?,
            }
        }
        self.original_open_files.retain(|_, _| wanted.is_some());
        Ok(())
    }
}
