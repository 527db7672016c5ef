//! Counts of outcomes.

use indexmap::IndexMap;
use results::significance::Proportion;
use rustc_hash::FxBuildHasher;

/// Those of injected faults, the worst first.
pub const OUTCOMES: [&str; 5] = ["silent", "hang", "crash", "detected", "correct"];
pub const SILENT: usize = 0;

#[derive(Clone, Copy, Default)]
pub struct OutcomeCounts(pub [f64; OUTCOMES.len()]);

impl OutcomeCounts {
    pub fn from_summary(summary: &super::NamedRow) -> Self {
        Self(OUTCOMES.map(|outcome| summary.number_or_zero(outcome)))
    }

    pub fn add(&mut self, outcome: usize) {
        self.0[outcome] += 1.0;
    }

    pub fn total(self) -> f64 {
        self.0.iter().sum()
    }

    pub fn silent(self) -> f64 {
        self.0[SILENT]
    }

    /// 0 if there are no faults.
    pub fn rate(self, outcome: usize) -> f64 {
        self.0[outcome] / self.total().max(1.0)
    }

    /// The share, and the ends of its interval.
    pub fn estimate(self, outcome: usize) -> [f64; 3] {
        Proportion { hits: self.0[outcome], total: self.total() }.estimate().unwrap_or([0.0, 0.0, 1.0])
    }
}

impl std::ops::AddAssign for OutcomeCounts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, more)| *own += more);
    }
}

/// In the order in which the names came.
pub type OrderedNameMap<T> = IndexMap<String, T, FxBuildHasher>;

/// Copies the name only if it is new, which counts over a million rows.
pub fn get_or_insert_default<'a, T: Default>(all: &'a mut OrderedNameMap<T>, name: &str) -> (usize, &'a mut T) {
    let index = all.get_index_of(name).unwrap_or_else(|| all.insert_full(name.into(), T::default()).0);
    (index, &mut all[index])
}
