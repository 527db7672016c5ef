//! Checks a grow-only set that is read at any time, and not only at the end.

use crate::anomaly::{AnomalyExample, AnomalyTally};
use crate::anomaly_kind::AnomalyKind;
use crate::set::{SetInsertOperation, SetInsertOutcome, check_set};
use crate::timed::{HistoryLabels, HistoryOutcome, TimedOperation, format_list};
use rustc_hash::{FxHashMap, FxHashSet};

/// What one operation did to a set.
#[derive(Clone, Debug)]
pub enum SetAction {
    Add(i64),
    Read(Vec<i64>),
}

/// The anomalies of a set or a queue, and how much of it could not be checked.
#[derive(Debug, Default)]
pub struct CollectionCheckResult {
    pub anomalies: AnomalyTally,
    /// The number of acknowledged values that were found where they belong.
    pub confirmed: usize,
    /// The number of acknowledged values of which the history does not show whether they are lost.
    pub undecided: usize,
}

impl CollectionCheckResult {
    /// Adds the result of an independent set or queue.
    pub fn merge(&mut self, other: Self) {
        self.anomalies.merge(other.anomalies);
        self.confirmed += other.confirmed;
        self.undecided += other.undecided;
    }
}

/// The attempts to add one member.
struct SetMemberHistory<'a> {
    member: i64,
    /// The attempt with the best outcome, or a read that had the member before any attempt succeeded.
    witness: &'a TimedOperation<SetAction>,
    attempts: usize,
}

impl SetMemberHistory<'_> {
    fn is_known_before(&self, read: &TimedOperation<SetAction>) -> bool {
        self.witness.span.precedes(&read.span)
    }
}

fn member_histories(operations: &[TimedOperation<SetAction>]) -> Vec<SetMemberHistory<'_>> {
    let rank = |it: &TimedOperation<SetAction>| {
        (it.span.outcome == HistoryOutcome::Failed, !it.span.is_ok(), it.span.completed)
    };
    let mut members = FxHashMap::default();
    for operation in operations {
        if let SetAction::Add(member) = operation.action {
            let known = members.entry(member).or_insert(SetMemberHistory { member, witness: operation, attempts: 0 });
            known.attempts += 1;
            known.witness = std::cmp::min_by_key(known.witness, operation, |it| rank(it));
        }
    }
    for (read, elements) in reads(operations) {
        for element in elements {
            if let Some(known) = members.get_mut(element).filter(|it| it.witness.span.outcome != HistoryOutcome::Failed)
            {
                known.witness = std::cmp::min_by_key(known.witness, read, |it| rank(it));
            }
        }
    }
    let mut members = Vec::from_iter(members.into_values());
    members.sort_unstable_by_key(|known| (rank(known.witness), known.member));
    members
}

fn reads(operations: &[TimedOperation<SetAction>]) -> impl Iterator<Item = (&TimedOperation<SetAction>, &Vec<i64>)> {
    operations.iter().filter_map(|operation| match &operation.action {
        SetAction::Read(elements) if operation.span.is_ok() => Some((operation, elements)),
        _ => None,
    })
}

/// A member is lost if the read that began last lacks it, although it was acknowledged or read before that.
pub fn check_set_history(
    operations: &[TimedOperation<SetAction>],
    labels: &dyn HistoryLabels,
) -> CollectionCheckResult {
    let members = member_histories(operations);
    let acknowledged = members.iter().filter(|known| known.witness.span.is_ok()).count();
    let mut result = CollectionCheckResult { undecided: acknowledged, ..Default::default() };
    let Some((last_read, last_elements)) = reads(operations).max_by_key(|(read, _)| read.span.invoked) else {
        return result;
    };
    let insertion = |known: &SetMemberHistory| SetInsertOperation {
        member: known.member,
        outcome: match known.witness.span.outcome {
            HistoryOutcome::Failed => SetInsertOutcome::Failed,
            _ if known.is_known_before(last_read) => SetInsertOutcome::Acknowledged,
            _ => SetInsertOutcome::Unknown,
        },
    };
    let insertions: Vec<_> = members.iter().map(insertion).collect();
    let by_member: FxHashMap<_, _> = members.iter().map(|known| (known.member, known)).collect();
    let describe = |operation: &TimedOperation<SetAction>| match &operation.action {
        SetAction::Add(member) => (operation.id, format!("add {}", labels.scalar(*member))),
        SetAction::Read(elements) => (operation.id, format!("read {}", format_list(labels, elements))),
    };
    let mut reported = FxHashSet::default();
    let mut report = |kind: AnomalyKind, member: i64, read: &TimedOperation<SetAction>, predicate: &str| {
        if reported.insert((kind, member)) {
            result.anomalies.add(kind, 1, || {
                let shown = by_member.get(&member).map(|known| known.witness).filter(|it| !std::ptr::eq(*it, read));
                let conclusion = format!("{} {predicate}.", labels.scalar(member));
                AnomalyExample::of_operations(labels, shown.into_iter().chain([read]).map(describe), conclusion)
            });
        }
    };

    let last_contents = [last_elements.clone()];
    let lost = check_set(&insertions, &last_contents).missing;
    for &index in &lost {
        report(AnomalyKind::Lost, members[index].member, last_read, "is not in the last read, which began after T1");
    }
    for (read, elements) in reads(operations) {
        let found = check_set(&insertions, std::slice::from_ref(elements));
        for &member in found.unexpected {
            report(AnomalyKind::Unexpected, member, read, "is in the read, and nobody added it");
        }
        for &member in found.duplicated.into_iter().filter(|it| by_member.get(it).is_none_or(|it| it.attempts == 1)) {
            report(AnomalyKind::Duplicated, member, read, "is in the read more than once");
        }
        for index in found.failed_but_present {
            report(AnomalyKind::FailedButPresent, members[index].member, read, "is in the read, although T1 failed");
        }
        let is_stale = |index: &usize| members[*index].is_known_before(read) && lost.binary_search(index).is_err();
        for index in found.missing.into_iter().filter(is_stale) {
            report(
                AnomalyKind::StaleRead,
                members[index].member,
                read,
                "is not in T2, which began after T1, but came back",
            );
        }
    }
    let last_elements: FxHashSet<_> = last_elements.iter().collect();
    result.confirmed =
        members.iter().filter(|it| it.witness.span.is_ok() && last_elements.contains(&it.member)).count();
    result.undecided = acknowledged - result.confirmed - lost.len();
    result
}
