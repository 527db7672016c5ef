//! What has to be written down and arranged before a limit is put on the node, and put back when none is left.

use super::NodeGeneration;
use crate::HostResources;
use crate::external::journal::UndoJournal;
use crate::external::manager::{ExternalNodeHandle, ProcessIdentity};
use crate::external::undo::{ProcessTunable, UndoAction};
use crate::external::{ExternalNodesConfig, manager};
use crate::limits::{LimitedResource, NodeLimits};
use anyhow::{Result, ensure};
use linux::process::Pid;
use sandbox::cgroup::{Cgroup, CgroupController, CgroupDir};
use std::collections::BTreeSet;

const CGROUP: &str = "cgroup";
const OOM_SCORE: &str = "oom-score";
const OPEN_FILES: &str = "open-files";
/// Of the journal's entries.
pub const JOURNAL_KEYS: [&str; 3] = [CGROUP, OOM_SCORE, OPEN_FILES];

pub struct ExternalNodeLimits {
    controllers: BTreeSet<CgroupController>,
    /// A process has no cgroup to itself, and is moved into this one while it is limited.
    temporary_cgroup: Option<Vec<CgroupDir>>,
    journal: UndoJournal,
}

impl ExternalNodeLimits {
    pub fn new(
        config: &ExternalNodesConfig,
        host: usize,
        resources: &HostResources,
        journal: UndoJournal,
    ) -> Result<Self> {
        let controllers = config.needs[&host].controllers.clone();
        let is_managed = config.groups[&config.layout.hosts[host].group].is_managed();
        let temporary_cgroup = resources.cgroup.as_ref().filter(|_| !controllers.is_empty() && !is_managed);
        let temporary_cgroup = temporary_cgroup.map(|all| all.child(&config.layout.hosts[host].name)).transpose()?;
        Ok(Self {
            controllers,
            temporary_cgroup: temporary_cgroup.map(|cgroup| cgroup.dirs().cloned().collect()),
            journal,
        })
    }

    /// The one that limits are set on.
    pub fn open_cgroup(&self, handle: &ExternalNodeHandle, pid: Pid) -> Result<Option<Cgroup>> {
        let borrow = || {
            let homes = self.controllers.iter().map(|&controller| handle.cgroup_dir(pid, controller));
            Cgroup::borrow(&homes.collect::<Result<Vec<_>>>()?)
        };
        match (&self.temporary_cgroup, handle) {
            _ if self.controllers.is_empty() => Ok(None),
            (Some(homes), _) => Cgroup::open(homes).map(Some),
            // To turn one on would change how its neighbours are treated, so that is left to the user.
            (None, ExternalNodeHandle::Unit(name)) => borrow().map(Some).map_err(|error| {
                let settings = ["CPUWeight=100", "MemoryAccounting=yes", "TasksAccounting=yes"];
                let settings = Vec::from_iter(self.controllers.iter().map(|&it| settings[it as usize])).join(" ");
                anyhow::anyhow!("{error}; run: systemctl set-property --runtime {name} {settings}")
            }),
            (None, _) => borrow().map(Some),
        }
    }

    pub fn prepare(&self, resource: LimitedResource, generation: &NodeGeneration) -> Result<()> {
        let note = |key, tunable: ProcessTunable| {
            let values = generation
                .members
                .pids()
                .into_iter()
                .filter_map(|pid| ProcessIdentity::for_pid(pid).zip(tunable.read(pid)));
            self.journal.write(key, &UndoAction::Knobs(tunable, values.collect()))
        };
        if resource == LimitedResource::OpenFiles && !self.journal.contains(OPEN_FILES) {
            note(OPEN_FILES, ProcessTunable::OpenFiles)?;
        }
        // The kernel is to kill one of these, and not the keeper's child that takes the memory.
        if resource == LimitedResource::Cgroup(CgroupController::Memory) && !self.journal.contains(OOM_SCORE) {
            note(OOM_SCORE, ProcessTunable::OomScore)?;
            generation.members.pids().into_iter().try_for_each(|pid| ProcessTunable::OomScore.set(pid, 1000))?;
        }
        let is_new = matches!(resource, LimitedResource::Cgroup(_)) && !self.journal.contains(CGROUP);
        match generation.cgroup.as_ref().filter(|_| is_new) {
            None => Ok(()),
            Some(cgroup) if self.temporary_cgroup.is_some() => self.move_into_cgroup(cgroup, generation),
            Some(cgroup) => self
                .journal
                .write(CGROUP, &UndoAction::Limits { boot: manager::boot_id(), settings: cgroup.save_limits() }),
        }
    }

    fn move_into_cgroup(
        &self,
        cgroup: &Cgroup,
        NodeGeneration { members, process, .. }: &NodeGeneration,
    ) -> Result<()> {
        let way_back = |home: &CgroupDir| {
            let origin = CgroupDir::for_process(process.pid(), home.controller())?;
            let is_elsewhere =
                |&pid: &Pid| CgroupDir::for_process(pid, home.controller()).is_ok_and(|it| it.path() != origin.path());
            ensure!(!members.pids().iter().any(is_elsewhere), "its processes are in several cgroups");
            Ok((home.path().into(), origin.path().into()))
        };
        let groups = cgroup.dirs().map(way_back).collect::<Result<_>>()?;
        self.journal.write(CGROUP, &UndoAction::MoveBack { boot: manager::boot_id(), groups })?;
        // A parent is moved before its children are listed, so that none is born outside meanwhile.
        cgroup.add(process.pid())?;
        let add = |pid| cgroup.add(pid).or_else(|error| ProcessIdentity::for_pid(pid).map_or(Ok(()), |_| Err(error)));
        members.pids().into_iter().try_for_each(add)
    }

    /// A node that has started again gets the limits that are in force.
    pub fn reapply_limits(
        &self,
        handle: &ExternalNodeHandle,
        generation: &NodeGeneration,
        limits: &mut NodeLimits,
    ) -> Result<()> {
        let all = CgroupController::ALL.map(LimitedResource::Cgroup).into_iter().chain([LimitedResource::OpenFiles]);
        all.filter(|&resource| limits.has_any(|it| it == resource)).try_for_each(|it| self.prepare(it, generation))?;
        limits.attach_cgroup(self.open_cgroup(handle, generation.process.pid())?, &generation.members)
    }

    /// Puts back whatever no limit needs any longer.
    pub fn restore_unused_limits(&self, limits: &NodeLimits) -> Result<()> {
        let needs = [
            (CGROUP, limits.has_any(|it| matches!(it, LimitedResource::Cgroup(_)))),
            (OOM_SCORE, limits.has_any(|it| it == LimitedResource::Cgroup(CgroupController::Memory))),
            (OPEN_FILES, limits.has_any(|it| it == LimitedResource::OpenFiles)),
        ];
        needs.into_iter().filter(|(_, is_needed)| !is_needed).try_for_each(|(key, _)| self.journal.undo_entry(key))
    }
}
