//! The life of a node: set-up, start, readiness, end and restart.

use super::diary::Diary;
use super::stage::{Act, Shared, Stage};
use crate::file::Variant;
use crate::file::types::{Group, Restart};
use crate::file::values::or_millis;
use crate::host::protocol::{Answer, Event, Job, Request};
use crate::host::{Host, describe_status};
use crate::remote::{Call, Role};
use crate::sensors;
use anyhow::{Context, Result, anyhow, bail};
use regex::Regex;
use results::service::Record;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub is_running: bool,
    pub is_ready: bool,
    /// It has started or joined, and has not left.
    pub is_member: bool,
    /// How often it has been started.
    pub life: u64,
    /// How many faults hold it paused.
    pub pauses: u32,
    /// When it last left, in seconds.
    pub left_s: f64,
    /// How it last ended, as a shell would say.
    pub status: i32,
    pub was_ended_by_fault: bool,
    /// When it was last started, if that was not at the beginning.
    #[serde(skip)]
    pub restarted: Option<tokio::time::Instant>,
    /// In a row.
    pub failed_starts: u32,
    /// Its policy is about to start it.
    pub will_restart: bool,
    /// A fault has started it with what is meant to be wrong.
    pub may_fail: bool,
    /// The life that something else last began while a fault was keeping it down, and when, in seconds.
    pub escape: Option<(u64, f64)>,
    is_set_up: bool,
    /// A fault is ending it, and says whether the restart policy may then bring it back.
    doomed: Option<bool>,
    has_logged_ready: bool,
}

impl State {
    pub fn is_doomed(&self) -> bool {
        self.doomed.is_some()
    }
}

pub struct Node {
    pub name: Arc<str>,
    pub host: Host,
    pub state: watch::Sender<State>,
    /// Those that a node has in its own networks, if it was there already.
    pub addresses: RefCell<Vec<ipnet::IpNet>>,
    diary: RefCell<Diary>,
}

impl Node {
    pub fn new(name: &str, host: Host) -> Self {
        let (state, addresses, diary) = Default::default();
        Self { name: name.into(), host, state, addresses, diary }
    }

    pub fn now(&self) -> State {
        *self.state.borrow()
    }

    pub async fn until(&self, holds: impl FnMut(&State) -> bool) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.state.subscribe().wait_for(holds).await;
    }

    /// A message about the node, followed by the end of its log.
    pub fn with_log(&self, message: &str) -> String {
        format!("{} {message}; {}", self.name, self.diary.borrow().log_ending())
    }

    pub fn notes(&self) -> impl Iterator<Item = String> + use<> {
        self.diary.borrow().notes(&self.name)
    }
}

impl Stage {
    pub(super) fn group_of(&self, node: usize) -> &Group {
        &self.variant.experiment.nodes[&self.variant.layout.hosts[node].group]
    }

    pub(super) fn hear(&'static self, index: usize, event: Event) {
        match event {
            Event::Log(text) => self.log(index, &text),
            Event::Exited(status) => self.bury(index, status),
            Event::Returned { was_kept_down } => self.spawn(self.welcome_back(index, was_kept_down)),
            Event::Reply(..) => {}
        }
    }

    fn log(&self, index: usize, text: &str) {
        let (node, time_s, mut records) = (&self.nodes[index], self.age(), Vec::new());
        for line in text.lines() {
            self.show_log_line(index, line);
            if node.diary.borrow_mut().add(line) {
                records.push(Record::Log { time_s, node: node.name.clone(), line: line.into() });
            }
        }
        self.recorder.record_all(records);
    }

    fn bury(&'static self, index: usize, status: i32) {
        let (node, group) = (&self.nodes[index], self.group_of(index));
        let (before, was_ended_by_fault) = (node.now(), node.now().doomed.is_some());
        node.state.send_replace(State {
            is_running: false,
            is_ready: false,
            pauses: 0,
            status,
            was_ended_by_fault,
            doomed: None,
            ..before
        });
        sensors::note_state(self, index);
        let restarts = before.doomed.unwrap_or(true)
            && (group.restart == Restart::Always || (group.restart == Restart::OnFailure && status != 0));
        let is_managers_turn = before.doomed.unwrap_or(true) && status != 0 && self.manager_restarts(index);
        node.state.send_modify(|state| state.will_restart = restarts || is_managers_turn);
        self.control.set_up(index, false);
        if before.doomed.is_none() && *self.act.borrow() > Act::Starting {
            self.count_failed_start(index, before, status);
            node.diary.borrow_mut().exits.push((self.now(), status));
            self.announce(format!("{} ended by itself with {}", node.name, describe_status(status)));
        }
        let could_not_run = before.life == 1 && matches!(status, 126 | 127);
        if restarts {
            self.spawn(async move {
                sleep(or_millis(group.restart_delay, 500)).await;
                // A fault may have started it, or have made it leave.
                if node.now().life == before.life && node.now().is_member { self.start(index).await } else { Ok(()) }
            });
        } else if before.doomed.is_none()
            && status != 0
            && !(is_managers_turn && *self.act.borrow() == Act::Starting)
            && (self.firings.get() == 0 || could_not_run)
        {
            // Whatever was measured from here on would be of another experiment than the one that was asked for.
            let when = match (before.is_ready, self.firings.get()) {
                (false, _) => "before it was ready",
                (true, 0) => "before any fault",
                (true, _) => "as its command could not be run",
            };
            let reason = node.with_log(&format!("ended with {} {when}", describe_status(status)));
            match &self.role {
                Role::Agent(understudy) if !could_not_run && *self.act.borrow() > Act::Starting => {
                    understudy.report_early_end(self, reason)
                }
                _ => self.spawn(async move { Err(anyhow!(reason)) }),
            }
        }
    }

    /// Does not wait until it is ready.
    pub async fn start(&'static self, index: usize) -> Result<()> {
        let (node, group) = (&self.nodes[index], self.group_of(index));
        node.state.send_modify(|state| {
            (state.is_member, state.life, state.was_ended_by_fault) = (true, state.life + 1, false);
            state.restarted = (*self.act.borrow() > Act::Starting).then(tokio::time::Instant::now);
            state.will_restart = true;
        });
        for command in group.setup.iter().filter(|_| !node.now().is_set_up) {
            let done = node.host.begin(Job::LoggedShell(command.clone())).finish().await;
            done.or_else(|error| bail!(node.with_log(&format!("could not be set up: {error}"))))?;
        }
        let Variant { experiment, layout, .. } = &self.variant;
        if !node.now().is_set_up
            && crate::faults::equipment(&experiment.faults, layout, index).disk.is_some_and(|disk| disk.loses_power)
        {
            // A machine was set up long before it loses power.
            node.host
                .begin(Job::Sync)
                .finish()
                .await
                .with_context(|| format!("cannot sync the disk of {}", node.name))?;
        }
        node.state
            .send_modify(|state| (state.is_set_up, state.is_running, state.has_logged_ready) = (true, true, false));
        if let Some(pattern) =
            group.ready.as_ref().and_then(|ready| ready.log.as_ref()).map(|pattern| Regex::new(pattern)).transpose()?
        {
            self.watch_logs(move |other, line| {
                let matches = other == index && pattern.is_match(line);
                !node.state.send_if_modified(|state| {
                    state.has_logged_ready |= matches;
                    matches
                })
            });
        }
        let started = node.host.ask(Request::Start(group.command.clone())).await;
        node.state.send_modify(|state| state.is_running &= started.is_ok());
        if let Answer::Addresses(addresses) = started.with_context(|| format!("cannot start {}", node.name))? {
            self.route(index, addresses).await?;
        }
        sensors::note_state(self, index);
        let life = node.now().life;
        self.spawn(async move {
            tokio::select! {
                biased;
                () = node.until(|state| !state.is_running || state.life != life) => {}
                () = self.probe(index) => {
                    node.state.send_modify(|state| state.is_ready = true);
                    self.control.set_member(index, true);
                    self.control.set_up(index, true);
                }
            }
            Ok(())
        });
        Ok(())
    }

    /// Ends when the node is ready.
    async fn probe(&self, index: usize) {
        let (node, Some(ready)) = (&self.nodes[index], &self.group_of(index).ready) else { return };
        node.until(|state| ready.log.is_none() || state.has_logged_ready).await;
        let by_port = ready.port.map(|port| Job::AwaitPort((self.variant.layout.hosts[index].address, port).into()));
        for job in by_port.into_iter().chain(ready.command.clone().map(Job::Shell)) {
            // A command may hang on a server that is half started.
            while !matches!(timeout(Duration::from_secs(10), node.host.begin(job.clone()).finish()).await, Ok(Ok(_))) {
                sleep(RETRY).await;
            }
        }
    }

    /// Fails if the node, which has been started, ends for good or takes too long.
    async fn await_ready(&self, index: usize) -> Result<()> {
        let (node, group) = (&self.nodes[index], self.group_of(index));
        let Some(ready) = &group.ready else { return Ok(()) };
        let limit = or_millis(ready.timeout, 30_000);
        let comes_back = group.restart != Restart::Never || self.manager_restarts(index);
        if timeout(limit, node.until(|state| state.is_ready || !(state.is_running || comes_back))).await.is_ok() {
            let State { is_ready, status, .. } = node.now();
            return if is_ready {
                Ok(())
            } else {
                bail!(node.with_log(&format!("ended with {} before it was ready", describe_status(status))))
            };
        }
        let mut why = String::new();
        if let Some(port) = ready.port {
            let local = node.host.begin(Job::AwaitPort((std::net::Ipv4Addr::LOCALHOST, port).into())).finish();
            let own = node.host.begin(Job::AwaitPort((self.variant.layout.hosts[index].address, port).into())).finish();
            why = match tokio::join!(timeout(4 * RETRY, local), timeout(4 * RETRY, own)) {
                (_, Ok(_)) => why,
                (Ok(_), _) => {
                    format!(": it listens on port {port} of its loopback only, and has to on $NODE_IP or 0.0.0.0")
                }
                _ => format!(": nothing listens on port {port}"),
            };
        }
        if let Some(command) = ready.command.clone().filter(|_| why.is_empty())
            && let Ok(Err(error)) = timeout(Duration::from_secs(2), node.host.begin(Job::Shell(command)).finish()).await
        {
            why = format!(": its ready command gives {error}");
        }
        bail!(node.with_log(&format!("was not ready within {limit:?}{why}")))
    }

    pub async fn signal(&self, index: usize, signal: i32) -> Result<String> {
        let count = self.nodes[index].host.ask(Request::Signal(signal)).await?.text();
        Ok(format!("{count} process{}", if count == "1" { "" } else { "es" }))
    }

    /// A fault is about to end the node, so no other is to pick it.
    pub fn doom(&self, index: usize, may_restart: bool) {
        self.nodes[index].state.send_modify(|state| state.doomed = Some(may_restart));
        self.control.set_up(index, false);
    }

    /// Kills a node, if it has not ended within `grace` after `SIGTERM`. Says what became of it.
    pub async fn end(&self, index: usize, grace: Option<Duration>, may_restart: bool) -> Result<String> {
        let (node, life) = (&self.nodes[index], self.nodes[index].now().life);
        self.doom(index, may_restart);
        if !may_restart && self.variant.layout.hosts[index].existing.is_some() {
            node.host.ask(Request::KeepDown).await?;
        }
        let has_ended = || node.until(|state| !state.is_running || state.life != life);
        if let Some(grace) = grace {
            let processes = self.signal(index, libc::SIGTERM).await?;
            // One that is paused would not get it. It may be gone already.
            let _ = self.signal(index, libc::SIGCONT).await;
            if timeout(grace, has_ended()).await.is_ok() {
                return Ok(format!(
                    "{processes} got SIGTERM, and it ended with {}",
                    describe_status(node.now().status)
                ));
            }
        }
        let processes = self.signal(index, libc::SIGKILL).await?;
        has_ended().await;
        Ok(format!("{processes} killed{}", grace.map(|grace| format!(", {grace:?} after SIGTERM")).unwrap_or_default()))
    }

    /// Takes a node that has ended out of the service, with all that it has stored.
    pub async fn forget(&self, index: usize) -> Result<()> {
        let node = &self.nodes[index];
        node.state.send_modify(|state| (state.is_member, state.is_set_up, state.left_s) = (false, false, self.now()));
        node.host.ask(Request::Wipe).await.map(drop)
    }

    /// When the workload has stored its data.
    pub async fn run_preludes(&self) -> Result<()> {
        let run = async |index: usize| {
            let node = &self.nodes[index];
            for command in self.group_of(index).before_run.iter().filter(|_| node.now().is_running) {
                let done = node.host.begin(Job::LoggedShell(command.clone())).finish().await;
                done.or_else(|error| bail!(node.with_log(&format!("failed in before_run with {error}"))))?;
            }
            Ok(())
        };
        futures_util::future::try_join_all(self.variant.layout.nodes_here().map(&run)).await.map(drop)
    }

    pub async fn bring_up(self: Shared, index: usize) -> Result<()> {
        self.start(index).await?;
        self.await_ready(index).await
    }

    pub(super) async fn start_all(self: Shared) -> Result<()> {
        let layout = &self.variant.layout;
        let bring_up = |index: usize| async move {
            for other in
                layout.named(&self.group_of(index).after).into_iter().filter(|&other| !layout.hosts[other].is_spare)
            {
                // One that has done its work and ended is as good as ready.
                self.nodes[other]
                    .until(|state| state.is_ready || (state.is_set_up && !state.is_running && state.status == 0))
                    .await;
            }
            match self.agent_of(index) {
                Some((troupe, machine)) => troupe.ask(machine, Call::BringUp(index)).await,
                None => self.bring_up(index).await,
            }
        };
        let first = (0..layout.nodes().len()).filter(|&index| !layout.hosts[index].is_spare);
        futures_util::future::try_join_all(first.map(bring_up)).await.map(drop)
    }
}
