//! What the director changes and reads while the workload runs on its own thread.

use crate::Workload;
use serde::{Deserialize, Serialize};
use spec::layout::HostLayout;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};

pub const DEFAULT_RATE: f64 = 100.0;
pub const MAX_RATE: f64 = 1e7;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RateChange {
    To(f64),
    Times(f64),
}

pub struct WorkloadControl {
    base_rate: f64,
    /// By the firing that made each, and so in order.
    changes: Mutex<BTreeMap<u64, RateChange>>,
    /// For each host, whether it gets operations. A node that is merely down still does.
    members: Vec<AtomicBool>,
    /// Whether each is ready.
    are_up: Vec<AtomicBool>,
    operations: AtomicU64,
    ok: AtomicU64,
}

impl WorkloadControl {
    pub fn new(workload: Option<&Workload>, layout: &HostLayout) -> Self {
        let base_rate = workload.and_then(|workload| workload.rate).unwrap_or(DEFAULT_RATE);
        let members = layout.hosts.iter().map(|host| AtomicBool::new(!host.is_spare)).collect();
        let are_up = layout.hosts.iter().map(|_| AtomicBool::new(false)).collect();
        Self { base_rate, changes: Mutex::default(), members, are_up, operations: 0.into(), ok: 0.into() }
    }

    pub fn rate(&self) -> f64 {
        let apply = |rate: f64, change: &RateChange| match *change {
            RateChange::To(new) => new,
            RateChange::Times(factor) => rate * factor,
        };
        self.changes.lock().unwrap_or_else(PoisonError::into_inner).values().fold(self.base_rate, apply).min(MAX_RATE)
    }

    /// Makes a firing's change or, with `None`, takes it back. Returns the new rate.
    pub fn change_rate(&self, firing: u64, change: Option<RateChange>) -> f64 {
        let mut changes = self.changes.lock().unwrap_or_else(PoisonError::into_inner);
        changes.remove(&firing);
        changes.extend(change.map(|change| (firing, change)));
        drop(changes);
        self.rate()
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
    }

    pub fn count_operation(&self, is_ok: bool) {
        self.operations.fetch_add(1, Relaxed);
        self.ok.fetch_add(is_ok.into(), Relaxed);
    }

    /// The operations that have ended, and those of them that succeeded.
    pub fn counts(&self) -> (u64, u64) {
        (self.operations.load(Relaxed), self.ok.load(Relaxed))
    }
}
