//! Judges the answers that any workload got, whichever consistency check it asked for.

use super::store::{store_note, store_safety_violation};
use super::workloads::WorkloadScope;
use crate::record::safety::{MeasuredTimeWindow, SafetyMeasure, SafetyViolation};
use crate::record::service::NoteEffect;
use crate::rows::SqliteTypedQueryExt;
use crate::sqlite::quote_text;
use anyhow::Result;
use rusqlite::Connection;

/// The most distinct descriptions of wrong answers that a violation quotes. Each may be a whole line.
const MAX_QUOTED_ANSWERS: usize = 3;

/// Stores a violation if the service gave wrong answers, and makes the run inconclusive if it gave none at all.
pub(super) fn check_answers(connection: &Connection, scope: WorkloadScope, has_check: bool) -> Result<()> {
    let is_own = format!("workload IS {}", scope.workload.map_or("NULL".into(), quote_text));
    if let Some(violation) = find_wrong_answers(connection, scope.variant, &is_own)? {
        return Ok(store_safety_violation(connection, scope, &violation)?);
    }
    let sql = "SELECT finished AND EXISTS (SELECT 1 FROM operation WHERE variant = ?1 AND workload IS ?2)
            AND NOT EXISTS (SELECT 1 FROM operation WHERE variant = ?1 AND workload IS ?2 AND outcome = 'ok')
        FROM service WHERE variant = ?1";
    // A consistency check says by itself when it had nothing to check.
    if !has_check && connection.row(sql, scope.parameters())? {
        let note = "No operation of the workload succeeded, so there was no answer to check.";
        store_note(connection, scope, note, NoteEffect::Inconclusive)?;
    }
    Ok(())
}

/// Sums up the wrong answers among a run's operations that meet an SQL condition, if there are any.
pub fn find_wrong_answers(connection: &Connection, variant: &str, condition: &str) -> Result<Option<SafetyViolation>> {
    let wrong = format!("FROM operation WHERE variant = ? AND outcome = 'wrong' AND {condition}");
    let sql = format!(
        "SELECT count(*), iif(min(node) = max(node), min(node), NULL), min(start_s), max(start_s + latency_ms / 1000) {wrong}"
    );
    let (count, node, first_s, last_s): (u64, _, Option<f64>, Option<f64>) = connection.row(&sql, [variant])?;
    if count == 0 {
        return Ok(None);
    }
    let sql =
        format!("SELECT detail {wrong} AND detail NOTNULL GROUP BY 1 ORDER BY min(id) LIMIT {MAX_QUOTED_ANSWERS}");
    Ok(Some(SafetyViolation {
        node,
        sample: connection.rows(&sql, [variant])?,
        window: MeasuredTimeWindow::spanning(first_s.into_iter().chain(last_s)),
        ..SafetyViolation::new(SafetyMeasure::Wrong, count)
    }))
}
