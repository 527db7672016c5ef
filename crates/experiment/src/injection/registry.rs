//! The faults of a run, and how far each has come.

use super::collisions::FaultRandomness;
use faults::ServiceFaultSpec;
use results::service::{ExperimentRecorderHandle, NoteEffect, ServiceEventRecord};
use std::cell::RefCell;
use std::rc::Rc;
use tokio::sync::watch;

/// The most collisions and misses of one fault that get a note each. A long run has thousands.
const MAX_NOTES_BY_CHANCE: u64 = 3;

/// How far one fault of a running experiment has come.
#[derive(Clone, Default)]
pub struct ServiceFaultProgress {
    /// The ids of the fault's firings that have been applied, or have failed to be.
    pub firing_ids: Vec<u64>,
    /// The messages about all that has gone wrong with the fault.
    pub failures: Vec<String>,
    /// How many firings have been applied on at least one node.
    pub applied_firings: u64,
    /// How often the fault has come to nothing because another was in its way by chance.
    pub collisions: u64,
    /// How often a fault with random times has come to nothing although no other fault was in its way.
    pub misses: u64,
    /// Whether the fault has fired and is over, so that faults which come `after` it can go ahead.
    pub is_settled: bool,
    /// Whether the control API has asked for the fault to fire no more, and to be undone now.
    pub is_cancelled: bool,
    /// Whether the fault will not fire again, and none of its firings is still active.
    pub is_done: bool,
}

/// A fault of a running experiment, with its status.
pub struct RegisteredRunFault {
    /// The fault's position among the run's faults, which selects its streams of random numbers.
    pub index: usize,
    pub fault: ServiceFaultSpec,
    pub randomness: FaultRandomness,
    pub status: watch::Sender<ServiceFaultProgress>,
}

impl RegisteredRunFault {
    /// Records that something has gone wrong with the fault. This fails the run, unless the fault is optional.
    pub fn record_failure(&self, recorder: &ExperimentRecorderHandle, text: String) {
        self.status.send_modify(|status| status.failures.push(text.clone()));
        let effect = if self.fault.common.optional { NoteEffect::None } else { NoteEffect::FaultFailed };
        recorder.record(ServiceEventRecord::Note { text, effect });
    }

    /// Records that the fault has come to nothing because another fault was in its way. That is a failure unless
    /// chance has a part in it.
    pub fn record_collision(&self, recorder: &ExperimentRecorderHandle, text: String) {
        if self.randomness.may_collide {
            self.status.send_modify(|status| status.collisions += 1);
            self.note_unless_many(
                recorder,
                format!("{text} Random faults are bound to collide, so this is no failure."),
            );
        } else {
            self.record_failure(recorder, text);
        }
    }

    /// Records that the fault has found nothing to act on, although no other fault was in its way. That is a failure
    /// unless the fault has random times, since any one of those may be too short or ill-chosen.
    pub fn record_miss(&self, recorder: &ExperimentRecorderHandle, text: String) {
        if self.randomness.has_random_times {
            self.status.send_modify(|status| status.misses += 1);
            self.note_unless_many(recorder, text);
        } else {
            self.record_failure(recorder, text);
        }
    }

    /// Leaves a note on a collision or a miss that has been counted, unless the fault has left enough of them.
    fn note_unless_many(&self, recorder: &ExperimentRecorderHandle, text: String) {
        let status = self.status.borrow();
        if status.collisions + status.misses <= MAX_NOTES_BY_CHANCE {
            recorder.note(text);
        }
    }

    /// Sums up the collisions and misses of a fault that is over. With misses and no effect, the run is inconclusive.
    pub fn sum_up_misses(&self, recorder: &ExperimentRecorderHandle) {
        let status = self.status.borrow();
        let count = status.collisions + status.misses;
        if count > MAX_NOTES_BY_CHANCE {
            let (name, applied) = (self.fault.display_name(), status.applied_firings);
            recorder
                .note(format!("{name} came to nothing {count} times in all, and was applied in {applied} firings."));
        }
        if status.misses > 0 && status.applied_firings == 0 && !self.fault.common.optional {
            recorder.note_inconclusive(format!(
                "{} came due, but never found anything to act on; check its target and its keys, or run for longer.",
                self.fault.display_name()
            ));
        }
    }

    pub async fn wait_for_status(&self, condition: impl FnMut(&ServiceFaultProgress) -> bool) {
        // Waiting fails only without a sender, and `self` holds that.
        let _ = self.status.subscribe().wait_for(condition).await;
    }

    pub async fn wait_for_cancellation(&self) {
        self.wait_for_status(|status| status.is_cancelled).await
    }
}

/// The faults of a run: first those of the file, and then those that come through the control API.
#[derive(Default)]
pub struct RunFaultRegistry(RefCell<Vec<Rc<RegisteredRunFault>>>);

impl RunFaultRegistry {
    pub fn add(&self, fault: ServiceFaultSpec, randomness: FaultRandomness) -> Rc<RegisteredRunFault> {
        let mut entries = self.0.borrow_mut();
        let entry =
            Rc::new(RegisteredRunFault { index: entries.len(), fault, randomness, status: watch::Sender::default() });
        entries.push(entry.clone());
        entry
    }

    pub fn get(&self, index: usize) -> Option<Rc<RegisteredRunFault>> {
        self.0.borrow().get(index).cloned()
    }

    pub fn all(&self) -> Vec<Rc<RegisteredRunFault>> {
        self.0.borrow().clone()
    }

    pub fn find(&self, name: &str) -> Option<Rc<RegisteredRunFault>> {
        self.0.borrow().iter().find(|entry| entry.fault.name() == Some(name)).cloned()
    }
}
