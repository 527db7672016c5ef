//! What a keeper does differently for a node that was there already: it watches what it did not start, goes through the
//! node's manager, and journals each change before it is made.

mod jobs;
mod log;
mod network;
mod resources;

use super::journal::Journal;
use super::manager::{Handle, Life};
use super::survey::{self, Found};
use super::tools::Shell;
use super::undo::Undo;
use crate::file::Variant;
use crate::host::Means;
use crate::host::jobs::{Starter, UNKNOWN_STATUS};
use crate::host::limits::Limits;
use crate::host::processes::{self, Members};
use crate::host::protocol::{Event, Job, Request};
use anyhow::{Context, Result};
use ipnet::IpNet;
use linux::netlink::Netlink;
use linux::process::{self, Pid};
use log::Log;
use network::{Connection, Wiring};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use resources::Resources;
use sandbox::cgroup::Cgroup;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How often the manager is asked about a node that is down, in milliseconds.
const LOOK_EVERY: u16 = 200;

// The keys of the journal's entries.
const PAUSE: &str = "pause";
const START: &str = "start";

/// From a start of the node to its end.
struct Term {
    life: Life,
    /// It can be read from when that has ended.
    alarm: OwnedFd,
    members: Members,
    connection: Connection,
    cgroup: Option<Cgroup>,
    /// The keeper's children in that cgroup, which have no use afterwards.
    loads: Vec<Life>,
}

pub struct Ward {
    /// The experiment's, in which the user's commands run.
    pub directory: PathBuf,
    /// Whom they run as.
    user: Option<String>,
    handle: Handle,
    is_transient: bool,
    /// Its manager starts it again when it fails.
    restarts: bool,
    journal: Journal,
    resources: Resources,
    wiring: Wiring,
    log: Log,
    term: Option<Term>,
    has_begun: bool,
    /// The manager is to be told of the next signal that ends it, and it stays down until it is started.
    is_kept_down: bool,
    /// How it has ended, if it was down when it was to be taken over.
    untold_end: Option<i32>,
    next_look: Option<Instant>,
}

impl Ward {
    pub fn new(found: Found, variant: &Variant, means: &Means, directory: &Path, journal: &Journal) -> Result<Self> {
        let Found { host, handle, is_transient, .. } = found;
        let place = &variant.layout.hosts[host];
        let (group, journal) = (&variant.experiment.nodes[&place.group], journal.of(&place.name));
        Ok(Self {
            directory: directory.into(),
            user: group.user.clone(),
            handle,
            is_transient,
            restarts: place.existing.is_some_and(|nature| nature.restarts),
            resources: Resources::new(variant, host, means, journal.clone())?,
            journal,
            wiring: Wiring::new(variant, host)?,
            log: Log::new(is_transient || group.ready.as_ref().is_some_and(|ready| ready.log.is_some())),
            term: None,
            has_begun: false,
            is_kept_down: false,
            untold_end: None,
            next_look: None,
        })
    }

    fn term(&self) -> Result<&Term> {
        self.term.as_ref().context("it is not running")
    }

    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.term.as_ref().map(|term| term.alarm.as_fd())
    }

    /// In milliseconds, until there may be news that no descriptor tells of.
    pub fn patience(&self) -> Option<u16> {
        self.untold_end.map(|_| 0).or(self.next_look.map(|_| LOOK_EVERY))
    }

    pub fn addresses(&self) -> Vec<IpNet> {
        self.term.as_ref().map(|term| term.connection.addresses.clone()).unwrap_or_default()
    }

    pub fn owner_of_network(&self) -> Option<Pid> {
        self.term.as_ref().filter(|_| !self.wiring.is_shared).map(|term| term.life.pid())
    }

    fn has_ended(&self) -> bool {
        let is_due = |alarm| poll(&mut [PollFd::new(alarm, PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        self.alarm().is_some_and(is_due)
    }

    fn plan_look(&mut self) {
        // To ask Docker takes processor time from the experiment, so that is seldom done unless it is due to act.
        let is_due = self.restarts && !self.is_kept_down;
        let rounds = if !is_due && matches!(self.handle, Handle::Container(_)) { 5 } else { 1 };
        let time = Instant::now() + rounds * Duration::from_millis(LOOK_EVERY.into());
        self.next_look = (!matches!(self.handle, Handle::Process(_))).then_some(time);
    }

    /// That it has ended, or that somebody else has started it.
    pub fn news(&mut self, limits: &mut Limits) -> Result<Option<Event>> {
        let has_ended = self.has_ended();
        if let Some(term) = self.term.take_if(|_| has_ended) {
            self.end_term(term, limits)?;
        }
        if let Some(status) = self.untold_end.take() {
            self.plan_look();
            return Ok(Some(Event::Exited(status)));
        }
        if self.next_look.take_if(|time| *time <= Instant::now()).is_none() {
            return Ok(None);
        }
        // Its manager may have started it once more before it was told not to.
        if self.handle.look().is_ok_and(|sight| sight.life().is_some() && !(self.is_kept_down && sight.is_in_transit)) {
            return Ok(Some(Event::Returned { was_kept_down: self.is_kept_down }));
        }
        self.plan_look();
        Ok(None)
    }

    /// Gives its processes, unless it has ended already.
    pub fn take_over(&mut self, starter: &mut Starter) -> Result<Option<Members>> {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if is_first {
            const LOOPBACK: u32 = 1;
            Netlink::open()?.raise(LOOPBACK)?;
            starter.account.variables.extend(self.handle.variable());
            starter.account.variables.push(("NODE_DIR".into(), self.directory.display().to_string()));
        }
        let sight = if is_first { self.handle.look() } else { self.handle.start(&self.wiring.machine) }?;
        (self.is_kept_down, self.next_look) = (false, None);
        self.log.follow(&self.handle, &sight, starter.log.as_fd())?;
        let Some(life) = sight.life() else {
            self.untold_end = Some(sight.status.filter(|_| sight.pid.is_none()).unwrap_or(UNKNOWN_STATUS));
            return Ok(None);
        };
        starter.account.variables.retain(|(name, _)| name != "NODE_PID");
        starter.account.variables.push(("NODE_PID".into(), life.pid().to_string()));
        if let Err(error) = self.begin_term(life.clone(), &mut starter.limits) {
            if !life.ends_soon() {
                return Err(error);
            }
            self.untold_end = self.term.is_none().then(|| self.handle.ending(&life).0);
        }
        Ok(self.term.as_ref().map(|term| term.members.clone()))
    }

    fn begin_term(&mut self, life: Life, limits: &mut Limits) -> Result<()> {
        let pid = life.pid();
        let term = Term {
            life,
            alarm: process::descriptor_of(pid)?,
            members: survey::vet(&self.handle, pid)?,
            cgroup: self.resources.open_cgroup(&self.handle, pid)?,
            connection: self.wiring.connect(pid)?,
            loads: Vec::new(),
        };
        self.resources.resume(&self.handle, self.term.insert(term), limits)
    }

    fn end_term(&mut self, Term { life, connection, loads, .. }: Term, limits: &mut Limits) -> Result<()> {
        loads.iter().for_each(|load| load.end(libc::SIGTERM));
        drop(connection);
        limits.vacate(|| {
            let (status, was_oom_killed) = self.handle.ending(&life);
            self.untold_end = Some(status);
            was_oom_killed
        });
        // What cannot be put back now stays in the journal, and the run goes on.
        resources::KEYS.into_iter().chain([network::KEY, PAUSE]).for_each(|key| drop(self.journal.settle(key)));
        // It may have failed for a fault of its links, or of another node.
        if self.untold_end != Some(0) && !self.journal.has(START) { self.pledge_start(None) } else { Ok(()) }
    }

    pub fn route(&mut self, table: &[Vec<IpNet>]) -> Result<()> {
        let Some(Term { connection, life, .. }) = &mut self.term else { return Ok(()) };
        let done = self.wiring.route(connection, life, table, &self.journal);
        if done.is_err() && life.ends_soon() { Ok(()) } else { done }
    }

    /// Journals what the request is about to change.
    pub fn prepare_for(&mut self, request: &Request) -> Result<()> {
        let Some(term) = &self.term else { return Ok(()) };
        let may_end_it = matches!(
            request,
            Request::Signal(_) | Request::Limit(_, _, Some(_)) | Request::Run(Job::Flip(..) | Job::FailCalls(..))
        );
        if may_end_it && !self.journal.has(START) {
            self.pledge_start(None)?;
        }
        match request {
            Request::Limit(_, resource, Some(_)) => self.resources.prepare(*resource, term),
            _ => Ok(()),
        }
    }

    pub fn give_back(&self, limits: &Limits) -> Result<()> {
        self.resources.give_back(limits)
    }

    fn pledge_start(&self, asked_to_end: Option<Life>) -> Result<()> {
        let is_wanted = self.handle.can_start() && !self.is_transient;
        if is_wanted { self.journal.write(START, &Undo::Start(self.handle.clone(), asked_to_end)) } else { Ok(()) }
    }

    pub fn pledge(&self, firing: u64, command: Option<String>, variables: Vec<(String, String)>) -> Result<()> {
        let key = format!("command-{firing}");
        let Some(line) = command else { return self.journal.forget(&key) };
        let shell = Shell { line, directory: self.directory.clone(), variables, user: self.user.clone() };
        self.journal.write(&key, &Undo::Command(shell, self.owner_of_network().and_then(Life::of)))
    }

    pub fn keep_down(&mut self) {
        self.is_kept_down = true;
    }

    /// Returns how many got it.
    pub fn signal(&self, signal: i32) -> Result<usize> {
        let Term { members, life, .. } = self.term()?;
        if matches!(signal, libc::SIGSTOP | libc::SIGKILL) {
            self.journal.write(PAUSE, &Undo::Resume(members.all().into_iter().filter_map(Life::of).collect()))?;
        }
        if matches!(signal, libc::SIGTERM | libc::SIGKILL) {
            self.pledge_start(Some(life.clone()))?;
        }
        let (send, stop) = (|| processes::signal_all(members, signal), || self.handle.stop(signal == libc::SIGKILL));
        match (signal, &self.handle) {
            (libc::SIGCONT, _) => send().and_then(|count| self.journal.forget(PAUSE).map(|()| count)),
            _ if !self.is_kept_down || !self.handle.is_managed() => send(),
            (libc::SIGTERM, _) => stop().map(|()| 1),
            // To be told first, systemd would wake it and let it shut down in good order.
            (libc::SIGKILL, Handle::Unit(_)) => send().and_then(|count| stop().map(|()| count)),
            (libc::SIGKILL, _) => {
                // It is as good as dead from now, however long Docker takes.
                let count = processes::freeze(members)?.len();
                stop()?;
                Ok(if life.is_alive() { send().unwrap_or(count) } else { count })
            }
            _ => send(),
        }
    }
}
