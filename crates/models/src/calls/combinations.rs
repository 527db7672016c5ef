//! Combines the single faults of a golden run's calls into runs that have several, for `--per-run`.
//!
//! The first fault of a run is placed as any other is. It can change the rest of the run, so each later fault names its
//! call by counting: it hits the next call of its kind after a given number of others.

use crate::sweep::SweepPriority;
use crate::{
    CallFaultSequence, EnumeratedProgramFault, FaultModelContext, FaultModelName, LaterCallFault, PlannedProgramFault,
    ProgramFaultAction, SeededRng,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// The number of runs unless `-n` gives one.
const DEFAULT_RUNS: u64 = 1000;
/// The most faults of all runs together, since the plan stores each of them.
const MAX_PLANNED_FAULTS: u64 = 1_000_000;
/// The draws end when this many times the number of combinations found so far have all been repeats. It is then most
/// unlikely that a combination is still missing.
const REPEATS_PER_COMBINATION: usize = 32;

/// The instruction counts at which a golden run in exact mode made its calls, by the calls' [match
/// keys](ProgramFaultAction::call_match_key).
#[derive(Clone, Default)]
pub struct CallMoments(FxHashMap<u64, Vec<u64>>);

impl CallMoments {
    /// Records a call, if the campaign will need it. Calls must be recorded in the order in which they are made.
    pub fn record(&mut self, context: &FaultModelContext, match_key: u64, moment: u64) {
        if context.spec.bits.per_run > 1 || context.spec.has_model(FaultModelName::Schedule) {
            self.0.entry(match_key).or_default().push(moment);
        }
    }

    /// Counts the calls with a match key that come after the moment `start` and before the moment `end`.
    pub fn count_between(&self, match_key: u64, start: u64, end: u64) -> u64 {
        let moments = self.0.get(&match_key).map_or(&[][..], Vec::as_slice);
        (moments.partition_point(|&moment| moment < end) - moments.partition_point(|&moment| moment <= start)) as u64
    }

    /// Turns a model's single faults, sorted by moment, into the runs of its campaign. With one fault in each run, the
    /// list stays as it is.
    pub fn combine(
        &self,
        context: &FaultModelContext,
        faults: Vec<EnumeratedProgramFault>,
    ) -> Vec<EnumeratedProgramFault> {
        let spec = &context.spec;
        if spec.bits.per_run == 1 {
            return faults;
        }
        let key_of = |listed: &EnumeratedProgramFault| listed.fault.action.call_match_key().unwrap_or_default();
        let mut call_numbers = FxHashMap::default();
        let mut calls: Vec<Vec<usize>> = Vec::new();
        for (index, listed) in faults.iter().enumerate() {
            let call = *call_numbers.entry((key_of(listed), listed.moment)).or_insert(calls.len());
            calls.resize(calls.len().max(call + 1), Vec::new());
            calls[call].push(index);
        }
        let runs = spec.faults.unwrap_or(DEFAULT_RUNS).min(MAX_PLANNED_FAULTS / u64::from(spec.bits.per_run));
        let rng = &mut SeededRng::new(rng::derive_seed(spec.seed, "per-run"), 0);
        let to_run = |indexes: Vec<usize>| {
            let first = &faults[indexes[0]];
            let later = indexes[1..].iter().map(|&index| &faults[index]).map(|listed| LaterCallFault {
                earlier_matches: match context.timed {
                    true => listed.moment,
                    false => self.count_between(key_of(listed), first.moment, listed.moment),
                },
                fault: listed.fault.clone(),
            });
            let sequence = CallFaultSequence { first: first.fault.action.clone().into(), later: later.collect() };
            let action = ProgramFaultAction::Sequence(sequence);
            EnumeratedProgramFault {
                moment: first.moment,
                fault: PlannedProgramFault { label: first.fault.label.clone(), action },
            }
        };
        // The calls with which a runtime starts take part only once the user's own have run out of combinations.
        let mut combinations = BTreeSet::new();
        for priority in SweepPriority::ALL {
            let is_due =
                |call: &&Vec<usize>| faults[call[0]].fault.label.sweep.is_none_or(|at| at.priority <= priority);
            let due: Vec<_> = calls.iter().filter(is_due).cloned().collect();
            draw_combinations(&mut combinations, &due, spec.bits.per_run as usize, runs as usize, rng);
        }
        combinations.into_iter().map(to_run).collect()
    }
}

/// Adds random combinations to `found` until it has `count`, or has all. A combination has one item from each of `size`
/// different groups, in ascending order.
fn draw_combinations(
    found: &mut BTreeSet<Vec<usize>>,
    groups: &[Vec<usize>],
    size: usize,
    count: usize,
    rng: &mut SeededRng,
) {
    let mut repeats = 0;
    while groups.len() >= size && found.len() < count && repeats < REPEATS_PER_COMBINATION * (found.len() + 1) {
        // This is Floyd's algorithm, whose cost does not depend on the number of groups.
        let mut chosen = FxHashSet::default();
        let mut items = Vec::with_capacity(size);
        for last in groups.len() - size..groups.len() {
            let drawn = rng.below(last as u64 + 1) as usize;
            let group = if chosen.contains(&drawn) { last } else { drawn };
            chosen.insert(group);
            items.push(groups[group][rng.below(groups[group].len() as u64) as usize]);
        }
        items.sort();
        repeats = if found.insert(items) { 0 } else { repeats + 1 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn only_the_calls_strictly_between_two_moments_count() {
        let moments = CallMoments([(7, vec![10, 20, 30, 40])].into_iter().collect());
        assert_eq!([(10, 20), (10, 40), (15, 40)].map(|(start, end)| moments.count_between(7, start, end)), [0, 2, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, ..Default::default() })]

        #[test]
        fn every_pair_from_different_groups_is_found_unless_fewer_are_wanted(groups in 0usize..6, count in 1usize..50, seed: u64) {
            let pairs: Vec<_> = (0..groups).map(|group| vec![2 * group, 2 * group + 1]).collect();
            let mut found = BTreeSet::new();
            draw_combinations(&mut found, &pairs, 2, count, &mut SeededRng::new(seed, 0));
            prop_assert_eq!(found.len(), count.min(2 * groups * groups.saturating_sub(1)));
            prop_assert!(found.iter().all(|items| items[0] / 2 < items[1] / 2));
        }
    }
}
