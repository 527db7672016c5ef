//! What the tasks of a run share.

use super::node_state::NodeHandle;
use crate::faults::FaultRegistry;
use crate::file::ExperimentVariant;
use crate::file::fault::Fault;
use crate::remote::{AgentPool, CONTROLLER, MachineRole, trigger_machine};
use crate::runner::NodeProxies;
use anyhow::{Context, Error, Result};
use network::{EmulatedSwitch, NetworkEmulator};
use results::service::ResultsRecorder;
use serde::{Deserialize, Serialize};
use std::cell::{Cell, RefCell};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::Instant;
use workload::WorkloadControl;

/// The parts of a run, in order.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum RunPhase {
    Starting,
    Measuring,
    /// The time is up, and the last operations get their answers.
    Draining,
    /// Faults are taken back, so that the data can be read.
    Recovering,
}

/// Is shown each line of each node's log, with the node's index, until it returns false.
type LogWatcher = Box<dyn FnMut(usize, &str) -> bool>;

/// Tasks borrow it for as long as the run lasts, which is as long as its process.
pub type RunContextRef = &'static RunContext;

pub struct RunContext {
    pub variant: ExperimentVariant,
    pub seed: u64,
    pub role: MachineRole,
    /// One for each host.
    pub nodes: Vec<NodeHandle>,
    pub recorder: ResultsRecorder,
    pub emulator: Option<NetworkEmulator>,
    pub proxies: NodeProxies,
    pub faults: FaultRegistry,
    pub workload_control: Arc<WorkloadControl>,
    pub phase: watch::Sender<RunPhase>,
    /// How many faults have fired.
    pub firing_count: Cell<u64>,
    /// The index of each fault that has been applied, and the hosts that it hit.
    pub applied_faults: broadcast::Sender<(usize, Vec<usize>)>,
    /// Lines for the terminal that have not been shown yet.
    pub announcements: RefCell<Vec<String>>,
    pub(super) started_at: Instant,
    pub(super) measurement_start: Cell<Instant>,
    pub(super) log_watchers: RefCell<Vec<LogWatcher>>,
    pub(super) fatal_errors: mpsc::UnboundedSender<Error>,
}

impl RunContext {
    /// Seconds since the run's first step.
    pub fn uptime_s(&self) -> f64 {
        self.started_at.elapsed().as_secs_f64()
    }

    /// Seconds since the measured time began.
    pub fn measured_s(&self) -> f64 {
        self.measurement_start.get().elapsed().as_secs_f64()
    }

    pub fn instant_at(&self, time: Duration) -> Instant {
        self.measurement_start.get() + time
    }

    pub fn instant_at_uptime(&self, age: f64) -> Instant {
        self.started_at + Duration::from_secs_f64(age.max(0.0))
    }

    /// Of the measured time.
    pub fn set_measurement_start(&self, origin: Instant) {
        self.measurement_start.set(origin);
        self.recorder
            .record(results::service::ExperimentRecord::MeasurementStart((origin - self.started_at).as_secs_f64()));
    }

    /// Goes on to an act, on every machine, and never back.
    pub fn enter_phase(&self, phase: RunPhase) {
        if phase > *self.phase.borrow() {
            self.role.agent_pool().inspect(|pool| pool.enter_phase(phase));
            self.phase.send_replace(phase);
        }
    }

    /// Counts a firing, and gives its id. An agent's own are kept apart from those that it is told of.
    pub fn next_firing_id(&self) -> u64 {
        let count = self.firing_count.replace(self.firing_count.get() + 1) + 1;
        self.role.agent_pool().filter(|_| count == 1).inspect(|pool| pool.notify_first_firing());
        if matches!(self.role, MachineRole::Agent(_)) { count + (1 << 32) } else { count }
    }

    /// For a host that is on an agent's machine, if this is the controller.
    pub fn agent_for(&self, host: usize) -> Option<(&AgentPool, usize)> {
        self.role
            .agent_pool()
            .zip(Some(self.variant.layout.hosts[host].machine).filter(|&machine| machine != CONTROLLER))
    }

    /// Whether it is this machine that fires the fault.
    pub fn owns_trigger(&self, fault: &Fault) -> bool {
        let own = self.variant.layout.local_nodes().next().map(|node| self.variant.layout.hosts[node].machine);
        matches!(self.role, MachineRole::Standalone)
            || trigger_machine(fault, &self.variant) == own.unwrap_or(CONTROLLER)
    }

    pub fn switch(&self) -> Result<MutexGuard<'_, EmulatedSwitch>> {
        self.emulator.as_ref().map(NetworkEmulator::switch).context("the network is not emulated")
    }

    /// What a reader should know of this machine's part in the run.
    pub fn record_final_notes(&self) {
        self.nodes.iter().flat_map(NodeHandle::notes).for_each(|note| self.recorder.note(note));
        if let frames @ 1.. = self.switch().map_or(0, |switch| switch.overflow) {
            let text =
                format!("The network emulator could not keep up, and lost {frames} frames that no fault asked for.");
            self.recorder.note(text);
        }
    }

    pub async fn wait_for_phase(&self, phase: RunPhase) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }

    /// Runs beside everything else. An error ends the run.
    pub fn spawn(&'static self, task: impl Future<Output = Result<()>> + 'static) {
        tokio::task::spawn_local(async { task.await.map_err(|error| self.fail(error)) });
    }

    /// Ends the run.
    pub fn fail(&self, error: Error) {
        // It may have ended already.
        let _ = self.fatal_errors.send(error);
    }

    pub fn notify_log_watchers(&self, host: usize, line: &str) {
        self.log_watchers.borrow_mut().retain_mut(|watcher| watcher(host, line));
    }

    pub fn watch_logs(&self, watcher: impl FnMut(usize, &str) -> bool + 'static) {
        self.log_watchers.borrow_mut().push(Box::new(watcher));
    }

    pub fn announce(&self, text: String) {
        self.announcements.borrow_mut().push(format!("{:6.1} s  {text}", self.measured_s()));
    }
}
