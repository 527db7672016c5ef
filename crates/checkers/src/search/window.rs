//! Cuts a history down to the operations that can affect some required ones.

use crate::normalized::{INITIAL_VALUE, NormalizedHistory, NormalizedRegisterOperation, ValueId};
use rustc_hash::FxHashMap;

/// The one id that stands for all values that no operation in the window expects.
const UNOBSERVED_VALUE: ValueId = ValueId::MAX;
/// How often useless operations are trimmed. Each round is sound alone, and follows chains of
/// compare-and-sets one link further.
const TRIMMING_ROUNDS: usize = 3;

/// One operation in a window of a history.
#[derive(Clone, Copy)]
pub struct HistoryWindowEntry {
    pub operation: NormalizedRegisterOperation,
    /// Whether the operation must take effect. An optional one only may.
    pub required: bool,
    /// The operation's index in the whole history.
    pub index: usize,
}

/// The required operations of a history, together with the optional writers that could affect them.
pub struct LinearizationSearchWindow {
    /// The window's operations in order of deadline. An index into this list is a [`DeadlineRank`].
    pub members: Vec<HistoryWindowEntry>,
    /// The ranks of the window's operations, in order of invocation.
    pub by_invocation: Vec<DeadlineRank>,
    /// The rank that follows the last required operation.
    pub end: DeadlineRank,
    /// The values that the register may hold at the start of the window.
    pub initial_values: Vec<ValueId>,
}

/// The position of an operation when those of a window are sorted by deadline.
pub type DeadlineRank = usize;

impl LinearizationSearchWindow {
    pub fn new(history: &NormalizedHistory, required: &[usize]) -> Self {
        let start = required.iter().map(|&index| history.operations[index].invoked).min().unwrap_or(0);
        let end = required.iter().map(|&index| history.operations[index].deadline).max().unwrap_or(0);
        let mut is_required = vec![false; history.operations.len()];
        for &index in required {
            is_required[index] = true;
        }
        let mut members = Vec::new();
        let mut written = vec![false; history.value_count];
        written[INITIAL_VALUE] = true;
        for (index, &operation) in history.operations.iter().enumerate() {
            if operation.deadline < start {
                if let Some(value) = operation.writes {
                    written[value] = true;
                }
            } else if is_required[index] || (operation.writes.is_some() && operation.invoked <= end) {
                members.push(HistoryWindowEntry { operation, required: is_required[index], index });
            }
        }
        for _ in 0..TRIMMING_ROUNDS {
            trim(&mut members);
        }

        let expected = last_expected(&members);
        let seen = |value| if expected.contains_key(&value) { value } else { UNOBSERVED_VALUE };
        for member in &mut members {
            member.operation.writes = member.operation.writes.map(seen);
        }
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

/// Maps each value that some operation expects to the latest deadline of such an operation.
fn last_expected(members: &[HistoryWindowEntry]) -> FxHashMap<ValueId, u64> {
    let mut times = FxHashMap::default();
    for HistoryWindowEntry { operation, .. } in members {
        if let Some(value) = operation.expects {
            let time = times.entry(value).or_insert(0);
            *time = operation.deadline.max(*time);
        }
    }
    times
}

/// Shortens or removes the optional operations, each of which is useless once nothing can expect its value.
fn trim(members: &mut Vec<HistoryWindowEntry>) {
    let expected = last_expected(members);
    members.retain_mut(|HistoryWindowEntry { operation, required, .. }| {
        if *required {
            return true;
        }
        let Some(&last_use) = operation.writes.and_then(|value| expected.get(&value)) else { return false };
        operation.deadline = operation.deadline.min(last_use);
        operation.invoked <= operation.deadline
    });
}
