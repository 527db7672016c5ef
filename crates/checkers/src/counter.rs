//! Checks a counter: a read must count every increment that preceded it, and none that failed or came after it.

use crate::anomaly::{AnomalyExample, AnomalyTally};
use crate::anomaly_kind::AnomalyKind;
use crate::timed::{HistoryLabels, HistoryOutcome, OperationSpan, TimedOperation};
use std::ops::RangeInclusive;

/// What one operation did to a counter.
#[derive(Clone, Copy, Debug)]
pub enum CounterAction {
    /// Adds a number, which may be negative.
    Add(i64),
    Read(i64),
}

/// The running sum of some increments, in the order of a time of each.
struct RunningSum(Vec<(u64, i128)>);

impl RunningSum {
    fn new(increments: impl Iterator<Item = (u64, i64)>) -> Self {
        let mut sums: Vec<_> = increments.map(|(time, delta)| (time, i128::from(delta))).collect();
        sums.sort_unstable();
        for index in 1..sums.len() {
            sums[index].1 += sums[index - 1].1;
        }
        Self(sums)
    }

    fn before(&self, time: u64) -> i128 {
        self.0[..self.0.partition_point(|&(own_time, _)| own_time < time)].last().map_or(0, |&(_, sum)| sum)
    }
}

/// The counts that a read may return, given the increments of a history.
pub struct CounterBounds {
    initial: i64,
    /// The negative and the positive increments that succeeded, by their completion.
    certain: [RunningSum; 2],
    /// The negative and the positive increments that did not fail, by their invocation.
    possible: [RunningSum; 2],
}

impl CounterBounds {
    pub fn new(operations: &[TimedOperation<CounterAction>], initial: i64) -> Self {
        let sums = |time_of: fn(&OperationSpan) -> Option<u64>| {
            [-1, 1].map(|sign| {
                RunningSum::new(operations.iter().filter_map(|operation| match operation.action {
                    CounterAction::Add(delta) if delta.signum() == sign => Some((time_of(&operation.span)?, delta)),
                    _ => None,
                }))
            })
        };
        Self {
            initial,
            certain: sums(|span| span.is_ok().then_some(span.completed)),
            possible: sums(|span| (span.outcome != HistoryOutcome::Failed).then_some(span.invoked)),
        }
    }

    pub fn for_read(&self, read: &OperationSpan) -> RangeInclusive<i128> {
        let [certain_loss, certain_gain] = self.certain.each_ref().map(|sum| sum.before(read.invoked));
        let [possible_loss, possible_gain] =
            self.possible.each_ref().map(|sum| sum.before(read.completed.saturating_add(1)));
        let initial = i128::from(self.initial);
        initial + certain_gain + possible_loss..=initial + possible_gain + certain_loss
    }
}

pub fn check_counter(
    operations: &[TimedOperation<CounterAction>],
    initial: i64,
    labels: &dyn HistoryLabels,
) -> AnomalyTally {
    let bounds = CounterBounds::new(operations, initial);
    let mut anomalies = AnomalyTally::default();
    for operation in operations.iter().filter(|operation| operation.span.is_ok()) {
        let CounterAction::Read(count) = operation.action else { continue };
        let (least, most) = bounds.for_read(&operation.span).into_inner();
        let (kind, limit, side) = match i128::from(count) {
            count if count < least => (AnomalyKind::CountTooLow, least, "least"),
            count if count > most => (AnomalyKind::CountTooHigh, most, "most"),
            _ => continue,
        };
        anomalies.add(kind, 1, || {
            let conclusion =
                format!("The count was at {side} {limit}, whichever unanswered increments had taken effect.");
            AnomalyExample::of_operations(labels, [(operation.id, format!("read {count}"))], conclusion)
        });
    }
    anomalies
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timed::NumberLabels;
    use crate::timed::tests::{any_span, seeded};
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_read_passes_between_the_least_and_the_greatest_sum_of_any_possible_subset(
            increments in prop::collection::vec((any_span(), -3..4i64), 0..6),
            read in any_span(),
            count in -4..8i64,
        ) {
            let read = OperationSpan { outcome: HistoryOutcome::Ok, ..read };
            let sum_of = |subset: u32| {
                let mut sum = 2;
                for (index, (span, delta)) in increments.iter().enumerate() {
                    let is_counted = subset >> index & 1 == 1;
                    let is_impossible = span.outcome == HistoryOutcome::Failed || read.precedes(span);
                    if if is_counted { is_impossible } else { span.precedes(&read) } {
                        return None;
                    }
                    sum += delta * i64::from(is_counted);
                }
                Some(sum)
            };
            let sums: Vec<_> = (0..1 << increments.len()).filter_map(sum_of).collect();
            let expected = match (sums.iter().all(|&sum| count < sum), sums.iter().all(|&sum| count > sum)) {
                (true, _) => "count-too-low:1",
                (_, true) => "count-too-high:1",
                _ => "",
            };
            let actions = increments.iter().map(|&(span, delta)| (span, CounterAction::Add(delta)));
            let actions = actions.chain([(read, CounterAction::Read(count))]);
            let operations: Vec<_> = actions.map(|(span, action)| TimedOperation { id: 0, span, action }).collect();
            prop_assert_eq!(check_counter(&operations, 2, &NumberLabels).summary(), expected);
        }
    }
}
