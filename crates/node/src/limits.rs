//! The resource limits that faults have put on a node. If several limit one resource, the tightest holds.

use super::processes::{self, NodeProcessScope};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use libc::RLIMIT_NOFILE;
use linux::privileges::{get_limits, set_soft_limit};
use linux::process::Pid;
use rustc_hash::FxHashMap;
use sandbox::cgroup::{Cgroup, CgroupController};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A resource of a node that a fault can limit.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LimitedResource {
    /// The CPU time, memory or number of processes of a node, whichever this cgroup controller limits.
    Cgroup(CgroupController),
    /// The number of files that each process may have open.
    OpenFiles,
    /// The disk's throughput in bytes a second, which the FUSE disk enforces.
    Transfer,
}

impl LimitedResource {
    /// Describes a limit of `value` in words, with its unit.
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

/// The limit that one firing has put on a resource.
struct ActiveLimit {
    resource: LimitedResource,
    value: f64,
    /// How often the kernel had enforced the resource's limits when this one began.
    initial_count: u64,
}

/// How often the kernel has enforced one controller's limit, summed over all the cgroups that a node has had.
#[derive(Default)]
struct CgroupLimitHitCounter {
    total: u64,
    /// The latest reading of the present cgroup's counter.
    last_reading: Option<u64>,
}

/// The resource limits in force on one node, and what is needed to lift them.
#[derive(Default)]
pub struct ActiveNodeResourceLimits {
    cgroup: Option<Cgroup>,
    /// The limits, by the number of their firing.
    active: FxHashMap<u64, ActiveLimit>,
    /// The limit on open files that each process would have without the faults.
    original_open_files: FxHashMap<Pid, u64>,
    /// The limits on open files that processes raised for themselves while a fault limited them.
    raised_open_files: FxHashMap<Pid, u64>,
    /// The first failure to put the limit on open files back on a process that had raised it.
    reapply_error: Option<anyhow::Error>,
    enforcement_counts: BTreeMap<CgroupController, CgroupLimitHitCounter>,
}

/// Returns the name under which the evidence cites a controller's count of enforcements.
fn counter_name(controller: CgroupController) -> &'static str {
    match controller {
        CgroupController::Cpu => "nr_throttled",
        CgroupController::Memory => "oom_kill",
        CgroupController::Pids => "pids.events",
    }
}

impl ActiveNodeResourceLimits {
    pub fn new(cgroup: Option<Cgroup>) -> Self {
        Self { cgroup, ..Self::default() }
    }

    pub fn cgroup(&self) -> Result<&Cgroup> {
        self.cgroup.as_ref().context("it is down, or has no cgroup as the file has no such fault for it")
    }

    /// Whether a limit is in force on any resource that `matches`.
    pub fn has_any(&self, matches: impl Fn(LimitedResource) -> bool) -> bool {
        self.active.values().any(|limit| matches(limit.resource))
    }

    /// Reads the cgroup's counter, and returns how often the controller has enforced a limit on the node so far.
    fn update_enforcement_count(&mut self, controller: CgroupController) -> u64 {
        let count = self.enforcement_counts.entry(controller).or_default();
        // A cgroup that has disappeared with its container cannot be read, and keeps its last reading.
        if let Some(reading) = self.cgroup.as_ref().and_then(|cgroup| cgroup.enforcement_count(controller).ok()) {
            count.total += reading.saturating_sub(count.last_reading.unwrap_or(reading));
            count.last_reading = Some(reading);
        }
        count.total
    }

    /// Lets go of the cgroup of an external node that has exited. `was_oom_killed` asks the node's manager, and is
    /// called after the counters have been read, since the group is about to disappear.
    pub fn detach_cgroup(&mut self, was_oom_killed: impl FnOnce() -> bool) {
        let kills_before = self.enforcement_counts.entry(CgroupController::Memory).or_default().total;
        for controller in CgroupController::ALL {
            self.update_enforcement_count(controller);
        }
        self.cgroup = None;
        let kills = &mut self.enforcement_counts.entry(CgroupController::Memory).or_default().total;
        if was_oom_killed() && *kills == kills_before {
            *kills += 1;
        }
        for count in self.enforcement_counts.values_mut() {
            count.last_reading = None;
        }
        self.original_open_files.clear();
        self.raised_open_files.clear();
    }

    /// Takes the cgroup of an external node that has started, and puts the limits in force on that node.
    pub fn attach_cgroup(&mut self, cgroup: Option<Cgroup>, members: &NodeProcessScope) -> Result<()> {
        self.cgroup = cgroup;
        for controller in CgroupController::ALL {
            if self.tightest(LimitedResource::Cgroup(controller)).is_some() {
                self.update_enforcement_count(controller);
                self.enforce(controller)?;
            }
        }
        if self.tightest(LimitedResource::OpenFiles).is_some() {
            self.limit_open_files(None, Some(members))?;
        }
        Ok(())
    }

    fn enforce(&self, controller: CgroupController) -> Result<()> {
        let Some(cgroup) = &self.cgroup else { return Ok(()) };
        // A limit may kill a container, whose cgroup then disappears too.
        let done = cgroup.set_limit(controller, self.tightest(LimitedResource::Cgroup(controller)));
        if cgroup.is_removed() { Ok(()) } else { done }
    }

    fn tightest(&self, resource: LimitedResource) -> Option<f64> {
        self.active.values().filter(|limit| limit.resource == resource).map(|limit| limit.value).reduce(f64::min)
    }

    /// Puts the calling process, which is to be the node's first, under the limits.
    pub fn apply_to_self(&self) -> Result<()> {
        if let Some(cgroup) = &self.cgroup {
            cgroup.join_as_oom_victim()?;
        }
        if let Some(count) = self.tightest(LimitedResource::OpenFiles) {
            set_soft_limit(Pid::from_raw(0), RLIMIT_NOFILE, count as u64)?;
        }
        Ok(())
    }

    /// Moves the descendants of a subreaper, which have become part of the node, into the node's cgroup.
    pub fn adopt_descendants(&self, subreaper: Pid) -> Result<()> {
        let Some(cgroup) = &self.cgroup else { return Ok(()) };
        // The second pass finds those that were forked before their parents had moved.
        for _ in 0..2 {
            for pid in processes::descendants(subreaper) {
                cgroup.add(pid).or_else(|error| if processes::is_still(&pid) { Ok(()) } else { Err(error) })?;
            }
        }
        Ok(())
    }

    /// Sets a firing's limit, or lifts it if `value` is `None`. Lifting a cgroup's limit returns the evidence of how
    /// often the kernel enforced it.
    pub fn update(
        &mut self,
        firing: u64,
        resource: LimitedResource,
        value: Option<f64>,
        members: Option<&NodeProcessScope>,
    ) -> Result<String> {
        let LimitedResource::Cgroup(controller) = resource else {
            let previous = self.tightest(resource);
            self.active.remove(&firing);
            self.active.extend(value.map(|value| (firing, ActiveLimit { resource, value, initial_count: 0 })));
            return self.limit_open_files(previous, members).map(|()| String::new());
        };
        let count = self.update_enforcement_count(controller);
        let initial_count = self.active.remove(&firing).map_or(count, |limit| limit.initial_count);
        self.active.extend(value.map(|value| (firing, ActiveLimit { resource, value, initial_count })));
        self.enforce(controller)?;
        Ok(match value {
            Some(_) => String::new(),
            None => format!("the kernel's {} rose by {}", counter_name(controller), count - initial_count),
        })
    }

    /// Whether a limit on open files is in force. It must be put back regularly, since a process may raise its own
    /// limit, as Redis, Go and Java do when they start.
    pub fn needs_reapply(&self) -> bool {
        self.tightest(LimitedResource::OpenFiles).is_some()
    }

    /// Puts the limit on open files back on every process that has raised it. A failure is kept for
    /// [`check_reapplied`](Self::check_reapplied).
    pub fn reapply(&mut self, members: Option<&NodeProcessScope>) {
        if let Err(error) = self.limit_open_files(self.tightest(LimitedResource::OpenFiles), members) {
            self.reapply_error.get_or_insert(error);
        }
    }

    /// Fails if a process has escaped the limit on open files since the last call.
    pub fn check_reapplied(&mut self) -> Result<()> {
        self.reapply_error.take().map_or(Ok(()), |error| Err(error.context("a process escaped the limit")))
    }

    /// Gives processes back the limits on open files that they raised during a fault, once no fault limits them. It
    /// follows an external node's undo journal, which restores the limits from before the fault.
    pub fn restore_raised_limits(&mut self) {
        if !self.needs_reapply() {
            for (pid, count) in self.raised_open_files.drain() {
                // The process may have ended.
                let _ = set_soft_limit(pid, RLIMIT_NOFILE, count);
            }
        }
    }

    /// Gives each process the tightest limit on open files, or its own if none is in force. `previous` is the limit
    /// that was in force until this call.
    fn limit_open_files(&mut self, previous: Option<f64>, members: Option<&NodeProcessScope>) -> Result<()> {
        let wanted = self.tightest(LimitedResource::OpenFiles);
        let [agent_limit, _] = get_limits(Pid::from_raw(0), RLIMIT_NOFILE)?;
        for pid in members.into_iter().flat_map(NodeProcessScope::pids) {
            // The process may just have ended.
            let Ok([current, _]) = get_limits(pid, RLIMIT_NOFILE) else { continue };
            // A process that was forked under the fault would otherwise have inherited the agent's limit.
            let original = self.original_open_files.entry(pid).or_insert(agent_limit);
            if previous.map(|limit| limit as u64) != Some(current) {
                *original = current;
                if previous.is_some_and(|limit| current as f64 > limit) {
                    self.raised_open_files.insert(pid, current);
                }
            }
            let next = wanted.map_or(*original, |count| (*original).min(count as u64));
            // Writing the same value again could undo a raise that the process has just made.
            if next == current {
                continue;
            }
            match set_soft_limit(pid, RLIMIT_NOFILE, next) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                set => set.context("cannot limit its open files")?,
            }
        }
        self.original_open_files.retain(|_, _| wanted.is_some());
        Ok(())
    }
}
