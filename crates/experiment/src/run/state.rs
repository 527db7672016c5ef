//! What every part of a run needs: the experiment, the clock, the recorder, and the way to end the run.

use super::clock::ServiceRunClock;
use crate::file::ExperimentVariant;
use anyhow::{Error, Result};
use results::service::{ExperimentRecorderHandle, ServiceEventRecord};
use spec::layout::ExperimentHostList;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio::time::Instant;
use workload::WorkloadControl;

/// The services that all tasks of one run of an experiment use.
pub struct ExperimentRunContext {
    pub variant: ExperimentVariant,
    pub seed: u64,
    pub clock: ServiceRunClock,
    pub recorder: ExperimentRecorderHandle,
    pub workload: Arc<WorkloadControl>,
    pub firings: FiringCounter,
    /// Lines for the terminal that have not been shown yet.
    announcements: RefCell<Vec<String>>,
    fatal_errors: mpsc::UnboundedSender<Error>,
}

impl ExperimentRunContext {
    /// Starts the run's clock. The receiver gets the errors that are to end the run.
    pub fn new(
        variant: ExperimentVariant,
        seed: u64,
        recorder: ExperimentRecorderHandle,
        firings: FiringCounter,
    ) -> (Self, mpsc::UnboundedReceiver<Error>) {
        let (fatal_errors, receiver) = mpsc::unbounded_channel();
        let workload = Arc::new(WorkloadControl::new(variant.experiment.workloads(), &variant.layout));
        let clock = ServiceRunClock::start();
        let announcements = RefCell::default();
        (Self { variant, seed, clock, recorder, workload, firings, announcements, fatal_errors }, receiver)
    }

    pub fn layout(&self) -> &ExperimentHostList {
        &self.variant.layout
    }

    /// Sets when the measured time begins, and records that.
    pub fn set_measurement_start(&self, start: Instant) {
        let uptime = self.clock.set_measurement_start(start);
        self.recorder.record(ServiceEventRecord::MeasurementStart(uptime.as_secs_f64()));
    }

    /// Runs a task in the background. If it fails, the run ends with its error.
    pub fn spawn(&self, task: impl Future<Output = Result<()>> + 'static) {
        let fatal_errors = self.fatal_errors.clone();
        tokio::task::spawn_local(async move {
            if let Err(error) = task.await {
                // Sending fails only if the run has ended already.
                let _ = fatal_errors.send(error);
            }
        });
    }

    /// Ends the run with an error.
    pub fn fail(&self, error: Error) {
        // Sending fails only if the run has ended already.
        let _ = self.fatal_errors.send(error);
    }

    /// Queues a line for the terminal, with the measured time in front of it.
    pub fn announce(&self, text: String) {
        self.relay_announcement(format!("{:6.1} s  {text}", self.clock.measured_s()));
    }

    /// Queues a line for the terminal that has its time already, since another machine has announced it.
    pub fn relay_announcement(&self, line: String) {
        self.announcements.borrow_mut().push(line);
    }

    /// Removes and returns the lines that are queued for the terminal.
    pub fn take_announcements(&self) -> Vec<String> {
        self.announcements.take()
    }
}

/// Numbers the firings of faults in a run, and knows whether any fault has fired.
#[derive(Default)]
pub struct FiringCounter {
    count: Cell<u64>,
    id_offset: u64,
    on_first_firing: Option<Box<dyn Fn()>>,
}

impl FiringCounter {
    /// A counter for the controller, which has to tell its remote agents of the first firing.
    pub fn for_controller(on_first_firing: impl Fn() + 'static) -> Self {
        Self { on_first_firing: Some(Box::new(on_first_firing)), ..Self::default() }
    }

    /// A counter for a remote agent, whose ids must differ from those that the controller sends it.
    pub fn for_agent() -> Self {
        Self { id_offset: 1 << 32, ..Self::default() }
    }

    /// Counts a firing, and returns its id.
    pub fn next_id(&self) -> u64 {
        self.count.update(|count| count + 1);
        if let (1, Some(notify)) = (self.count.get(), &self.on_first_firing) {
            notify();
        }
        self.id_offset + self.count.get()
    }

    /// Takes note that a fault has fired on another machine.
    pub fn note_remote_firing(&self) {
        self.count.update(|count| count.max(1));
    }

    pub fn has_any_fired(&self) -> bool {
        self.count.get() > 0
    }
}
