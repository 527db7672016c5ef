//! Judges what a run recorded of its workload and its final phase, and stores each measure with its violations.
//!
//! The algorithms are in the `checkers` crate. A measure that could not be checked stays NULL and is never taken to be
//! zero, and a note then makes the run inconclusive.

mod anomalies;
mod append;
mod final_state;
mod findings;
mod history;
mod queue;
mod registers;
mod responsiveness;
mod set;
mod totals;
mod verification;

use super::answers;
use super::workloads::WorkloadScope;
use crate::record::operation_data::HistoryCheckParameters;
use crate::record::service::ConsistencyCheckKind;
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use checkers::{BankRules, QueueRules};
use final_state::StoredFinalState;
use findings::CheckFindingsWriter;
use rusqlite::Connection;
use serde::Deserialize;

/// What decides which checks can be made on a run.
#[derive(Deserialize)]
struct HistoryCheckPreconditions {
    /// The name of the workload, if it is one of several.
    workload: Option<String>,
    checks: Option<ConsistencyCheckKind>,
    /// Whether the workload's final phase has been recorded.
    was_read: bool,
    finished: bool,
}

/// Makes every check that applies to one variant.
pub fn check_history(connection: &Connection, variant: &str) -> Result<()> {
    let sql = "SELECT NULL AS workload, checks, was_read, finished FROM service WHERE variant = ?1
        UNION ALL SELECT workload, named_workload.checks, was_read, finished
        FROM named_workload JOIN service USING (variant) WHERE variant = ?1";
    for run in connection.rows::<HistoryCheckPreconditions>(sql, [variant])? {
        let findings =
            CheckFindingsWriter { connection, scope: WorkloadScope { variant, workload: run.workload.as_deref() } };
        check_workload(findings, &run)?;
        answers::check_answers(connection, findings.scope, run.checks.is_some())?;
        if run.finished {
            if run.workload.is_some() { require_result(&findings)? } else { verification::check(&findings)? }
        }
    }
    Ok(())
}

/// Makes the run inconclusive if the check of one of several workloads gave no result, which the totals would not show.
fn require_result(findings: &CheckFindingsWriter) -> Result<()> {
    let sql = "SELECT checks NOTNULL AND coalesce(lost_writes, linearizable, anomalies) ISNULL FROM named_workload
        WHERE variant = ?1 AND workload = ?2";
    if findings.connection.row(sql, findings.scope.parameters())? {
        findings.add_inconclusive("The consistency check gave no result.")?;
    }
    Ok(())
}

fn check_workload(findings: CheckFindingsWriter, run: &HistoryCheckPreconditions) -> Result<()> {
    let final_state = StoredFinalState::load(findings.connection, findings.scope)?.filter(|_| run.was_read);
    match (run.checks, &final_state) {
        (Some(ConsistencyCheckKind::Set), Some(final_state)) => set::check(&findings, final_state)?,
        // A run that was cut short has no record of the writes that were in flight.
        (Some(ConsistencyCheckKind::Register), _) if run.finished => registers::check(&findings, final_state.as_ref())?,
        (Some(_), _) if run.finished => check_with_parameters(&findings, final_state.as_ref())?,
        _ => {}
    }
    if let Some(final_state) = &final_state {
        responsiveness::check(&findings, final_state)?;
    }
    Ok(())
}

/// Makes the check whose parameters the workload has recorded, if it has.
fn check_with_parameters(findings: &CheckFindingsWriter, state: Option<&StoredFinalState>) -> Result<()> {
    let sql = "SELECT parameters FROM check_parameters WHERE variant = ?1 AND workload IS ?2";
    let Some(parameters) = findings.connection.optional_row::<String>(sql, findings.scope.parameters())? else {
        return Ok(());
    };
    match serde_json::from_str(&parameters)? {
        HistoryCheckParameters::Append { consistency } => append::check(findings, state, consistency)?,
        HistoryCheckParameters::Bank { accounts, total, negative_balances } => {
            let rules = BankRules { accounts, total: total.into(), allows_negative_balances: negative_balances };
            totals::check_bank(findings, &rules)?;
        }
        HistoryCheckParameters::Counter { initial } => totals::check_counter(findings, state, initial)?,
        HistoryCheckParameters::Queue { ordered, redelivers } => {
            let rules = QueueRules { is_ordered: ordered, redelivers };
            return state.map_or(Ok(()), |state| queue::check(findings, state, rules));
        }
    }
    state
        .filter(|state| state.has_replicas())
        .map_or(Ok(()), |state| registers::check_agreement(findings, state, "key"))
}
