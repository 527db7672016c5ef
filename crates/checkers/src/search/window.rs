//! The part of a history that bears on some required operations, as a list of events.

use crate::normalized::{INITIAL_VALUE, NormalizedHistory, NormalizedOperation, ValueId};
use rustc_hash::FxHashMap;

/// Stands for every value that nothing in the window expects.
const UNOBSERVED_VALUE: ValueId = ValueId::MAX;
/// Each round is sound by itself, and follows chains of cas one link further.
const TRIMMING_ROUNDS: usize = 3;

#[derive(Clone, Copy)]
pub struct HistoryWindowEntry {
    pub operation: NormalizedOperation,
    pub required: bool,
    /// In the whole history.
    pub index: usize,
}

pub struct HistoryWindow {
    /// In order of deadline, up to the last required one and then beyond. A place in this list is a `Rank`.
    pub members: Vec<HistoryWindowEntry>,
    pub by_invocation: Vec<DeadlineRank>,
    /// The rank after the last required member's.
    pub end: DeadlineRank,
    /// What the register may hold at the start.
    pub initial_values: Vec<ValueId>,
}

pub type DeadlineRank = usize;

impl HistoryWindow {
    pub fn new(history: &NormalizedHistory, required: &[usize]) -> Self {
        let start = required.iter().map(|&index| history.operations[index].invoked).min().unwrap_or(0);
        let end = required.iter().map(|&index| history.operations[index].deadline).max().unwrap_or(0);
        let mut is_required = vec![false; history.operations.len()];
        required.iter().for_each(|&index| is_required[index] = true);
        let (mut members, mut written) = (Vec::new(), vec![false; history.value_count]);
        written[INITIAL_VALUE] = true;
        for (index, &step) in history.operations.iter().enumerate() {
            if step.deadline < start {
                step.writes.inspect(|&value| written[value] = true);
            } else if is_required[index] || (step.writes.is_some() && step.invoked <= end) {
                members.push(HistoryWindowEntry { operation: step, required: is_required[index], index });
            }
        }
        (0..TRIMMING_ROUNDS).for_each(|_| trim(&mut members));

        let expected = last_expected(&members);
        let seen = |value| if expected.contains_key(&value) { value } else { UNOBSERVED_VALUE };
        members.iter_mut().for_each(|member| member.operation.writes = member.operation.writes.map(seen));
        members.sort_by_key(|member| (member.operation.deadline, !member.required));
        let mut by_invocation = Vec::from_iter(0..members.len());
        by_invocation.sort_by_key(|&rank| members[rank].operation.invoked);
        let mut values: Vec<_> = expected.keys().copied().filter(|&value| written[value]).collect();
        values.sort_unstable();
        values.push(UNOBSERVED_VALUE);
        let end = members.iter().rposition(|member| member.required).map_or(0, |last| last + 1);
        Self { members, by_invocation, end, initial_values: values }
    }
}

fn last_expected(members: &[HistoryWindowEntry]) -> FxHashMap<ValueId, u64> {
    let mut times = FxHashMap::default();
    for HistoryWindowEntry { operation: step, .. } in members {
        if let Some(value) = step.expects {
            let time = times.entry(value).or_insert(0);
            *time = step.deadline.max(*time);
        }
    }
    times
}

/// An optional operation is of no use once nothing can expect its value.
fn trim(members: &mut Vec<HistoryWindowEntry>) {
    let expected = last_expected(members);
    members.retain_mut(|HistoryWindowEntry { operation: step, required, .. }| {
        if *required {
            return true;
        }
        let Some(&last_use) = step.writes.and_then(|value| expected.get(&value)) else { return false };
        step.deadline = step.deadline.min(last_use);
        step.invoked <= step.deadline
    });
}
