//! What has to be written down and arranged before a limit is put on the node, and put back when none is left.

use super::Term;
use crate::faults;
use crate::file::Variant;
use crate::host::Means;
use crate::host::existing::journal::Journal;
use crate::host::existing::manager::{self, Handle, Life};
use crate::host::existing::undo::{Knob, Undo};
use crate::host::limits::{Limits, Resource};
use anyhow::{Result, ensure};
use linux::process::Pid;
use sandbox::cgroup::{Cgroup, Controller, Home};
use std::collections::BTreeSet;

const CGROUP: &str = "cgroup";
const OOM_SCORE: &str = "oom-score";
const OPEN_FILES: &str = "open-files";
/// Of the journal's entries.
pub const KEYS: [&str; 3] = [CGROUP, OOM_SCORE, OPEN_FILES];

pub struct Resources {
    controllers: BTreeSet<Controller>,
    /// A process has no cgroup to itself, and is moved into this one while it is limited.
    lodging: Option<Vec<Home>>,
    journal: Journal,
}

impl Resources {
    pub fn new(variant: &Variant, host: usize, means: &Means, journal: Journal) -> Result<Self> {
        let Variant { experiment, layout, .. } = variant;
        let own = experiment.faults.iter().filter(|fault| faults::reach(fault, layout).contains(&host));
        let controllers: BTreeSet<_> = own.filter_map(faults::controller_for).collect();
        let lodging = means.cgroup.as_ref().filter(|_| !controllers.is_empty() && !variant.is_managed(host));
        let lodging = lodging.map(|all| all.child(&layout.hosts[host].name)).transpose()?;
        Ok(Self { controllers, lodging: lodging.map(|cgroup| cgroup.homes().cloned().collect()), journal })
    }

    /// The one that limits are set on.
    pub fn open_cgroup(&self, handle: &Handle, pid: Pid) -> Result<Option<Cgroup>> {
        let borrow = || {
            let homes = self.controllers.iter().map(|&controller| handle.home(pid, controller));
            Cgroup::borrow(&homes.collect::<Result<Vec<_>>>()?)
        };
        match (&self.lodging, handle) {
            _ if self.controllers.is_empty() => Ok(None),
            (Some(homes), _) => Cgroup::open(homes).map(Some),
            // To turn one on would change how its neighbours are treated, so that is left to the user.
            (None, Handle::Unit(name)) => borrow().map(Some).map_err(|error| {
                let settings = ["CPUWeight=100", "MemoryAccounting=yes", "TasksAccounting=yes"];
                let settings = Vec::from_iter(self.controllers.iter().map(|&it| settings[it as usize])).join(" ");
                anyhow::anyhow!("{error}; run: systemctl set-property --runtime {name} {settings}")
            }),
            (None, _) => borrow().map(Some),
        }
    }

    pub fn prepare(&self, resource: Resource, term: &Term) -> Result<()> {
        let note = |key, knob: Knob| {
            let values = term.members.all().into_iter().filter_map(|pid| Life::of(pid).zip(knob.read(pid)));
            self.journal.write(key, &Undo::Knobs(knob, values.collect()))
        };
        if resource == Resource::OpenFiles && !self.journal.has(OPEN_FILES) {
            note(OPEN_FILES, Knob::OpenFiles)?;
        }
        // The kernel is to kill one of these, and not the keeper's child that takes the memory.
        if resource == Resource::Of(Controller::Memory) && !self.journal.has(OOM_SCORE) {
            note(OOM_SCORE, Knob::OomScore)?;
            term.members.all().into_iter().try_for_each(|pid| Knob::OomScore.set(pid, 1000))?;
        }
        let is_new = matches!(resource, Resource::Of(_)) && !self.journal.has(CGROUP);
        match term.cgroup.as_ref().filter(|_| is_new) {
            None => Ok(()),
            Some(cgroup) if self.lodging.is_some() => self.lodge(cgroup, term),
            Some(cgroup) => {
                self.journal.write(CGROUP, &Undo::Limits { boot: manager::boot(), settings: cgroup.settings() })
            }
        }
    }

    fn lodge(&self, cgroup: &Cgroup, Term { members, life, .. }: &Term) -> Result<()> {
        let way_back = |home: &Home| {
            let origin = Home::of(life.pid(), home.controller())?;
            let is_elsewhere = |&pid: &Pid| Home::of(pid, home.controller()).is_ok_and(|it| it.path() != origin.path());
            ensure!(!members.all().iter().any(is_elsewhere), "its processes are in several cgroups");
            Ok((home.path().into(), origin.path().into()))
        };
        let groups = cgroup.homes().map(way_back).collect::<Result<_>>()?;
        self.journal.write(CGROUP, &Undo::MoveBack { boot: manager::boot(), groups })?;
        // A parent is moved before its children are listed, so that none is born outside meanwhile.
        cgroup.add(life.pid())?;
        let add = |pid| cgroup.add(pid).or_else(|error| Life::of(pid).map_or(Ok(()), |_| Err(error)));
        members.all().into_iter().try_for_each(add)
    }

    /// A node that has started again gets the limits that are in force.
    pub fn resume(&self, handle: &Handle, term: &Term, limits: &mut Limits) -> Result<()> {
        let all = Controller::ALL.map(Resource::Of).into_iter().chain([Resource::OpenFiles]);
        all.filter(|&resource| limits.has_any(|it| it == resource)).try_for_each(|it| self.prepare(it, term))?;
        limits.occupy(self.open_cgroup(handle, term.life.pid())?, &term.members)
    }

    /// Puts back whatever no limit needs any longer.
    pub fn give_back(&self, limits: &Limits) -> Result<()> {
        let needs = [
            (CGROUP, limits.has_any(|it| matches!(it, Resource::Of(_)))),
            (OOM_SCORE, limits.has_any(|it| it == Resource::Of(Controller::Memory))),
            (OPEN_FILES, limits.has_any(|it| it == Resource::OpenFiles)),
        ];
        needs.into_iter().filter(|(_, is_needed)| !is_needed).try_for_each(|(key, _)| self.journal.settle(key))
    }
}
