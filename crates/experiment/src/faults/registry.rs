//! The faults of a run, by their index: those of the file, and then those that come from outside.

use crate::file::fault::Fault;
use results::service::{ExperimentRecord, ResultsRecorder};
use std::cell::RefCell;
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct FaultStatus {
    /// The ids of its firings that have been applied, or have failed to be.
    pub firing_ids: Vec<u64>,
    pub failures: Vec<String>,
    /// It has fired, and whatever comes after it can go ahead.
    pub is_settled: bool,
    /// It is to fire no more, and to be taken back now.
    pub is_cancelled: bool,
    /// Nothing of it is left.
    pub is_done: bool,
}

pub struct RegisteredFault {
    pub fault: Fault,
    pub status: watch::Sender<FaultStatus>,
}

impl RegisteredFault {
    /// It fails the run, unless the fault is optional.
    pub fn record_failure(&self, recorder: &ResultsRecorder, text: String) {
        self.status.send_modify(|status| status.failures.push(text.clone()));
        recorder.record(ExperimentRecord::Note { text, fails: !self.fault.optional });
    }

    pub async fn wait_for_status(&self, holds: impl FnMut(&FaultStatus) -> bool) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.status.subscribe().wait_for(holds).await;
    }
}

/// Entries last as long as the stage does.
#[derive(Default)]
pub struct FaultRegistry(RefCell<Vec<&'static RegisteredFault>>);

impl FaultRegistry {
    pub fn new(faults: &[Fault]) -> Self {
        let roster = Self::default();
        for fault in faults {
            roster.add(fault.clone());
        }
        roster
    }

    pub fn add(&self, fault: Fault) -> usize {
        let mut entries = self.0.borrow_mut();
        entries.push(Box::leak(Box::new(RegisteredFault { fault, status: Default::default() })));
        entries.len() - 1
    }

    pub fn get(&self, index: usize) -> &'static RegisteredFault {
        self.0.borrow()[index]
    }

    pub fn all(&self) -> Vec<&'static RegisteredFault> {
        self.0.borrow().clone()
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.0.borrow().iter().position(|entry| entry.fault.name.as_deref() == Some(name))
    }
}
