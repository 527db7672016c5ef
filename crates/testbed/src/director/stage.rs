//! What the tasks of a run share.

use super::node::Node;
use super::recorder::Recorder;
use crate::faults::Roster;
use crate::file::Variant;
use crate::network::{Emulator, Fronts};
use crate::workload::Control;
use anyhow::{Error, Result};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::Instant;

/// The parts of a run, in order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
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

    pub async fn until(&self, act: Act) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.act.subscribe().wait_for(|now| *now >= act).await;
    }

    /// Runs beside everything else. An error ends the run.
    pub fn spawn(&'static self, task: impl Future<Output = Result<()>> + 'static) {
        tokio::task::spawn_local(async { task.await.map_err(|error| self.failures.send(error)) });
    }

    pub fn watch_logs(&self, watcher: impl FnMut(usize, &str) -> bool + 'static) {
        self.log_watchers.borrow_mut().push(Box::new(watcher));
    }

    pub fn announce(&self, text: String) {
        self.news.borrow_mut().push(format!("{:6.1} s  {text}", self.now()));
    }
}
