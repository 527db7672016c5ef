//! The faults of a run, by their index: those of the file, and then those that come from outside.

use crate::director::Recorder;
use crate::file::fault::Fault;
use results::service::Record;
use std::cell::RefCell;
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Standing {
    /// The ids of its firings that have been applied, or have failed to be.
    pub firings: Vec<u64>,
    pub failures: Vec<String>,
    /// It has fired, and whatever comes after it can go ahead.
    pub is_over: bool,
    /// It is to fire no more, and to be taken back now.
    pub is_lifted: bool,
    /// Nothing of it is left.
    pub is_done: bool,
}

pub struct Entry {
    pub fault: Fault,
    pub standing: watch::Sender<Standing>,
}

impl Entry {
    /// It fails the run, unless the fault is optional.
    pub fn complain(&self, recorder: &Recorder, text: String) {
        self.standing.send_modify(|standing| standing.failures.push(text.clone()));
        recorder.record(Record::Note { text, fails: !self.fault.optional });
    }

    pub async fn until(&self, holds: impl FnMut(&Standing) -> bool) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.standing.subscribe().wait_for(holds).await;
    }
}

/// Entries last as long as the stage does.
#[derive(Default)]
pub struct Roster(RefCell<Vec<&'static Entry>>);

impl Roster {
    pub fn of(faults: &[Fault]) -> Self {
        let roster = Self::default();
        for fault in faults {
            roster.add(fault.clone());
        }
        roster
    }

    pub fn add(&self, fault: Fault) -> usize {
        let mut entries = self.0.borrow_mut();
        entries.push(Box::leak(Box::new(Entry { fault, standing: Default::default() })));
        entries.len() - 1
    }

    pub fn get(&self, index: usize) -> &'static Entry {
        self.0.borrow()[index]
    }

    pub fn all(&self) -> Vec<&'static Entry> {
        self.0.borrow().clone()
    }

    pub fn position_of(&self, name: &str) -> Option<usize> {
        self.0.borrow().iter().position(|entry| entry.fault.name.as_deref() == Some(name))
    }
}
