//! Shrinks many operations that contradict each other to a few that a person can check.

use crate::algorithm::{LinearizabilityChecker, OrderFeasibility};
use crate::limits::ExceededCheckerLimit;
use crate::normalized::{INITIAL_VALUE, NormalizedHistory, NormalizedRegisterOperation, ValueId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// The most operations that are each tried as part of the core. Trying more costs more than it could save the reader.
const MAX_CORE_CANDIDATES: usize = 32;

/// A small set of operations that proves a history not to be linearizable, given as indices into the history.
#[derive(Debug)]
pub struct LinearizabilityCounterexample {
    /// The operations to show: the core, and the writers of the values that it expects, in order of invocation.
    pub operations: Vec<usize>,
    /// Completed operations that no order explains, whichever of the history's other operations took effect.
    pub core: BTreeSet<usize>,
    /// Whether it was shown that the core needs each of its operations.
    pub minimal: bool,
}

impl LinearizabilityCounterexample {
    /// Reduces `suspects`, which the checker has shown to conflict, for as long as its budget allows.
    pub(crate) fn shrink(
        history: &NormalizedHistory,
        suspects: Vec<usize>,
        checker: &impl LinearizabilityChecker,
    ) -> Self {
        let mut shrinker = CounterexampleShrinker { history, checker, core: suspects };
        // When the budget runs out the core is still a proof, though it may not be the shortest.
        let minimal = shrinker.shrink().unwrap_or(false);
        let mut operations = with_writers(history, &shrinker.core);
        operations.sort_by_key(|&index| history.operations[index].invoked);
        Self { operations, core: shrinker.core.into_iter().collect(), minimal }
    }
}

/// Removes operations from a counterexample for as long as the rest still contradict each other.
struct CounterexampleShrinker<'a, C> {
    history: &'a NormalizedHistory,
    checker: &'a C,
    /// Operations that are proved to conflict at every step, so that running out of time never leaves a wrong proof.
    core: Vec<usize>,
}

impl<C: LinearizabilityChecker> CounterexampleShrinker<'_, C> {
    /// Shrinks the core, and returns whether it is known to be minimal.
    fn shrink(&mut self) -> Result<bool, ExceededCheckerLimit> {
        let mut kept = 0;
        while kept < self.core.len() {
            self.drop_range_after(kept)?;
            kept += 1;
        }
        // An acknowledged write says more than a later read of its value, and has to be shown anyway.
        let mut shown = with_writers(self.history, &self.core);
        shown.retain(|&index| self.history.operations[index].completed);
        shown.sort_by_key(|&index| {
            (self.history.operations[index].writes.is_some(), self.history.operations[index].deadline)
        });
        if shown.len() <= MAX_CORE_CANDIDATES {
            self.core = shown;
        }
        self.drop_one_by_one()
    }

    /// Drops as many as it can of the operations that follow the first `kept`. It searches exponentially for the
    /// shortest tail that must stay, since the operations that matter are usually near the end.
    fn drop_range_after(&mut self, kept: usize) -> Result<(), ExceededCheckerLimit> {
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

    /// Tries to drop each operation of the core, and returns whether all that remain were shown to be needed.
    fn drop_one_by_one(&mut self) -> Result<bool, ExceededCheckerLimit> {
        let mut kept = 0;
        let mut minimal = true;
        while kept < self.core.len() {
            let fewer = [&self.core[..kept], &self.core[kept + 1..]].concat();
            match self.checker.check_required(&fewer)? {
                OrderFeasibility::Impossible => self.core = fewer,
                feasibility => {
                    kept += 1;
                    minimal &= feasibility == OrderFeasibility::Possible;
                }
            }
        }
        Ok(minimal)
    }
}

/// Extends the core with the candidate writers of the values that it expects, so that a reader can rule each one out.
fn with_writers(history: &NormalizedHistory, core: &[usize]) -> Vec<usize> {
    // This takes quadratic time, and nobody reads so long a proof.
    if core.len() > MAX_CORE_CANDIDATES * MAX_CORE_CANDIDATES {
        return core.to_vec();
    }
    let mut writers = vec![Vec::new(); history.value_count];
    for (index, operation) in history.operations.iter().enumerate() {
        if let Some(value) = operation.writes {
            writers[value].push(index);
        }
    }
    let members: Vec<_> = core.iter().map(|&index| history.operations[index]).collect();
    let observers = || members.iter().filter_map(|operation| Some((operation, operation.expects?)));
    let mut shown = BTreeSet::from_iter(core.iter().copied());
    for (observer, value) in observers() {
        let since = earliest_visible_write_time(&members, observer, value);
        let mut waiting = vec![value];
        let mut wanted = FxHashSet::from_iter([value]);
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
fn earliest_visible_write_time(
    core: &[NormalizedRegisterOperation],
    observer: &NormalizedRegisterOperation,
    value: ValueId,
) -> u64 {
    let hides = |operation: &&NormalizedRegisterOperation| {
        operation.deadline < observer.invoked && (operation.writes.is_some() || operation.expects != Some(value))
    };
    let start = core.iter().map(|operation| operation.invoked).min();
    core.iter().filter(hides).map(|operation| operation.invoked).max().or(start).unwrap_or(0)
}

/// Finds the last writer of a value before `observer`, or else the first one after it.
fn nearest_writer(
    history: &NormalizedHistory,
    writers: &[usize],
    observer: &NormalizedRegisterOperation,
    value: ValueId,
) -> Option<usize> {
    let (before, after): (Vec<usize>, Vec<usize>) =
        writers.iter().partition(|&&index| history.operations[index].invoked <= observer.deadline);
    let first_after =
        after.into_iter().min_by_key(|&index| history.operations[index].invoked).filter(|_| value != INITIAL_VALUE);
    before.into_iter().max_by_key(|&index| history.operations[index].deadline).or(first_after)
}

/// Drops surplus copies of identical operations with unknown outcomes. Each observer can use only one copy, and the
/// earliest copies serve best.
fn without_redundant_unknowns(history: &NormalizedHistory, shown: BTreeSet<usize>, observers: usize) -> Vec<usize> {
    let mut shown = Vec::from_iter(shown);
    let mut copies = FxHashMap::default();
    shown.sort_by_key(|&index| history.operations[index].invoked);
    shown.retain(|&index| {
        let operation = &history.operations[index];
        let count = copies.entry((operation.expects, operation.writes)).or_insert(0);
        *count += usize::from(!operation.completed);
        operation.completed || *count <= observers
    });
    shown
}
