//! The time and the phase of a run.

use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;

/// The phases of a run of a service experiment, in order.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum ServiceRunPhase {
    /// The nodes are starting, and the workload is storing its initial data.
    Starting,
    /// The workload is running and faults fire.
    Measuring,
    /// The measured time is over, and the last operations are getting their answers.
    Draining,
    /// Faults are being undone, so that the final data can be read.
    Recovering,
}

/// Keeps a run's phase and its two time scales: the uptime since the run began, and the measured time.
pub struct ServiceRunClock {
    started_at: Instant,
    measurement_start: Cell<Instant>,
    phase: watch::Sender<ServiceRunPhase>,
}

impl ServiceRunClock {
    pub fn start() -> Self {
        let now = Instant::now();
        Self { started_at: now, measurement_start: now.into(), phase: watch::Sender::new(ServiceRunPhase::Starting) }
    }

    /// The seconds since the run began on this machine.
    pub fn uptime_s(&self) -> f64 {
        self.started_at.elapsed().as_secs_f64()
    }

    /// The seconds since the measured time began.
    pub fn measured_s(&self) -> f64 {
        self.measurement_start.get().elapsed().as_secs_f64()
    }

    /// The instant at which the measured time has this value.
    pub fn instant_at(&self, measured: Duration) -> Instant {
        self.measurement_start.get() + measured
    }

    /// The instant at which the uptime has this value.
    pub fn instant_at_uptime(&self, uptime_s: f64) -> Instant {
        self.started_at + Duration::from_secs_f64(uptime_s.max(0.0))
    }

    /// Sets when the measured time begins, and returns that instant as an uptime.
    pub(super) fn set_measurement_start(&self, start: Instant) -> Duration {
        self.measurement_start.set(start);
        start - self.started_at
    }

    pub fn phase(&self) -> ServiceRunPhase {
        *self.phase.borrow()
    }

    /// Whether the measured time has begun. It may be over.
    pub fn has_measurement_begun(&self) -> bool {
        self.phase() > ServiceRunPhase::Starting
    }

    /// Advances this machine to a phase. It never goes back to an earlier one.
    pub fn enter_phase(&self, phase: ServiceRunPhase) {
        if phase > self.phase() {
            self.phase.send_replace(phase);
        }
    }

    /// Waits until the run has reached this phase or a later one.
    pub async fn wait_for_phase(&self, phase: ServiceRunPhase) {
        // Waiting fails only without a sender, and `self` holds that.
        let _ = self.phase.subscribe().wait_for(|current| *current >= phase).await;
    }
}
