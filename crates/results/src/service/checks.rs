//! Runs the consistency check that a workload asked for on its recorded history, and stores what it finds.
//!
//! The checks themselves are in the `checkers` crate. A measure that could not be checked stays NULL, and is never
//! taken to be zero.

use super::store::store_note;
use crate::record::service::{ConsistencyCheckKind, NoteEffect};
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use checkers::{HistoryRegisterAction, LinearizabilityTimeLimit, RegisterOperation, SetInsertOperation};
use rusqlite::{Connection, params};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::time::Duration;

const BUDGET_PER_KEY: Duration = Duration::from_secs(60);

/// What decides whether a run's history can be checked.
#[derive(Deserialize)]
struct HistoryCheckPreconditions {
    checks: Option<ConsistencyCheckKind>,
    /// Whether the set was read at the end of the run.
    was_read: bool,
    finished: bool,
    /// Whether any operation that the check needs succeeded: a write to the set, or a read of a register.
    has_evidence: bool,
}

/// Checks one variant's history for lost writes or for linearizability, as its workload asked.
pub fn check_history(connection: &Connection, variant: &str) -> Result<()> {
    let sql = "SELECT checks, was_read, finished, EXISTS (
            SELECT 1 FROM operation
            WHERE variant = ?1 AND outcome = 'ok' AND iif(checks = 'set', value NOTNULL, action = 'read')
        ) AS has_evidence FROM service WHERE variant = ?1";
    let run: HistoryCheckPreconditions = connection.row(sql, [variant])?;
    match run.checks {
        Some(_) if !run.has_evidence => Ok(store_note(
            connection,
            variant,
            "No operation succeeded that could be checked.",
            NoteEffect::Inconclusive,
        )?),
        Some(ConsistencyCheckKind::Set) if run.was_read => check_set(connection, variant),
        // A run that was cut short has no record of the writes that were in flight.
        Some(ConsistencyCheckKind::Register) if run.finished => check_registers(connection, variant),
        Some(ConsistencyCheckKind::Set | ConsistencyCheckKind::Register) | None => Ok(()),
    }
}

/// Marks each acknowledged write that the final read lacks as `lost`, and stores their count.
fn check_set(connection: &Connection, variant: &str) -> Result<()> {
    let mut ids = Vec::new();
    let mut insertions = Vec::new();
    // An acknowledgement that came after the timeout is a promise all the same.
    let sql = "SELECT id, value, outcome = 'ok' OR mode IS 'late' FROM operation WHERE variant = ? AND value NOTNULL";
    connection.for_each_row(sql, [variant], |row| {
        let (id, member, acknowledged): (i64, i64, bool) = row.read()?;
        ids.push(id);
        insertions.push(SetInsertOperation { member, acknowledged });
        Ok(())
    })?;
    let final_members = connection.rows("SELECT value FROM survivor WHERE variant = ?", [variant])?;
    let lost = checkers::find_lost_writes(&insertions, &final_members);
    let mut mark_lost = connection.prepare("UPDATE operation SET mode = 'lost' WHERE id = ?")?;
    for &index in &lost {
        mark_lost.execute([ids[index]])?;
    }
    connection.execute("UPDATE service SET lost_writes = ? WHERE variant = ?", params![lost.len() as i64, variant])?;
    Ok(())
}

/// A read that succeeded, or a write that may have taken effect, as the `operation` table has it.
#[derive(Deserialize)]
struct RegisterCheckOperationRow {
    id: i64,
    key: i64,
    is_read: bool,
    value: Option<i64>,
    sent_s: f64,
    /// When the answer came; NULL if the outcome is unknown.
    answered_s: Option<f64>,
}

/// The history of one register, with the id in the `operation` table of each of its operations.
#[derive(Default)]
struct RecordedRegisterHistory {
    ids: Vec<i64>,
    operations: Vec<RegisterOperation>,
}

fn load_registers(connection: &Connection, variant: &str) -> Result<BTreeMap<i64, RecordedRegisterHistory>> {
    let sql = "SELECT id, key, action = 'read' AS is_read, value, sent_s,
            iif(outcome = 'ok', start_s + latency_ms / 1000, NULL) AS answered_s
        FROM operation WHERE variant = ? AND (outcome = 'ok' OR (action = 'write' AND outcome != 'failed'))
        ORDER BY sent_s";
    let nanoseconds = |seconds: f64| (seconds * 1e9) as u64;
    let mut registers = BTreeMap::<i64, RecordedRegisterHistory>::new();
    connection.for_each_row(sql, [variant], |row| {
        let row: RegisterCheckOperationRow = row.read()?;
        let register = registers.entry(row.key).or_default();
        register.ids.push(row.id);
        register.operations.push(RegisterOperation {
            invoked: nanoseconds(row.sent_s),
            completed: row.answered_s.map(nanoseconds),
            action: if row.is_read {
                HistoryRegisterAction::Read(row.value)
            } else {
                HistoryRegisterAction::Write(row.value)
            },
        });
        Ok(())
    })?;
    Ok(registers)
}

/// Stores whether every register is linearizable, with the first counterexample or a note on each undecided key.
fn check_registers(connection: &Connection, variant: &str) -> Result<()> {
    let registers = load_registers(connection, variant)?;
    let histories = registers.iter().map(|(key, register)| (*key, &register.operations[..]));
    let findings = checkers::check_registers(histories, None, LinearizabilityTimeLimit::PerRegister(BUDGET_PER_KEY));
    for (key, _) in &findings.undecided {
        let note = format!("The checker reached no verdict on key {key} within its budget.");
        store_note(connection, variant, &note, NoteEffect::Inconclusive)?;
    }
    if let Some((key, counterexample)) = &findings.violation {
        for &index in &counterexample.operations {
            connection.execute("INSERT INTO violation VALUES (?)", [registers[key].ids[index]])?;
        }
    }
    let sql = "UPDATE service SET linearizable = ? WHERE variant = ?";
    connection.execute(sql, params![findings.is_linearizable(), variant])?;
    Ok(())
}
