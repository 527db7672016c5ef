//! What a keeper does differently for a node that was there already: it watches what it did not start, goes through the
//! node's manager, and journals each change before it is made.

use super::gateway::{self, Gateway};
use super::journal::Journal;
use super::manager::{self, Handle, Life};
use super::relay;
use super::survey::{self, Found};
use super::tools::{self, Shell};
use super::undo::{Knob, Undo};
use crate::faults;
use crate::file::Variant;
use crate::host::Means;
use crate::host::jobs::{Starter, UNKNOWN_STATUS};
use crate::host::limits::{Limits, Resource};
use crate::host::processes::{self, Members};
use crate::host::protocol::{Event, Job, Request};
use crate::layout::{Layout, Nature};
use anyhow::{Context, Result, ensure};
use campaign::live::Dice;
use ipnet::IpNet;
use linux::netlink::Netlink;
use linux::process::{self, Pid};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::SIGKILL;
use sandbox::cgroup::{Cgroup, Controller, Home};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

/// How often the manager is asked about a node that is down, in milliseconds.
const LOOK_EVERY: u16 = 200;

// The keys of the journal's entries.
const NETWORK: &str = "network";
const CGROUP: &str = "cgroup";
const OOM_SCORE: &str = "oom-score";
const OPEN_FILES: &str = "open-files";
const PAUSE: &str = "pause";
const START: &str = "start";

/// From a start of the node to its end.
struct Term {
    life: Life,
    /// It can be read from when that has ended.
    alarm: OwnedFd,
    members: Members,
    network: File,
    addresses: Vec<IpNet>,
    gateway: Option<Gateway>,
    cgroup: Option<Cgroup>,
    /// The keeper's children that have no use afterwards: the relay, and loads in its cgroup.
    companions: Vec<Life>,
}

pub struct Ward {
    /// The experiment's, in which the user's commands run.
    pub directory: PathBuf,
    handle: Handle,
    host: usize,
    layout: Layout,
    nature: Nature,
    is_transient: bool,
    journal: Journal,
    controllers: Vec<Controller>,
    /// A process has no cgroup to itself, and is moved into this one while it is limited.
    lodging: Option<Vec<Home>>,
    /// Those that a relay would have to pass on.
    ports: Vec<u16>,
    machine_network: File,
    /// From when on its log is wanted, in seconds since 1970.
    log_since: f64,
    log_follower: Option<Life>,
    term: Option<Term>,
    has_begun: bool,
    /// The manager is to be told of the next signal that ends it, and it stays down until it is started.
    is_kept_down: bool,
    /// How it has ended, if it was down when it was to be taken over.
    untold_end: Option<i32>,
    next_look: Option<Instant>,
}

fn seconds_since_1970() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn end(child: &Life, signal: i32) {
    if child.is_alive() {
        // It may just have ended.
        let _ = process::send_signal(child.pid(), signal);
    }
}

impl Ward {
    pub fn new(found: Found, variant: &Variant, means: &Means, directory: &Path, journal: &Journal) -> Result<Self> {
        let (Found { host, handle, is_transient, .. }, Variant { experiment, layout, .. }) = (found, variant);
        let place = &layout.hosts[host];
        let own = experiment.faults.iter().filter(|fault| faults::reach(fault, layout).contains(&host));
        let controllers = Vec::from_iter(own.filter_map(faults::controller_for).collect::<BTreeSet<_>>());
        let lodging = means.cgroup.as_ref().filter(|_| !controllers.is_empty() && !handle.is_managed());
        let lodging = lodging.map(|all| all.child(&place.name)).transpose()?;
        let fronted = faults::message::fronted_ports(experiment, layout).remove(&host).unwrap_or_default();
        let ready = experiment.nodes[&place.group].ready.as_ref();
        let of_workload = experiment.workload.iter().flat_map(|workload| workload.ports_on(host, layout));
        let ports = of_workload.chain(fronted.into_keys());
        let wants_whole_log = is_transient || ready.is_some_and(|ready| ready.log.is_some());
        Ok(Self {
            directory: directory.into(),
            handle,
            host,
            layout: layout.clone(),
            nature: place.existing.unwrap_or_default(),
            is_transient,
            journal: journal.of(&place.name),
            controllers,
            lodging: lodging.map(|cgroup| cgroup.homes().cloned().collect()),
            ports: Vec::from_iter(ports.collect::<BTreeSet<_>>()),
            machine_network: process::network_of("self")?,
            log_since: if wants_whole_log { 0.0 } else { seconds_since_1970() },
            log_follower: None,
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
        self.term.as_ref().map(|term| term.addresses.clone()).unwrap_or_default()
    }

    pub fn owner_of_network(&self) -> Option<Pid> {
        self.term.as_ref().filter(|_| !self.nature.shares_network).map(|term| term.life.pid())
    }

    fn has_ended(&self) -> bool {
        let is_due = |alarm| poll(&mut [PollFd::new(alarm, PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        self.alarm().is_some_and(is_due)
    }

    /// That it has ended, or that somebody else has started it.
    pub fn news(&mut self, limits: &mut Limits) -> Result<Option<Event>> {
        let (has_ended, next) = (self.has_ended(), || Instant::now() + Duration::from_millis(LOOK_EVERY.into()));
        if let Some(term) = self.term.take_if(|_| has_ended) {
            term.companions.iter().for_each(|companion| end(companion, libc::SIGTERM));
            drop(term.gateway);
            limits.vacate(|| {
                let (status, was_oom_killed) = self.handle.ending(&term.life);
                self.untold_end = Some(status);
                was_oom_killed
            });
            // What cannot be put back now stays in the journal, and the run goes on.
            [NETWORK, CGROUP, OOM_SCORE, OPEN_FILES, PAUSE].into_iter().for_each(|key| drop(self.journal.settle(key)));
        }
        if let Some(status) = self.untold_end.take() {
            self.next_look = (!self.is_kept_down && !matches!(self.handle, Handle::Process(_))).then(next);
            return Ok(Some(Event::Exited(status)));
        }
        if self.next_look.is_none_or(|time| time > Instant::now()) {
            return Ok(None);
        }
        let is_back = self.handle.look().is_ok_and(|sight| sight.life().is_some());
        self.next_look = (!is_back).then(next);
        Ok(is_back.then_some(Event::Returned))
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
        let sight = if is_first { self.handle.look() } else { self.handle.start(&self.machine_network) }?;
        (self.is_kept_down, self.next_look) = (false, None);
        self.follow_log(sight.life(), starter)?;
        let Some(life) = sight.life() else {
            self.untold_end = Some(sight.status.unwrap_or(UNKNOWN_STATUS));
            return Ok(None);
        };
        starter.account.variables.retain(|(name, _)| name != "NODE_PID");
        starter.account.variables.push(("NODE_PID".into(), life.pid().to_string()));
        match self.begin_term(life.clone(), &mut starter.limits) {
            Err(error) if life.is_alive() => return Err(error),
            Err(_) if self.term.is_none() => self.untold_end = Some(self.handle.ending(&life).0),
            _ => {}
        }
        Ok(self.term.as_ref().map(|term| term.members.clone()))
    }

    /// From the start of this life, so that nothing is told twice.
    fn follow_log(&mut self, life: Option<Life>, starter: &Starter) -> Result<()> {
        self.log_follower.take().iter().for_each(|follower| end(follower, libc::SIGKILL));
        let born = life.map_or(0.0, |life| seconds_since_1970() - life.age() - 0.05);
        let Some(mut command) = self.handle.log_follower(born.max(self.log_since)) else { return Ok(()) };
        (self.log_follower, self.log_since) =
            (Life::of(tools::begin(&mut command, [starter.log.as_fd(); 2])?), seconds_since_1970());
        Ok(())
    }

    fn open_cgroup(&self, pid: Pid) -> Result<Option<Cgroup>> {
        let own = || self.controllers.iter().map(|&it| self.handle.home(pid, it)).collect::<Result<Vec<_>>>();
        match &self.lodging {
            _ if self.controllers.is_empty() => Ok(None),
            Some(homes) => Cgroup::open(homes).map(Some),
            None => Cgroup::borrow(&own()?).map(Some),
        }
    }

    fn begin_term(&mut self, life: Life, limits: &mut Limits) -> Result<()> {
        let pid = life.pid();
        let (alarm, network) = (process::descriptor_of(pid)?, process::network_of(pid)?);
        let (members, cgroup) = (survey::vet(&self.handle, pid)?, self.open_cgroup(pid)?);
        let is_of_machine = network.metadata()?.ino() == self.machine_network.metadata()?.ino();
        ensure!(self.nature.shares_network || !is_of_machine, "it has started in the host's own network");
        let (mut addresses, mut companions) = (Vec::new(), Vec::new());
        if !self.nature.shares_network {
            addresses = gateway::addresses_in(&network)?;
        } else if !self.ports.is_empty() {
            let (listeners, keeper) = (relay::listen(&self.ports)?, Pid::this());
            let serve = || {
                process::reset_signals()
                    .and_then(|()| tools::die_with(keeper, SIGKILL))
                    .and_then(|()| relay::serve(listeners, &network))
            };
            companions.extend(Life::of(process::fork(|| i32::from(serve().is_err()))?));
        }
        self.term = Some(Term { life, alarm, members, network, addresses, gateway: None, cgroup, companions });
        let all = Controller::ALL.map(Resource::Of).into_iter().chain([Resource::OpenFiles]);
        all.filter(|&resource| limits.has_any(|it| it == resource)).try_for_each(|it| self.prepare_limit(it))?;
        limits.occupy(self.open_cgroup(pid)?, &self.term()?.members)
    }

    pub fn route(&mut self, table: &[Vec<IpNet>]) -> Result<()> {
        let Some(term) = self.term.as_mut().filter(|_| !self.nature.shares_network) else { return Ok(()) };
        let mut route = || {
            if term.gateway.is_none() {
                self.journal.write(NETWORK, &Undo::Disconnect(term.life.clone(), term.network.metadata()?.ino()))?;
                term.gateway = Some(Gateway::open(&term.network, term.addresses.clone(), self.host, &self.layout)?);
            }
            term.gateway.iter_mut().try_for_each(|gateway| gateway.route(table))
        };
        let done = route();
        if term.life.is_alive() { done } else { Ok(()) }
    }

    /// Journals what the request is about to change.
    pub fn prepare_for(&mut self, request: &Request) -> Result<()> {
        let may_end_it = matches!(
            request,
            Request::Signal(_) | Request::Limit(_, _, Some(_)) | Request::Run(Job::Flip(..) | Job::FailCalls(..))
        );
        if may_end_it && self.term.is_some() && !self.journal.has(START) {
            self.pledge_start(None)?;
        }
        match request {
            Request::Limit(_, resource, Some(_)) => self.prepare_limit(*resource),
            _ => Ok(()),
        }
    }

    fn pledge_start(&self, asked_to_end: Option<Life>) -> Result<()> {
        let is_wanted = self.handle.can_start() && !self.is_transient;
        if is_wanted { self.journal.write(START, &Undo::Start(self.handle.clone(), asked_to_end)) } else { Ok(()) }
    }

    fn prepare_limit(&self, resource: Resource) -> Result<()> {
        let Some(Term { members, cgroup, life, .. }) = &self.term else { return Ok(()) };
        let note = |key, knob: Knob| {
            let values = members.all().into_iter().filter_map(|pid| Life::of(pid).zip(knob.read(pid)));
            self.journal.write(key, &Undo::Knobs(knob, values.collect()))
        };
        if resource == Resource::OpenFiles && !self.journal.has(OPEN_FILES) {
            note(OPEN_FILES, Knob::OpenFiles)?;
        }
        // The kernel is to kill one of these, and not the keeper's child that takes the memory.
        if resource == Resource::Of(Controller::Memory) && !self.journal.has(OOM_SCORE) {
            note(OOM_SCORE, Knob::OomScore)?;
            members.all().into_iter().try_for_each(|pid| Knob::OomScore.set(pid, 1000))?;
        }
        let is_new = matches!(resource, Resource::Of(_)) && !self.journal.has(CGROUP);
        let (Some(cgroup), boot) = (cgroup.as_ref().filter(|_| is_new), manager::boot()) else { return Ok(()) };
        if self.lodging.is_none() {
            return self.journal.write(CGROUP, &Undo::Limits { boot, settings: cgroup.settings() });
        }
        let way_back = |home: &Home| {
            let origin = Home::of(life.pid(), home.controller())?;
            let is_elsewhere = |&pid: &Pid| Home::of(pid, home.controller()).is_ok_and(|it| it.path() != origin.path());
            ensure!(!members.all().iter().any(is_elsewhere), "its processes are in several cgroups");
            Ok((home.path().into(), origin.path().into()))
        };
        let groups = cgroup.homes().map(way_back).collect::<Result<_>>()?;
        self.journal.write(CGROUP, &Undo::MoveBack { boot, groups })?;
        // A parent is moved before its children are listed, so that none is born outside meanwhile.
        cgroup.add(life.pid())?;
        members
            .all()
            .into_iter()
            .try_for_each(|pid| cgroup.add(pid).or_else(|error| Life::of(pid).map_or(Ok(()), |_| Err(error))))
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
        match signal {
            libc::SIGTERM if self.is_kept_down && self.handle.is_managed() => self.handle.stop(false).map(|()| 1),
            libc::SIGKILL if self.is_kept_down => {
                // It is as good as dead from now, however long its manager takes.
                let count = processes::freeze(members)?.len();
                self.handle.stop(true)?;
                Ok(if life.is_alive() { processes::signal_all(members, signal).unwrap_or(count) } else { count })
            }
            libc::SIGCONT => {
                processes::signal_all(members, signal).and_then(|count| self.journal.forget(PAUSE).map(|()| count))
            }
            _ => processes::signal_all(members, signal),
        }
    }

    pub fn pledge(&self, firing: u64, command: Option<String>, variables: Vec<(String, String)>) -> Result<()> {
        let key = format!("command-{firing}");
        let Some(line) = command else { return self.journal.forget(&key) };
        let network = self.owner_of_network().and_then(Life::of);
        self.journal.write(&key, &Undo::Command(Shell { line, directory: self.directory.clone(), variables }, network))
    }

    pub fn note_job(&mut self, job: &Job, pid: Pid) {
        if let (Job::Spin(_) | Job::Leak(_), Some(term)) = (job, &mut self.term) {
            term.companions.extend(Life::of(pid));
        }
    }

    /// In the job's own process: takes that to where the node is, and has `work` do the rest.
    pub fn carry_out(&self, job: &Job, keeper: Pid, work: impl Fn(&Job) -> Result<String>) -> Result<String> {
        tools::die_with(keeper, SIGKILL)?;
        let visit = || match &self.term {
            Some(term) => process::join_network(&term.network),
            None if self.nature.shares_network => process::join_network(&self.machine_network),
            None => Ok(()),
        };
        // The keeper's address leads to the node only through a gateway or a relay.
        let has_gateway = self.term.as_ref().is_some_and(|term| term.gateway.is_some());
        let nearby = |address: &SocketAddr| {
            let own =
                self.addresses().into_iter().map(|it| it.addr()).find(|it| it.is_ipv4() && !address.ip().is_loopback());
            self.term()?;
            visit().map(|()| SocketAddr::new(own.unwrap_or(Ipv4Addr::LOCALHOST.into()), address.port()))
        };
        match job {
            Job::Shell(_) | Job::LoggedShell(_) => visit().and_then(|()| tools::tethered(keeper, || work(job))),
            Job::AwaitPort(address) if !has_gateway || address.ip().is_loopback() => {
                work(&Job::AwaitPort(nearby(address)?))
            }
            Job::Fetch { address, path } => work(&Job::Fetch { address: nearby(address)?, path: path.clone() }),
            // The node's files are where it sees them.
            Job::Flip(flip, seed) => {
                let Term { members, alarm, .. } = self.term()?;
                let all = members.all();
                setns(alarm, CloneFlags::CLONE_NEWNS)?;
                sandbox::make_proc_writable().and_then(|()| flip.strike(&all, Dice::new(*seed, 0)))
            }
            Job::FailCalls(calls, seed) => {
                let Term { members, life, .. } = self.term()?;
                calls.strike(&members.all(), &fs::read_link(format!("/proc/{}/cwd", life.pid()))?, Dice::new(*seed, 0))
            }
            _ => work(job),
        }
    }
}
