//! The state that the experiment's runner and its faults share with the workloads' threads.

use crate::common_keys::MAX_RATE;
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};
use tokio::time::Instant;

/// The change that a `rate` fault makes to the workload's rate.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RateFaultAdjustment {
    /// Sets the rate, in operations a second.
    To(f64),
    /// Multiplies the rate.
    Times(f64),
}

/// The change of rate that one firing of a fault keeps in force.
struct ActiveRateChange {
    /// The workload whose rate changes, or `None` if that of each does.
    workload: Option<String>,
    adjustment: RateFaultAdjustment,
}

/// Why the final phase is still waiting for the service to settle, and when it will give up.
#[derive(Clone)]
pub struct SettlingProgress {
    /// A clause such as `db-1 does not answer`.
    pub reason: String,
    pub deadline: Instant,
}

/// Lets other threads change the running workloads' rates and targets, and read their progress.
pub struct WorkloadControl {
    /// The name of each workload, with the rate that the file gives it, in operations a second.
    base_rates: Vec<(Option<String>, f64)>,
    /// The active changes of rate, by the id of the fault firing that made each, and so in the order of time.
    changes: Mutex<BTreeMap<u64, ActiveRateChange>>,
    /// Whether each host belongs to the service and so gets operations. A node that is only down still belongs.
    members: Vec<AtomicBool>,
    /// Whether each host is running and ready.
    are_up: Vec<AtomicBool>,
    /// A count that rises when a node is about to stop, and again when it has stopped.
    node_stops: AtomicU64,
    /// What the final phase of each workload is waiting for, while it is.
    settling: Mutex<BTreeMap<Option<String>, SettlingProgress>>,
    /// Whether a fault has fired, or could have on another machine without word of it having arrived.
    may_have_faults: AtomicBool,
    operations: AtomicU64,
    ok: AtomicU64,
}

impl WorkloadControl {
    pub(crate) fn with_rates(base_rates: Vec<(Option<String>, f64)>, layout: &ExperimentHostList) -> Self {
        let members = layout.hosts.iter().map(|host| AtomicBool::new(!host.is_spare)).collect();
        let are_up = layout.hosts.iter().map(|_| AtomicBool::new(false)).collect();
        let may_have_faults = (0..layout.hosts.len()).any(|host| !layout.is_local(host)).into();
        Self {
            base_rates,
            changes: Mutex::default(),
            members,
            are_up,
            node_stops: 0.into(),
            settling: Mutex::default(),
            may_have_faults,
            operations: 0.into(),
            ok: 0.into(),
        }
    }

    /// The current rate of one workload, or with `None` of all together, in operations a second.
    pub fn rate(&self, workload: Option<&str>) -> f64 {
        let changes = self.changes.lock().unwrap_or_else(PoisonError::into_inner);
        let changed_rate = |(name, base_rate): &(Option<String>, f64)| {
            let own = changes.values().filter(|change| change.workload.is_none() || change.workload == *name);
            let apply = |rate: f64, change: &ActiveRateChange| match change.adjustment {
                RateFaultAdjustment::To(new) => new,
                RateFaultAdjustment::Times(factor) => rate * factor,
            };
            own.fold(*base_rate, apply).min(MAX_RATE)
        };
        self.base_rates
            .iter()
            .filter(|(name, _)| workload.is_none() || name.as_deref() == workload)
            .map(changed_rate)
            .sum()
    }

    /// Applies the change that one fault firing makes to a workload's rate, or with `None` to that of each.
    pub fn change_rate(&self, firing: u64, workload: Option<String>, adjustment: RateFaultAdjustment) {
        let change = ActiveRateChange { workload, adjustment };
        self.changes.lock().unwrap_or_else(PoisonError::into_inner).insert(firing, change);
    }

    /// Undoes the change of rate that one fault firing has made.
    pub fn restore_rate(&self, firing: u64) {
        self.changes.lock().unwrap_or_else(PoisonError::into_inner).remove(&firing);
    }

    pub fn is_member(&self, host: usize) -> bool {
        self.members[host].load(Relaxed)
    }

    pub fn set_member(&self, host: usize, is_member: bool) {
        self.members[host].store(is_member, Relaxed);
    }

    pub fn is_up(&self, host: usize) -> bool {
        self.are_up[host].load(Relaxed)
    }

    pub fn set_is_up(&self, host: usize, is_up: bool) {
        self.are_up[host].store(is_up, Relaxed);
        self.node_stops.fetch_add((!is_up).into(), Relaxed);
    }

    pub(crate) fn node_stops(&self) -> u64 {
        self.node_stops.load(Relaxed)
    }

    /// What the final phase is waiting for, or `None` if it is not waiting for the service to settle.
    pub fn settling(&self) -> Option<SettlingProgress> {
        self.settling.lock().unwrap_or_else(PoisonError::into_inner).values().next().cloned()
    }

    pub(crate) fn set_settling(&self, workload: &Option<String>, progress: Option<SettlingProgress>) {
        let mut settling = self.settling.lock().unwrap_or_else(PoisonError::into_inner);
        match progress {
            Some(progress) => settling.insert(workload.clone(), progress),
            None => settling.remove(workload),
        };
    }

    /// Takes note that a fault is about to be applied.
    pub fn note_fault(&self) {
        self.may_have_faults.store(true, Relaxed);
    }

    /// Whether a fault could have affected the service by now.
    pub fn may_have_faults(&self) -> bool {
        self.may_have_faults.load(Relaxed)
    }

    pub fn count_operation(&self, is_ok: bool) {
        self.operations.fetch_add(1, Relaxed);
        self.ok.fetch_add(is_ok.into(), Relaxed);
    }

    /// How many operations have ended, and how many of those succeeded.
    pub fn counts(&self) -> (u64, u64) {
        (self.operations.load(Relaxed), self.ok.load(Relaxed))
    }
}
