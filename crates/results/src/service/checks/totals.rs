//! Checks the workloads whose reads must add up: the bank and the counter.

use super::anomalies::{CheckedOperationOrigins, store_forbidden_anomalies};
use super::final_state::StoredFinalState;
use super::findings::CheckFindingsWriter;
use crate::record::operation_data::OperationData;
use crate::record::safety::{SafetyMeasure, SafetyViolation};
use crate::record::service::OperationAction;
use anyhow::Result;
use checkers::{BankRead, BankRules, CounterAction, CounterBounds, TimedOperation};

pub fn check_bank(findings: &CheckFindingsWriter, rules: &BankRules) -> Result<()> {
    let mut reads = Vec::new();
    let origins = CheckedOperationOrigins::load(findings, |id, origin, _, data| match data {
        OperationData::Balances(balances) if origin.span.is_ok() => reads.push(BankRead { id, balances }),
        _ => {}
    })?;
    let anomalies = checkers::check_bank(&reads, rules, &origins);
    if origins.require_activity(findings, "bank", !reads.is_empty())? || anomalies.iter().next().is_some() {
        store_forbidden_anomalies(findings, anomalies.iter(), None)?;
    }
    Ok(())
}

/// The reads of the final phase show lost writes if they are too low. Any other read out of bounds is an anomaly.
pub fn check_counter(findings: &CheckFindingsWriter, state: Option<&StoredFinalState>, initial: i64) -> Result<()> {
    let mut operations = Vec::new();
    let origins = CheckedOperationOrigins::load(findings, |id, origin, action, _| {
        let action = match action {
            OperationAction::Increment(delta) => CounterAction::Add(delta),
            OperationAction::ReadCounter(Some(count)) if origin.span.is_ok() => CounterAction::Read(count),
            _ => return,
        };
        operations.push(TimedOperation { id, span: origin.span, action });
    })?;
    for operation in &mut operations {
        operation.span = origins.span_of_write(operation.id);
    }
    let bounds = CounterBounds::new(&operations, initial);
    let final_shortfall = |operation: &TimedOperation<CounterAction>| match operation.action {
        CounterAction::Read(count) if origins.all[operation.id].id < 0 => {
            Some((bounds.for_read(&operation.span).start() - i128::from(count)).max(0) as u64)
        }
        _ => None,
    };
    let least_shortfall = operations.iter().filter_map(final_shortfall).min();
    let has_read = operations.iter().any(|operation| matches!(operation.action, CounterAction::Read(_)));
    let was_tested = origins.require_activity(findings, "counter", has_read)?;
    operations.retain(|operation| final_shortfall(operation).is_none_or(|shortfall| shortfall == 0));
    let anomalies = checkers::check_counter(&operations, initial, &origins);
    if was_tested || anomalies.iter().next().is_some() {
        store_forbidden_anomalies(findings, anomalies.iter(), None)?;
    }
    match (state, least_shortfall) {
        (Some(state), Some(shortfall)) if was_tested => {
            let detail =
                Some(format!("The final count is {shortfall} less than the acknowledged increments add up to."));
            let violation = SafetyViolation { detail, ..SafetyViolation::new(SafetyMeasure::LostWrites, shortfall) };
            origins.store_losses(findings, state, violation, std::iter::empty())
        }
        _ if was_tested => findings.add_inconclusive("The counter could not be read at the end."),
        _ => Ok(()),
    }
}
