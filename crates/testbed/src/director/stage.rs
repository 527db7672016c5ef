//! What the tasks of a run share.

use super::node::Node;
use super::recorder::Recorder;
use crate::faults::Roster;
use crate::file::Variant;
use crate::file::fault::Fault;
use crate::network::{Emulator, Fronts, Switch};
use crate::remote::{CONTROLLER, Role, Troupe, machine_of_rule};
use crate::workload::Control;
use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use std::cell::{Cell, RefCell};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::Instant;

/// The parts of a run, in order.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Act {
    Starting,
    Measuring,
    /// The time is up, and the last operations get their answers.
    Draining,
    /// Faults are taken back, so that the data can be read.
    Healing,
}

/// Is shown each line of each node's log, with the node's index, until it returns false.
type LogWatcher = Box<dyn FnMut(usize, &str) -> bool>;

/// Tasks borrow it for as long as the run lasts, which is as long as its process.
pub type Shared = &'static Stage;

pub struct Stage {
    pub variant: Variant,
    pub seed: u64,
    pub role: Role,
    /// One for each host.
    pub nodes: Vec<Node>,
    pub recorder: Recorder,
    pub emulator: Option<Emulator>,
    pub fronts: Fronts,
    pub roster: Roster,
    pub control: Arc<Control>,
    pub act: watch::Sender<Act>,
    /// How many faults have fired.
    pub firings: Cell<u64>,
    /// The index of each fault that has been applied, and the hosts that it hit.
    pub begun: broadcast::Sender<(usize, Vec<usize>)>,
    /// Lines for the terminal that have not been shown yet.
    pub news: RefCell<Vec<String>>,
    pub(super) born: Instant,
    pub(super) origin: Cell<Instant>,
    pub(super) log_watchers: RefCell<Vec<LogWatcher>>,
    pub(super) failures: mpsc::UnboundedSender<Error>,
}

impl Stage {
    /// Seconds since the run's first step.
    pub fn age(&self) -> f64 {
        self.born.elapsed().as_secs_f64()
    }

    /// Seconds since the measured time began.
    pub fn now(&self) -> f64 {
        self.origin.get().elapsed().as_secs_f64()
    }

    pub fn instant_of(&self, time: Duration) -> Instant {
        self.origin.get() + time
    }

    pub fn instant_at_age(&self, age: f64) -> Instant {
        self.born + Duration::from_secs_f64(age.max(0.0))
    }

    /// Of the measured time.
    pub fn set_origin(&self, origin: Instant) {
        self.origin.set(origin);
        self.recorder.record(results::service::Record::Origin((origin - self.born).as_secs_f64()));
    }

    /// Goes on to an act, on every machine, and never back.
    pub fn enter(&self, act: Act) {
        if act > *self.act.borrow() {
            self.role.troupe().inspect(|troupe| troupe.enter(act));
            self.act.send_replace(act);
        }
    }

    /// Counts a firing, and gives its id. An agent's own are kept apart from those that it is told of.
    pub fn next_firing(&self) -> u64 {
        let count = self.firings.replace(self.firings.get() + 1) + 1;
        self.role.troupe().filter(|_| count == 1).inspect(|troupe| troupe.tell_of_first_firing());
        if matches!(self.role, Role::Agent(_)) { count + (1 << 32) } else { count }
    }

    /// For a host that is on an agent's machine, if this is the controller.
    pub fn agent_of(&self, host: usize) -> Option<(&Troupe, usize)> {
        self.role.troupe().zip(Some(self.variant.layout.hosts[host].machine).filter(|&machine| machine != CONTROLLER))
    }

    /// Whether it is this machine that fires the fault.
    pub fn watches(&self, fault: &Fault) -> bool {
        let own = self.variant.layout.nodes_here().next().map(|node| self.variant.layout.hosts[node].machine);
        matches!(self.role, Role::Alone) || machine_of_rule(fault, &self.variant) == own.unwrap_or(CONTROLLER)
    }

    pub fn switch(&self) -> Result<MutexGuard<'_, Switch>> {
        self.emulator.as_ref().map(Emulator::switch).context("the network is not emulated")
    }

    /// What a reader should know of this machine's part in the run.
    pub fn note_the_end(&self) {
        self.nodes.iter().flat_map(Node::notes).for_each(|note| self.recorder.note(note));
        if let frames @ 1.. = self.switch().map_or(0, |switch| switch.overflow) {
            let text =
                format!("The network emulator could not keep up, and lost {frames} frames that no fault asked for.");
            self.recorder.note(text);
        }
    }

    pub async fn until(&self, act: Act) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.act.subscribe().wait_for(|now| *now >= act).await;
    }

    /// Runs beside everything else. An error ends the run.
    pub fn spawn(&'static self, task: impl Future<Output = Result<()>> + 'static) {
        tokio::task::spawn_local(async { task.await.map_err(|error| self.fail(error)) });
    }

    /// Ends the run.
    pub fn fail(&self, error: Error) {
        // It may have ended already.
        let _ = self.failures.send(error);
    }

    pub fn show_log_line(&self, host: usize, line: &str) {
        self.log_watchers.borrow_mut().retain_mut(|watcher| watcher(host, line));
    }

    pub fn watch_logs(&self, watcher: impl FnMut(usize, &str) -> bool + 'static) {
        self.log_watchers.borrow_mut().push(Box::new(watcher));
    }

    pub fn announce(&self, text: String) {
        self.news.borrow_mut().push(format!("{:6.1} s  {text}", self.now()));
    }
}
