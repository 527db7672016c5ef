//! From many operations that contradict each other to a few that a person can check.

use super::limits::BudgetExhausted;
use super::normalized::{INITIAL_VALUE, NormalizedHistory, NormalizedOperation, ValueId};
use super::{LinearizabilityChecker, OrderFeasibility};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// With more operations than this, trying each as a part of the core costs more than it could save the reader.
const MAX_CORE_CANDIDATES: usize = 32;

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
    pub(super) fn shrink(
        history: &NormalizedHistory,
        suspects: Vec<usize>,
        checker: &impl LinearizabilityChecker,
    ) -> Self {
        let mut shrinker = CounterexampleShrinker { steps: history, checker, core: suspects };
        let minimal = shrinker.shrink().unwrap_or(false);
        let mut operations = with_writers(history, &shrinker.core);
        operations.sort_by_key(|&index| history.operations[index].invoked);
        Self { operations, core: shrinker.core.into_iter().collect(), minimal }
    }
}

struct CounterexampleShrinker<'a, C> {
    steps: &'a NormalizedHistory,
    checker: &'a C,
    /// Proved impossible at every moment, so that running out of time leaves a longer proof and never a wrong one.
    core: Vec<usize>,
}

impl<C: LinearizabilityChecker> CounterexampleShrinker<'_, C> {
    /// Whether the result is known to be minimal.
    fn shrink(&mut self) -> Result<bool, BudgetExhausted> {
        let mut kept = 0;
        while kept < self.core.len() {
            self.drop_range_after(kept)?;
            kept += 1;
        }
        // An acknowledged write says more than a later read of its value, and has to be shown anyway.
        let mut shown = with_writers(self.steps, &self.core);
        shown.retain(|&index| self.steps.operations[index].completed);
        shown.sort_by_key(|&index| {
            (self.steps.operations[index].writes.is_some(), self.steps.operations[index].deadline)
        });
        if shown.len() <= MAX_CORE_CANDIDATES {
            self.core = shown;
        }
        self.drop_one_by_one()
    }

    /// Drops as many as it can of the operations that follow the first `kept`. What stays is usually near the end.
    fn drop_range_after(&mut self, kept: usize) -> Result<(), BudgetExhausted> {
        let mut too_few = None;
        loop {
            let enough = self.core.len() - kept;
            let tail = too_few.map_or(0, |few: usize| (2 * few + 1).min((few + enough).div_ceil(2)));
            if tail >= enough {
                return Ok(());
            }
            let fewer = [&self.core[..kept], &self.core[self.core.len() - tail..]].concat();
            match self.checker.check_required(&fewer)? {
                OrderFeasibility::Impossible => self.core = fewer,
                _ => too_few = Some(tail),
            }
        }
    }

    fn drop_one_by_one(&mut self) -> Result<bool, BudgetExhausted> {
        let (mut kept, mut minimal) = (0, true);
        while kept < self.core.len() {
            let fewer = [&self.core[..kept], &self.core[kept + 1..]].concat();
            match self.checker.check_required(&fewer)? {
                OrderFeasibility::Impossible => self.core = fewer,
                finding => (kept, minimal) = (kept + 1, minimal && finding == OrderFeasibility::Possible),
            }
        }
        Ok(minimal)
    }
}

/// Adds the operations that could have given the core the values it expects, so that the reader sees that they cannot.
fn with_writers(history: &NormalizedHistory, core: &[usize]) -> Vec<usize> {
    // This takes quadratic time, and nobody reads so long a proof.
    if core.len() > MAX_CORE_CANDIDATES * MAX_CORE_CANDIDATES {
        return core.to_vec();
    }
    let mut writers = vec![Vec::new(); history.value_count];
    for (index, step) in history.operations.iter().enumerate() {
        step.writes.inspect(|&value| writers[value].push(index));
    }
    let members: Vec<_> = core.iter().map(|&index| history.operations[index]).collect();
    let observers = || members.iter().filter_map(|step| Some((step, step.expects?)));
    let mut shown = BTreeSet::from_iter(core.iter().copied());
    for (observer, value) in observers() {
        let since = earliest_visible_write_time(&members, observer, value);
        let (mut waiting, mut wanted) = (vec![value], FxHashSet::from_iter([value]));
        while let Some(value) = waiting.pop() {
            for &index in &writers[value] {
                let writer = &history.operations[index];
                if writer.deadline >= since && writer.invoked <= observer.deadline {
                    shown.insert(index);
                    waiting.extend(writer.expects.filter(|&from| wanted.insert(from)));
                }
            }
        }
    }
    for (observer, value) in observers() {
        if !writers[value].iter().any(|index| shown.contains(index)) {
            shown.extend(nearest_writer(history, &writers[value], observer, value));
        }
    }
    without_redundant_unknowns(history, shown, observers().count())
}

/// The time before which no write can be the one that `observer` saw, as far as the core shows.
fn earliest_visible_write_time(core: &[NormalizedOperation], observer: &NormalizedOperation, value: ValueId) -> u64 {
    let hides = |step: &&NormalizedOperation| {
        step.deadline < observer.invoked && (step.writes.is_some() || step.expects != Some(value))
    };
    let start = core.iter().map(|step| step.invoked).min();
    core.iter().filter(hides).map(|step| step.invoked).max().or(start).unwrap_or(0)
}

/// The last writer before `observer`, or else the first after it.
fn nearest_writer(
    history: &NormalizedHistory,
    writers: &[usize],
    observer: &NormalizedOperation,
    value: ValueId,
) -> Option<usize> {
    let (before, after): (Vec<usize>, Vec<usize>) =
        writers.iter().partition(|&&index| history.operations[index].invoked <= observer.deadline);
    let first_after =
        after.into_iter().min_by_key(|&index| history.operations[index].invoked).filter(|_| value != INITIAL_VALUE);
    before.into_iter().max_by_key(|&index| history.operations[index].deadline).or(first_after)
}

/// Of equal operations with unknown outcomes, each observer can use only one, and the earliest serve best.
fn without_redundant_unknowns(history: &NormalizedHistory, shown: BTreeSet<usize>, observers: usize) -> Vec<usize> {
    let (mut shown, mut copies) = (Vec::from_iter(shown), FxHashMap::default());
    shown.sort_by_key(|&index| history.operations[index].invoked);
    shown.retain(|&index| {
        let step = &history.operations[index];
        let count = copies.entry((step.expects, step.writes)).or_insert(0);
        *count += usize::from(!step.completed);
        step.completed || *count <= observers
    });
    shown
}
