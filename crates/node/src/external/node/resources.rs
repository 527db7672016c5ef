//! Journals and prepares an external node before a resource limit is put on it, and restores it once no limit is left.

use super::generation::ExternalNodeIncarnation;
use crate::external::config::ExternalNodeDiscoveryContext;
use crate::external::journal::ExternalNodeUndoJournal;
use crate::external::manager::ExternalNodeLocator;
use crate::external::process_identity::{ProcessIdentity, boot_id};
use crate::external::undo::{CgroupMoveUndoRecord, ExternalNodeUndoAction, ProcessTunable};
use crate::host_resources::CgroupAndFuseHandles;
use crate::limits::{ActiveNodeResourceLimits, LimitedResource};
use anyhow::{Result, ensure};
use linux::process::Pid;
use sandbox::cgroup::{Cgroup, CgroupController, CgroupDir};
use std::collections::BTreeSet;

const CGROUP: &str = "cgroup";
const OOM_SCORE: &str = "oom-score";
const OPEN_FILES: &str = "open-files";
/// The keys of the journal entries that undo resource limits.
pub const JOURNAL_KEYS: [&str; 3] = [CGROUP, OOM_SCORE, OPEN_FILES];

/// Makes sure that each resource limit on an external node can be undone.
pub struct ExternalNodeLimitPreparer {
    controllers: BTreeSet<CgroupController>,
    /// The cgroup that a plain process is moved into while it is limited, since it has none to itself.
    temporary_cgroup: Option<Vec<CgroupDir>>,
    journal: ExternalNodeUndoJournal,
}

/// Returns the property that makes systemd give a unit a cgroup of this controller.
fn enabling_property(controller: CgroupController) -> &'static str {
    match controller {
        CgroupController::Cpu => "CPUWeight=100",
        CgroupController::Memory => "MemoryAccounting=yes",
        CgroupController::Pids => "TasksAccounting=yes",
    }
}

impl ExternalNodeLimitPreparer {
    pub fn new(
        config: &ExternalNodeDiscoveryContext,
        host: usize,
        resources: &CgroupAndFuseHandles,
        journal: ExternalNodeUndoJournal,
    ) -> Result<Self> {
        let controllers = config.needs[&host].controllers.clone();
        let is_managed = config.groups[&config.layout.hosts[host].group].is_managed();
        let temporary_cgroup = resources.cgroup.as_ref().filter(|_| !controllers.is_empty() && !is_managed);
        let temporary_cgroup =
            temporary_cgroup.map(|parent| parent.child(&config.layout.hosts[host].name)).transpose()?;
        Ok(Self {
            controllers,
            temporary_cgroup: temporary_cgroup.map(|cgroup| cgroup.dirs().cloned().collect()),
            journal,
        })
    }

    /// Opens the cgroup that limits are set on. Returns `None` if no fault needs one.
    pub fn open_cgroup(&self, handle: &ExternalNodeLocator, pid: Pid) -> Result<Option<Cgroup>> {
        let borrow = || {
            let dirs = self.controllers.iter().map(|&controller| handle.cgroup_dir(pid, controller));
            Cgroup::borrow(&dirs.collect::<Result<Vec<_>>>()?)
        };
        match (&self.temporary_cgroup, handle) {
            _ if self.controllers.is_empty() => Ok(None),
            (Some(dirs), _) => Cgroup::open(dirs).map(Some),
            // Enabling a controller would change how the unit's neighbours are treated, so that is left to the user.
            (None, ExternalNodeLocator::Unit(name)) => borrow().map(Some).map_err(|error| {
                let settings = Vec::from_iter(self.controllers.iter().copied().map(enabling_property)).join(" ");
                anyhow::anyhow!("{error}; run: systemctl set-property --runtime {name} {settings}")
            }),
            (None, _) => borrow().map(Some),
        }
    }

    /// Journals what a limit on `resource` will change, and moves the node into its temporary cgroup if it needs one.
    pub fn prepare(&self, resource: LimitedResource, generation: &ExternalNodeIncarnation) -> Result<()> {
        let journal_tunable = |key, tunable: ProcessTunable| {
            let values = generation
                .members
                .pids()
                .into_iter()
                .filter_map(|pid| ProcessIdentity::for_pid(pid).zip(tunable.read(pid)));
            self.journal.write(key, &ExternalNodeUndoAction::RestoreTunable { tunable, values: values.collect() })
        };
        if resource == LimitedResource::OpenFiles && !self.journal.contains(OPEN_FILES) {
            journal_tunable(OPEN_FILES, ProcessTunable::OpenFiles)?;
        }
        // The OOM killer must pick one of the node's processes, and not the agent's job that takes the memory.
        if resource == LimitedResource::Cgroup(CgroupController::Memory) && !self.journal.contains(OOM_SCORE) {
            journal_tunable(OOM_SCORE, ProcessTunable::OomScore)?;
            generation.members.pids().into_iter().try_for_each(|pid| ProcessTunable::OomScore.set(pid, 1000))?;
        }
        let is_new = matches!(resource, LimitedResource::Cgroup(_)) && !self.journal.contains(CGROUP);
        match generation.cgroup.as_ref().filter(|_| is_new) {
            None => Ok(()),
            Some(cgroup) if self.temporary_cgroup.is_some() => self.move_into_cgroup(cgroup, generation),
            Some(cgroup) => self.journal.write(
                CGROUP,
                &ExternalNodeUndoAction::RestoreLimits { boot: boot_id(), settings: cgroup.save_limits() },
            ),
        }
    }

    fn move_into_cgroup(
        &self,
        cgroup: &Cgroup,
        ExternalNodeIncarnation { members, process, .. }: &ExternalNodeIncarnation,
    ) -> Result<()> {
        let way_back = |dir: &CgroupDir| {
            let origin = CgroupDir::for_process(process.pid(), dir.controller())?;
            let is_elsewhere = |&pid: &Pid| {
                CgroupDir::for_process(pid, dir.controller()).is_ok_and(|other| other.path() != origin.path())
            };
            ensure!(!members.pids().iter().any(is_elsewhere), "its processes are in several cgroups");
            Ok(CgroupMoveUndoRecord { from: dir.path().into(), to: origin.path().into() })
        };
        let groups = cgroup.dirs().map(way_back).collect::<Result<_>>()?;
        self.journal.write(CGROUP, &ExternalNodeUndoAction::MoveBack { boot: boot_id(), groups })?;
        // The main process is moved before its children are listed, so that none is forked outside meanwhile.
        cgroup.add(process.pid())?;
        let add = |pid| cgroup.add(pid).or_else(|error| ProcessIdentity::for_pid(pid).map_or(Ok(()), |_| Err(error)));
        members.pids().into_iter().try_for_each(add)
    }

    /// Puts the limits that are in force on a node that has started again.
    pub fn reapply_limits(
        &self,
        handle: &ExternalNodeLocator,
        generation: &ExternalNodeIncarnation,
        limits: &mut ActiveNodeResourceLimits,
    ) -> Result<()> {
        let all = CgroupController::ALL.map(LimitedResource::Cgroup).into_iter().chain([LimitedResource::OpenFiles]);
        for resource in all.filter(|&resource| limits.has_any(|limited| limited == resource)) {
            self.prepare(resource, generation)?;
        }
        limits.attach_cgroup(self.open_cgroup(handle, generation.process.pid())?, &generation.members)
    }

    /// Carries out the journal entries that no limit in force needs any longer.
    pub fn restore_unused_limits(&self, limits: &ActiveNodeResourceLimits) -> Result<()> {
        let needs = [
            (CGROUP, limits.has_any(|limited| matches!(limited, LimitedResource::Cgroup(_)))),
            (OOM_SCORE, limits.has_any(|limited| limited == LimitedResource::Cgroup(CgroupController::Memory))),
            (OPEN_FILES, limits.has_any(|limited| limited == LimitedResource::OpenFiles)),
        ];
        needs.into_iter().filter(|(_, is_needed)| !is_needed).try_for_each(|(key, _)| self.journal.undo_entry(key))
    }
}
