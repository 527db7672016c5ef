//! Checks the history of a run: for lost writes, or for linearizability. What was not checked stays NULL.

use checkers::{LinearizabilityResult, RegisterAction};
use rusqlite::{Connection, Result, params};
use std::collections::BTreeMap;
use std::time::Duration;

const BUDGET_PER_KEY: Duration = Duration::from_secs(60);

pub fn check_history(connection: &Connection, variant: &str) -> Result<()> {
    let sql = "SELECT ifnull(checks, ''), was_read, finished,
        EXISTS (SELECT 1 FROM operation WHERE variant = ?1 AND outcome = 'ok' AND iif(checks = 'set', value NOTNULL, action = 'read'))
        FROM service WHERE variant = ?1";
    let (check, was_read, finished, has_evidence): (String, bool, bool, bool) =
        connection.query_row(sql, [variant], |row| row.try_into())?;
    match &*check {
        "" => Ok(()),
        _ if !has_evidence => add_note(connection, variant, "No operation succeeded that could be checked."),
        "set" if was_read => find_lost_writes(connection, variant),
        // A run that was cut short has no record of the writes that were under way.
        "register" if finished => check_registers(connection, variant),
        _ => Ok(()),
    }
}

fn add_note(connection: &Connection, variant: &str, text: &str) -> Result<()> {
    connection.execute("INSERT INTO note VALUES (?, 0, ?)", [variant, text]).map(drop)
}

fn find_lost_writes(connection: &Connection, variant: &str) -> Result<()> {
    // An acknowledgement that came late is one all the same.
    let lost = connection.execute(
        "UPDATE operation SET mode = 'lost' WHERE variant = ?1 AND value NOTNULL AND (outcome = 'ok' OR mode = 'late')
        AND value NOT IN (SELECT value FROM survivor WHERE variant = ?1)",
        [variant],
    )?;
    connection.execute("UPDATE service SET lost_writes = ? WHERE variant = ?", params![lost as i64, variant]).map(drop)
}

fn check_registers(connection: &Connection, variant: &str) -> Result<()> {
    let mut statement = connection.prepare(
        "SELECT id, key, action = 'read', value, sent_s, iif(outcome = 'ok', start_s + latency_ms / 1000, NULL) FROM operation
        WHERE variant = ? AND (outcome = 'ok' OR (action = 'write' AND outcome != 'failed')) ORDER BY sent_s",
    )?;
    let (mut rows, mut keys) = (statement.query([variant])?, BTreeMap::<i64, (Vec<i64>, Vec<_>)>::new());
    while let Some(row) = rows.next()? {
        let (id, key, is_read, value, sent_s, answered_s): (_, _, bool, _, f64, Option<f64>) = row.try_into()?;
        let nanoseconds = |seconds: f64| (seconds * 1e9) as u64;
        let action = if is_read { RegisterAction::Read(value) } else { RegisterAction::Write(value) };
        let (ids, operations) = keys.entry(key).or_default();
        ids.push(id);
        operations.push(checkers::RegisterOperation {
            invoked: nanoseconds(sent_s),
            completed: answered_s.map(nanoseconds),
            action,
        });
    }
    let mut linearizable = Some(true);
    for (key, (ids, operations)) in keys {
        match checkers::check_register(&operations, None, BUDGET_PER_KEY) {
            LinearizabilityResult::Linearizable => {}
            LinearizabilityResult::Unknown => {
                linearizable = None;
                add_note(
                    connection,
                    variant,
                    &format!("The checker reached no verdict on key {key} within its budget."),
                )?;
            }
            LinearizabilityResult::Violated(proof) => {
                proof.into_iter().try_for_each(|index| {
                    connection.execute("INSERT INTO violation VALUES (?)", [ids[index]]).map(drop)
                })?;
                linearizable = Some(false);
                break;
            }
        }
    }
    connection
        .execute("UPDATE service SET linearizable = ? WHERE variant = ?", params![linearizable, variant])
        .map(drop)
}
