//! Checks the workload's transactions on lists: their anomalies, and whether every acknowledged append is kept.

use super::anomalies::{CheckedOperationOrigins, store_anomaly, store_forbidden_anomalies};
use super::final_state::StoredFinalState;
use super::findings::CheckFindingsWriter;
use crate::record::operation_data::{OperationData, TransactionStep};
use crate::record::safety::SafetyMeasure;
use anyhow::Result;
use checkers::{AnomalyTally, ConsistencyLevel, OperationSpan, TransactionDataModel, TransactionHistory};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

/// An append that the service acknowledged.
struct AcknowledgedAppend {
    key: i64,
    value: i64,
    /// The position of its transaction among the operations.
    position: usize,
}

/// The last read of one key from one node in the final phase.
struct FinalListRead {
    node: Option<Rc<str>>,
    span: OperationSpan,
    elements: HashSet<i64>,
}

pub fn check(findings: &CheckFindingsWriter, state: Option<&StoredFinalState>, level: ConsistencyLevel) -> Result<()> {
    let mut history = TransactionHistory::new(TransactionDataModel::ListAppend);
    let mut appends = Vec::new();
    let mut final_reads = HashMap::<i64, Vec<FinalListRead>>::new();
    let origins = CheckedOperationOrigins::load(findings, |position, origin, _, data| {
        history.begin(origin.span, None);
        let OperationData::Steps(steps) = data else { return };
        for step in steps {
            match step {
                TransactionStep::Append { key, value } => {
                    history.write(key, value);
                    appends.extend(origin.is_acknowledged.then_some(AcknowledgedAppend { key, value, position }));
                }
                TransactionStep::Read { key, list } => {
                    let list = list.unwrap_or_default();
                    history.read(key, &list);
                    if origin.id < 0 && origin.span.is_ok() {
                        let reads = final_reads.entry(key).or_default();
                        reads.retain(|read| read.node != origin.node);
                        let elements = list.into_iter().collect();
                        reads.push(FinalListRead { node: origin.node.clone(), span: origin.span, elements });
                    }
                }
            }
        }
    })?;
    let anomalies = match checkers::check_transactions(&history, &origins) {
        Ok(anomalies) => anomalies,
        Err(error) => return findings.add_inconclusive(&format!("The transactions cannot be checked: {error}.")),
    };
    if origins.require_activity(findings, "append", history.has_reads())? || !anomalies.satisfies(level) {
        store_anomalies(findings, &anomalies, level)?;
    }
    match state {
        Some(state) if !appends.is_empty() => check_losses(findings, state, &origins, &appends, &final_reads),
        _ => Ok(()),
    }
}

fn store_anomalies(findings: &CheckFindingsWriter, anomalies: &AnomalyTally, level: ConsistencyLevel) -> Result<()> {
    let strongest = Vec::from_iter(anomalies.strongest_levels(false).into_iter().map(ConsistencyLevel::name));
    let strongest = if strongest.is_empty() { "none".into() } else { strongest.join(", ") };
    findings.scope.set_column(findings.connection, "strongest_level", &strongest)?;
    let (forbidden, permitted): (Vec<_>, Vec<_>) = anomalies.iter().partition(|it| it.kind.is_forbidden_by(level));
    let detail = format!("The level {level} forbids these. Strongest that holds: {strongest}.");
    store_forbidden_anomalies(findings, forbidden.into_iter(), Some(detail))?;
    permitted.into_iter().try_for_each(|anomaly| store_anomaly(findings, anomaly, false))
}

/// Stores the acknowledged appends that no node has at the end. Below the strong levels, that is no anomaly.
fn check_losses(
    findings: &CheckFindingsWriter,
    state: &StoredFinalState,
    origins: &CheckedOperationOrigins,
    appends: &[AcknowledgedAppend],
    final_reads: &HashMap<i64, Vec<FinalListRead>>,
) -> Result<()> {
    let mut lost = Vec::new();
    let mut unread = 0;
    for &AcknowledgedAppend { key, value, position } in appends {
        let reads = final_reads.get(&key).map_or(&[][..], Vec::as_slice);
        if reads.iter().any(|read| read.elements.contains(&value)) {
            continue;
        }
        let span = origins.span_of_write(position);
        if reads.iter().any(|read| span.precedes(&read.span)) {
            lost.push((format!("{value} in key {key}"), position));
        } else if origins.all[position].id > 0 {
            unread += 1;
        }
    }
    if unread > 0 {
        findings
            .add_inconclusive(&format!("The keys of {unread} acknowledged appends could not be read at the end."))?;
        if lost.is_empty() {
            return Ok(());
        }
    }
    let violation = origins.violation(SafetyMeasure::LostWrites, &lost);
    origins.store_losses(findings, state, violation, lost.iter().map(|&(_, position)| position))
}
