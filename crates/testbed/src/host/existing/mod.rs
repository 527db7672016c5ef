//! Nodes that are there already, and outlive the run.
//!
//! Each is the [`Ward`] of an ordinary keeper, which stays outside the sandbox but for its network. That network is a
//! [`gateway`] between the node and the switch. Whatever is changed outside goes into a [`journal`] first, as an
//! [`undo`] that a [`watchdog`] carries out when the run has ended, however it has.

mod compose;
mod first;
mod gateway;
mod journal;
mod manager;
mod relay;
mod survey;
mod tools;
mod undo;
mod ward;
mod watchdog;

pub use compose::Project;
pub use first::first_experiment;
pub use journal::{Leftover, clean};
pub use ward::Ward;

use super::{Born, Means, keeper};
use crate::file::{ExperimentFile, Variant};
use anyhow::{Context, Result, ensure};
use linux::process::{self, Pid};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::UnixStream;
use watchdog::Watchdog;

fn has_any(variant: &Variant) -> bool {
    variant.layout.hosts.iter().any(|place| place.existing.is_some())
}

/// Refuses what can be refused before a Compose project is up.
pub fn check(file: &ExperimentFile, variant: &Variant) -> Result<()> {
    if !has_any(variant) {
        return Ok(());
    }
    ensure!(
        nix::unistd::geteuid().is_root(),
        "{} has nodes that are there already, which needs root; use sudo",
        file.name
    );
    ensure!(
        !journal::has_abandoned()?,
        "an earlier run was killed before it had undone its faults; run: faultload clean"
    );
    survey::find_all(file, &mut variant.clone(), None).map(drop)
}

/// One run's hold on its nodes that were there already.
#[derive(Default)]
pub struct Custody {
    keepers: Vec<Pid>,
    watchdog: Option<Watchdog>,
    /// They keep other runs off the same nodes.
    claims: Vec<File>,
}

impl Custody {
    /// Also gives the keepers, by their hosts, and fills in the nodes' natures. The caller must have one thread.
    pub fn take(file: &ExperimentFile, variant: &mut Variant, means: &Means) -> Result<(Self, BTreeMap<usize, Born>)> {
        let (mut custody, mut born) = (Self::default(), BTreeMap::new());
        if !has_any(variant) {
            return Ok((custody, born));
        }
        let journal = custody.watchdog.insert(Watchdog::start()?).journal.clone();
        let project = Project::of(&variant.experiment.compose, &file.directory, &variant.vars);
        let members = project.map(|project| project.join(&variant.experiment, &journal)).transpose();
        let members = members.map_err(|error| file.mistake("compose", format!("{error:#}")))?;
        for found in survey::find_all(file, variant, members.as_ref())? {
            let (host, (ours, theirs), tool) = (found.host, UnixStream::pair()?, Pid::this());
            custody.claims.extend(found.claim(variant)?);
            let ward = Ward::new(found, variant, means, &file.directory, &journal)?;
            let (mut ours, inherited) = (Some(ours), &mut born);
            let keeper = process::fork_into(libc::CLONE_NEWNET, || {
                drop((ours.take(), std::mem::take(inherited)));
                tools::die_with(tool, nix::sys::signal::SIGKILL).map_or(1, |()| keeper::serve_existing(theirs, ward))
            });
            let keeper = keeper.context("cannot make a network namespace")?;
            custody.keepers.push(keeper);
            let network = process::network_of(keeper)?.into();
            born.extend(ours.map(|socket| (host, Born { network, socket })));
        }
        Ok((custody, born))
    }

    /// Returns when all is as it was, and fails if something could not be put back.
    pub fn end(mut self) -> Result<()> {
        self.let_go()
    }

    fn let_go(&mut self) -> Result<()> {
        for keeper in self.keepers.drain(..) {
            let _ = process::send_signal(keeper, libc::SIGKILL).and_then(|()| process::wait(keeper));
        }
        self.watchdog.take().map_or(Ok(()), Watchdog::finish)
    }
}

impl Drop for Custody {
    fn drop(&mut self) {
        // Another error is on its way, and the next run tells of what is left.
        let _ = self.let_go();
    }
}
