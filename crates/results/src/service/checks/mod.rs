//! Judges what a run recorded of its workload and its final phase, and stores each measure with its violations.
//!
//! The algorithms are in the `checkers` crate. A measure that could not be checked stays NULL and is never taken to be
//! zero, and a note then makes the run inconclusive.

mod final_state;
mod findings;
mod history;
mod registers;
mod responsiveness;
mod set;
mod verification;

use crate::record::service::ConsistencyCheckKind;
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use final_state::StoredFinalState;
use findings::CheckFindingsWriter;
use rusqlite::Connection;
use serde::Deserialize;

/// What decides which checks can be made on a run.
#[derive(Deserialize)]
struct HistoryCheckPreconditions {
    checks: Option<ConsistencyCheckKind>,
    /// Whether the workload's final phase has been recorded.
    was_read: bool,
    finished: bool,
}

/// Makes every check that applies to one variant.
pub fn check_history(connection: &Connection, variant: &str) -> Result<()> {
    let sql = "SELECT checks, was_read, finished FROM service WHERE variant = ?";
    let run: HistoryCheckPreconditions = connection.row(sql, [variant])?;
    let findings = CheckFindingsWriter { connection, variant };
    let final_state = run.was_read.then(|| StoredFinalState::load(connection, variant)).transpose()?;
    match (run.checks, &final_state) {
        (Some(ConsistencyCheckKind::Set), Some(final_state)) => set::check(&findings, final_state)?,
        // A run that was cut short has no record of the writes that were in flight.
        (Some(ConsistencyCheckKind::Register), _) if run.finished => registers::check(&findings, final_state.as_ref())?,
        _ => {}
    }
    if let Some(final_state) = &final_state {
        responsiveness::check(&findings, final_state)?;
    }
    if run.finished {
        verification::check(&findings)?;
    }
    Ok(())
}
