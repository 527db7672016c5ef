//! From many operations that contradict each other to a few that a person can check.

use super::limits::Exhausted;
use super::steps::{INITIAL, Step, Steps, ValueId};
use super::{Checker, Finding};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// With more operations than this, trying each as a part of the core costs more than it could save the reader.
const FEW: usize = 32;

/// Its numbers are indices into the history.
#[derive(Debug)]
pub struct Counterexample {
    /// The core and the writers of the values that it expects, in order of invocation.
    pub operations: Vec<usize>,
    /// Completed operations that no order explains, whichever of the history's other operations took effect.
    pub core: BTreeSet<usize>,
    /// Whether it was shown that the core needs each of its operations.
    pub minimal: bool,
}

impl Counterexample {
    pub(super) fn shrink(steps: &Steps, suspects: Vec<usize>, checker: &impl Checker) -> Self {
        let mut shrinker = Shrinker { steps, checker, core: suspects };
        let minimal = shrinker.shrink().unwrap_or(false);
        let mut operations = with_writers(steps, &shrinker.core);
        operations.sort_by_key(|&index| steps.all[index].invoked);
        Self { operations, core: shrinker.core.into_iter().collect(), minimal }
    }
}

struct Shrinker<'a, C> {
    steps: &'a Steps,
    checker: &'a C,
    /// Proved impossible at every moment, so that running out of time leaves a longer proof and never a wrong one.
    core: Vec<usize>,
}

impl<C: Checker> Shrinker<'_, C> {
    /// Whether the result is known to be minimal.
    fn shrink(&mut self) -> Result<bool, Exhausted> {
        let mut kept = 0;
        while kept < self.core.len() {
            self.drop_run_after(kept)?;
            kept += 1;
        }
        // An acknowledged write says more than a later read of its value, and has to be shown anyway.
        let mut shown = with_writers(self.steps, &self.core);
        shown.retain(|&index| self.steps.all[index].completed);
        shown.sort_by_key(|&index| (self.steps.all[index].writes.is_some(), self.steps.all[index].deadline));
        if shown.len() <= FEW {
            self.core = shown;
        }
        self.drop_singly()
    }

    /// Drops as many as it can of the operations that follow the first `kept`. What stays is usually near the end.
    fn drop_run_after(&mut self, kept: usize) -> Result<(), Exhausted> {
        let mut too_few = None;
        loop {
            let enough = self.core.len() - kept;
            let tail = too_few.map_or(0, |few: usize| (2 * few + 1).min((few + enough).div_ceil(2)));
            if tail >= enough {
                return Ok(());
            }
            let fewer = [&self.core[..kept], &self.core[self.core.len() - tail..]].concat();
            match self.checker.require(&fewer)? {
                Finding::Impossible => self.core = fewer,
                _ => too_few = Some(tail),
            }
        }
    }

    fn drop_singly(&mut self) -> Result<bool, Exhausted> {
        let (mut kept, mut minimal) = (0, true);
        while kept < self.core.len() {
            let fewer = [&self.core[..kept], &self.core[kept + 1..]].concat();
            match self.checker.require(&fewer)? {
                Finding::Impossible => self.core = fewer,
                finding => (kept, minimal) = (kept + 1, minimal && finding == Finding::Possible),
            }
        }
        Ok(minimal)
    }
}

/// Adds the operations that could have given the core the values it expects, so that the reader sees that they cannot.
fn with_writers(steps: &Steps, core: &[usize]) -> Vec<usize> {
    // This takes quadratic time, and nobody reads so long a proof.
    if core.len() > FEW * FEW {
        return core.to_vec();
    }
    let mut writers = vec![Vec::new(); steps.values];
    for (index, step) in steps.all.iter().enumerate() {
        step.writes.inspect(|&value| writers[value].push(index));
    }
    let members: Vec<_> = core.iter().map(|&index| steps.all[index]).collect();
    let observers = || members.iter().filter_map(|step| Some((step, step.expects?)));
    let mut shown = BTreeSet::from_iter(core.iter().copied());
    for (observer, value) in observers() {
        let since = last_change(&members, observer, value);
        let (mut waiting, mut wanted) = (vec![value], FxHashSet::from_iter([value]));
        while let Some(value) = waiting.pop() {
            for &index in &writers[value] {
                let writer = &steps.all[index];
                if writer.deadline >= since && writer.invoked <= observer.deadline {
                    shown.insert(index);
                    waiting.extend(writer.expects.filter(|&from| wanted.insert(from)));
                }
            }
        }
    }
    for (observer, value) in observers() {
        if !writers[value].iter().any(|index| shown.contains(index)) {
            shown.extend(nearest(steps, &writers[value], observer, value));
        }
    }
    without_spare_copies(steps, shown, observers().count())
}

/// The time before which no write can be the one that `observer` saw, as far as the core shows.
fn last_change(core: &[Step], observer: &Step, value: ValueId) -> u64 {
    let hides =
        |step: &&Step| step.deadline < observer.invoked && (step.writes.is_some() || step.expects != Some(value));
    let start = core.iter().map(|step| step.invoked).min();
    core.iter().filter(hides).map(|step| step.invoked).max().or(start).unwrap_or(0)
}

/// The last writer before `observer`, or else the first after it.
fn nearest(steps: &Steps, writers: &[usize], observer: &Step, value: ValueId) -> Option<usize> {
    let (before, after): (Vec<usize>, Vec<usize>) =
        writers.iter().partition(|&&index| steps.all[index].invoked <= observer.deadline);
    let first_after = after.into_iter().min_by_key(|&index| steps.all[index].invoked).filter(|_| value != INITIAL);
    before.into_iter().max_by_key(|&index| steps.all[index].deadline).or(first_after)
}

/// Of equal operations with unknown outcomes, each observer can use only one, and the earliest serve best.
fn without_spare_copies(steps: &Steps, shown: BTreeSet<usize>, observers: usize) -> Vec<usize> {
    let (mut shown, mut copies) = (Vec::from_iter(shown), FxHashMap::default());
    shown.sort_by_key(|&index| steps.all[index].invoked);
    shown.retain(|&index| {
        let step = &steps.all[index];
        let count = copies.entry((step.expects, step.writes)).or_insert(0);
        *count += usize::from(!step.completed);
        step.completed || *count <= observers
    });
    shown
}
