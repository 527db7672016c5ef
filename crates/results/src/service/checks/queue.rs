//! Checks the workload's queues: which messages are lost, duplicated, unexpected or out of order.

use super::anomalies::{CheckedOperationOrigins, store_anomaly};
use super::final_state::StoredFinalState;
use super::findings::CheckFindingsWriter;
use crate::record::operation_data::OperationData;
use crate::record::safety::SafetyMeasure;
use crate::record::service::OperationAction;
use anyhow::Result;
use checkers::{AnomalyKind, CollectionCheckResult, QueueAction, QueueRules, QueueViolation, TimedOperation};
use std::collections::BTreeMap;

pub fn check(findings: &CheckFindingsWriter, state: &StoredFinalState, rules: QueueRules) -> Result<()> {
    let mut queues = BTreeMap::<i64, Vec<_>>::new();
    let mut has_read = false;
    let origins = CheckedOperationOrigins::load(findings, |id, origin, action, data| {
        let (key, action) = match (action, data) {
            (OperationAction::Enqueue { key, value }, _) => (key, QueueAction::Enqueue(value)),
            (OperationAction::Dequeue { key, limit }, OperationData::Messages(messages)) => {
                has_read |= origin.span.is_ok();
                // While faults last, a queue may seem empty only because its messages are out of reach.
                let is_exhaustive = messages.is_empty() && origin.id < 0;
                (key, QueueAction::Dequeue { messages, limit: limit as usize, is_exhaustive })
            }
            _ => return,
        };
        queues.entry(key).or_default().push(TimedOperation { id, span: origin.span, action });
    })?;
    let mut total = CollectionCheckResult::default();
    let mut violations = Vec::new();
    for operations in queues.values_mut() {
        for operation in operations.iter_mut() {
            operation.span = origins.span_of_write(operation.id);
        }
        let (result, found) = checkers::check_queue(operations, rules, &origins)?;
        total.merge(result);
        violations.extend(found);
    }
    if !origins.require_activity(findings, "queue", has_read)? && violations.is_empty() {
        return Ok(());
    }
    let is_forbidden = |kind| match kind {
        AnomalyKind::Duplicated => !rules.redelivers,
        AnomalyKind::Reordered => rules.is_ordered,
        _ => true,
    };
    total.anomalies.iter().try_for_each(|anomaly| store_anomaly(findings, anomaly, is_forbidden(anomaly.kind)))?;
    let messages = |kind| {
        let of_kind = violations.iter().filter(|violation| violation.kind == kind);
        Vec::from_iter(of_kind.map(|&QueueViolation { message, operation, .. }| (message, operation)))
    };
    let measures = [
        (SafetyMeasure::UnexpectedValues, AnomalyKind::Unexpected),
        (SafetyMeasure::DuplicatedValues, AnomalyKind::Duplicated),
        (SafetyMeasure::FailedWritesPresent, AnomalyKind::FailedButPresent),
        (SafetyMeasure::ReorderedMessages, AnomalyKind::Reordered),
    ];
    for (measure, kind) in measures.into_iter().filter(|&(_, kind)| is_forbidden(kind)) {
        findings.set_count(origins.violation(measure, &messages(kind)))?;
    }
    let lost = messages(AnomalyKind::Lost);
    if total.undecided > 0 {
        findings.add_inconclusive(&format!(
            "{} of the acknowledged messages never came, but they may still be queued, or a dequeue that got no answer \
            may have taken them.",
            total.undecided
        ))?;
        if lost.is_empty() {
            return Ok(());
        }
    }
    let violation = origins.violation(SafetyMeasure::LostWrites, &lost);
    origins.store_losses(findings, state, violation, lost.iter().map(|&(_, position)| position))
}
