//! Checks a queue: every acknowledged message must be delivered, once, and in the order in which it was enqueued.

use crate::anomaly::AnomalyExample;
use crate::anomaly_kind::AnomalyKind;
use crate::set_history::CollectionCheckResult;
use crate::timed::{HistoryLabels, HistoryOutcome, TimedOperation, format_list};
use anyhow::{Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

/// What one operation did to a queue.
#[derive(Clone, Debug)]
pub enum QueueAction {
    /// Sends a message that no other operation sends.
    Enqueue(i64),
    Dequeue {
        /// The messages that it returned, in order.
        messages: Vec<i64>,
        /// The most messages that it may have taken if its outcome is unknown.
        limit: usize,
        /// Whether it found that the queue had no more messages.
        is_exhaustive: bool,
    },
}

/// What a queue promises.
#[derive(Clone, Copy)]
pub struct QueueRules {
    /// Whether it is first in, first out.
    pub is_ordered: bool,
    /// Whether it delivers a message again after a dequeue that got no answer.
    pub redelivers: bool,
}

/// A message that breaks a rule.
pub struct QueueViolation {
    pub kind: AnomalyKind,
    pub message: i64,
    /// The id of the message's enqueue, or if there is none of its delivery.
    pub operation: usize,
}

type QueueOperation = TimedOperation<QueueAction>;

/// A message that was enqueued and delivered, with its first delivery.
#[derive(Clone, Copy)]
struct DeliveredMessage<'a> {
    message: i64,
    enqueue: &'a QueueOperation,
    delivery: &'a QueueOperation,
}

struct QueueChecker<'a> {
    labels: &'a dyn HistoryLabels,
    result: CollectionCheckResult,
    violations: Vec<QueueViolation>,
}

/// Checks the operations on one queue. Fails if a message is enqueued twice.
pub fn check_queue(
    operations: &[QueueOperation],
    rules: QueueRules,
    labels: &dyn HistoryLabels,
) -> Result<(CollectionCheckResult, Vec<QueueViolation>)> {
    let mut enqueues = FxHashMap::default();
    for (message, enqueue) in enqueued_messages(operations) {
        ensure!(
            enqueues.insert(message, enqueue).is_none(),
            "{} is enqueued a second time ({}); give each message a value of its own",
            labels.scalar(message),
            labels.origin(enqueue.id)
        );
    }
    let mut checker = QueueChecker { labels, result: CollectionCheckResult::default(), violations: Vec::new() };
    let delivered = checker.check_deliveries(operations, &enqueues);
    checker.check_losses(operations, &delivered);
    if rules.is_ordered {
        checker.check_order(operations, &delivered, rules);
    }
    Ok((checker.result, checker.violations))
}

fn enqueued_messages(operations: &[QueueOperation]) -> impl Iterator<Item = (i64, &QueueOperation)> {
    operations.iter().filter_map(|operation| match operation.action {
        QueueAction::Enqueue(message) => Some((message, operation)),
        QueueAction::Dequeue { .. } => None,
    })
}

/// The invocation and the limit of each dequeue that got no answer.
fn unanswered_dequeues(operations: &[QueueOperation]) -> impl Iterator<Item = (u64, usize)> {
    operations.iter().filter_map(|operation| match (&operation.action, operation.span.outcome) {
        (&QueueAction::Dequeue { limit, .. }, HistoryOutcome::Unknown) => Some((operation.span.invoked, limit)),
        _ => None,
    })
}

impl QueueChecker<'_> {
    fn report(&mut self, kind: AnomalyKind, message: i64, operations: &[&QueueOperation], predicate: &str) {
        let labels = self.labels;
        let describe = |operation: &&QueueOperation| match &operation.action {
            QueueAction::Enqueue(message) => (operation.id, format!("enqueue {}", labels.scalar(*message))),
            QueueAction::Dequeue { messages, .. } => {
                (operation.id, format!("dequeue {}", format_list(labels, messages)))
            }
        };
        self.result.anomalies.add(kind, 1, || {
            let conclusion = format!("Message {} {predicate}.", labels.scalar(message));
            AnomalyExample::of_operations(labels, operations.iter().map(describe), conclusion)
        });
        self.violations.push(QueueViolation { kind, message, operation: operations[0].id });
    }

    /// Finds the deliveries that should not have happened. Returns the first ones, in the order of their completion.
    fn check_deliveries<'a>(
        &mut self,
        operations: &'a [QueueOperation],
        enqueues: &FxHashMap<i64, &'a QueueOperation>,
    ) -> Vec<DeliveredMessage<'a>> {
        let mut answered: Vec<_> = operations.iter().filter(|operation| operation.span.is_ok()).collect();
        answered.sort_by_key(|operation| operation.span.completed);
        let mut delivered = Vec::new();
        // The first delivery of each message, and the number of its deliveries.
        let mut deliveries = FxHashMap::default();
        for delivery in answered {
            let QueueAction::Dequeue { messages, .. } = &delivery.action else { continue };
            for &message in messages {
                let (first, count) = deliveries.entry(message).or_insert((delivery, 0));
                *count += 1;
                match (enqueues.get(&message).filter(|enqueue| !delivery.span.precedes(&enqueue.span)), *count) {
                    (None, 1) => self.report(AnomalyKind::Unexpected, message, &[delivery], "had not been enqueued"),
                    (Some(enqueue), 1) if enqueue.span.outcome == HistoryOutcome::Failed => {
                        self.report(
                            AnomalyKind::FailedButPresent,
                            message,
                            &[enqueue, delivery],
                            "came although T1 failed",
                        );
                    }
                    (Some(enqueue), 1) => delivered.push(DeliveredMessage { message, enqueue, delivery }),
                    (Some(enqueue), 2) => {
                        self.report(
                            AnomalyKind::Duplicated,
                            message,
                            &[enqueue, first, delivery],
                            "was delivered again",
                        );
                    }
                    _ => {}
                }
            }
        }
        delivered
    }

    fn check_losses(&mut self, operations: &[QueueOperation], delivered: &[DeliveredMessage]) {
        self.result.confirmed = delivered.iter().filter(|it| it.enqueue.span.is_ok()).count();
        let delivered: FxHashSet<_> = delivered.iter().map(|it| it.message).collect();
        let is_dequeue = |it: &&QueueOperation| it.span.is_ok() && matches!(it.action, QueueAction::Dequeue { .. });
        let last_dequeue = operations.iter().filter(is_dequeue).max_by_key(|dequeue| dequeue.span.invoked);
        let drain = last_dequeue.filter(|it| matches!(it.action, QueueAction::Dequeue { is_exhaustive: true, .. }));
        let limits = unanswered_dequeues(operations).map(|(_, limit)| limit);
        // A dequeue that got no answer may have taken messages for good, and even have acknowledged them.
        let mut excuses = limits.fold(0, usize::saturating_add);
        for (message, enqueue) in enqueued_messages(operations) {
            if !enqueue.span.is_ok() || delivered.contains(&message) {
                continue;
            }
            match drain.filter(|drain| enqueue.span.precedes(&drain.span)) {
                Some(drain) if excuses == 0 => {
                    self.report(AnomalyKind::Lost, message, &[enqueue, drain], "never came, and T2 emptied the queue");
                    continue;
                }
                Some(_) => excuses -= 1,
                None => {}
            }
            self.result.undecided += 1;
        }
    }

    /// Finds the messages that were overtaken by one whose enqueue began after theirs had been acknowledged.
    fn check_order(&mut self, operations: &[QueueOperation], delivered: &[DeliveredMessage], rules: QueueRules) {
        let later = |one, other| std::cmp::max_by_key(one, other, |it: &&DeliveredMessage| it.enqueue.span.invoked);
        // For each prefix of the deliveries, the message whose enqueue began last.
        let mut newest: Vec<&DeliveredMessage> = Vec::new();
        let mut newest_of_batch: Option<&DeliveredMessage> = None;
        // A dequeue that got no answer may have been the real first delivery of a message that then came again.
        let mut excuses: Vec<_> = unanswered_dequeues(operations).filter(|_| rules.redelivers).collect();
        excuses.sort_unstable_by(|one, other| other.cmp(one));
        for current in delivered {
            newest_of_batch = newest_of_batch.filter(|it| std::ptr::eq(it.delivery, current.delivery));
            let earlier = delivered.partition_point(|it| it.delivery.span.precedes(&current.delivery.span));
            let rival = newest[..earlier].last().copied().into_iter().chain(newest_of_batch).reduce(later);
            newest.push(newest.last().map_or(current, |&last| later(last, current)));
            newest_of_batch = Some(newest_of_batch.map_or(current, |last| later(last, current)));
            let Some(rival) = rival.filter(|rival| current.enqueue.span.precedes(&rival.enqueue.span)) else {
                continue;
            };
            while excuses.pop_if(|(_, remaining)| *remaining == 0).is_some() {}
            match excuses.last_mut().filter(|(invoked, _)| *invoked <= rival.delivery.span.completed) {
                Some((_, remaining)) => *remaining -= 1,
                None => {
                    let shown = [current.enqueue, rival.enqueue, rival.delivery, current.delivery];
                    let count = if std::ptr::eq(rival.delivery, current.delivery) { 3 } else { 4 };
                    let predicate = format!(
                        "was acknowledged before {} was sent, but came after it",
                        self.labels.scalar(rival.message)
                    );
                    self.report(AnomalyKind::Reordered, current.message, &shown[..count], &predicate);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timed::tests::{any_span, seeded};
    use crate::timed::{NumberLabels, OperationSpan};
    use proptest::prelude::*;

    fn dequeue(messages: Vec<i64>) -> QueueAction {
        QueueAction::Dequeue { is_exhaustive: messages.is_empty(), limit: 1, messages }
    }

    /// Judges operations that do not overlap. `+1` enqueues, `-12` dequeues two messages, `!` fails and `?` is unknown.
    fn judge(history: &str, redelivers: bool) -> (String, usize) {
        let operation = |(word, time): (&str, u64)| {
            let digits: Vec<_> = word.chars().filter_map(|letter| letter.to_digit(10)).map(i64::from).collect();
            let outcome = match word.chars().last() {
                Some('!') => HistoryOutcome::Failed,
                Some('?') => HistoryOutcome::Unknown,
                _ => HistoryOutcome::Ok,
            };
            let action = if word.starts_with('+') { QueueAction::Enqueue(digits[0]) } else { dequeue(digits) };
            TimedOperation { id: 0, span: OperationSpan { invoked: time, completed: time, outcome }, action }
        };
        let operations: Vec<_> = history.split(' ').zip(0..).map(operation).collect();
        let (result, _) = check_queue(&operations, QueueRules { is_ordered: true, redelivers }, &NumberLabels).unwrap();
        (result.anomalies.summary(), result.undecided)
    }

    #[test]
    fn each_anomaly_is_told_from_what_an_unknown_outcome_explains() {
        for (history, redelivers, anomalies, undecided) in [
            ("+1 +2? +3? +4! -1 -3 -", false, "", 0),
            ("+1 +2 -2 -", false, "lost:1", 0),
            ("+1 +2 -1", false, "", 1),
            ("+1 +2 -? -2 -", false, "", 1),
            ("+1 +2 -? -", false, "lost:1", 1),
            ("+1 -1 -11 -", false, "duplicated:1", 0),
            ("+1! -12 -", false, "unexpected:1 failed-but-present:1", 0),
            ("+1 +2 -21 -", false, "reordered:1", 0),
            ("+1? +2 -21 -", false, "", 0),
            ("+1 +2 -? -2 -1 -", true, "", 0),
            ("+1 +2 -2 -? -1 -", true, "reordered:1", 0),
            ("+1 +2 +3 -? -3 -12 -", true, "reordered:1", 0),
        ] {
            assert_eq!(judge(history, redelivers), (anomalies.into(), undecided), "{history}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_reordered_messages_are_those_that_a_comparison_of_all_pairs_finds(
            messages in prop::collection::vec((any_span(), any_span()), 0..6),
        ) {
            let spans = |&(enqueue, delivery): &(OperationSpan, OperationSpan)| {
                let (invoked, completed) = (delivery.invoked + 100, delivery.completed + 100);
                (enqueue, OperationSpan { invoked, completed, outcome: HistoryOutcome::Ok })
            };
            let messages: Vec<_> = messages.iter().filter(|it| it.0.outcome != HistoryOutcome::Failed).map(spans).collect();
            let mut operations = Vec::new();
            for (&(enqueue, delivery), message) in messages.iter().zip(0..) {
                operations.push(TimedOperation { id: 0, span: enqueue, action: QueueAction::Enqueue(message) });
                operations.push(TimedOperation { id: 0, span: delivery, action: dequeue(vec![message]) });
            }
            let rules = QueueRules { is_ordered: true, redelivers: false };
            let (_, violations) = check_queue(&operations, rules, &NumberLabels).unwrap();
            let overtaken = messages.iter().filter(|it| messages.iter().any(|other| it.0.precedes(&other.0) && other.1.precedes(&it.1)));
            prop_assert_eq!(violations.len(), overtaken.count());
        }
    }
}
