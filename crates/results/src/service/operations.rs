//! Reads a run's operations back as the workload recorded them, for the checks and for the export of its history.

use super::history::IS_ACKNOWLEDGED_SQL;
use super::workloads::WorkloadScope;
use crate::file::ResultsFile;
use crate::record::operation_columns::OperationColumns;
use crate::record::operation_data::OperationData;
use crate::record::service::{OperationAction, OperationOutcome};
use crate::rows::SqliteTypedQueryExt;
use anyhow::{Context, Result};
use checkers::{HistoryOutcome, OperationSpan};
use rusqlite::Connection;
use serde::Deserialize;

const NANOSECONDS_PER_SECOND: f64 = 1e9;

/// An operation that read or changed the workload's data, in the measured time or in the final phase.
pub struct RecordedOperation<'a> {
    /// The id in `operations`, or if it is negative in `final_operations`.
    pub id: i64,
    pub node: Option<&'a str>,
    /// When it was sent and when it ended, in nanoseconds of measured time.
    pub span: OperationSpan,
    /// Whether the service reported success, even if it did so after the timeout.
    pub is_acknowledged: bool,
    pub action: OperationAction,
    pub data: OperationData,
    /// The error message, or what was wrong with the answer.
    pub detail: Option<&'a str>,
}

#[derive(Deserialize)]
struct RecordedOperationRow<'a> {
    id: i64,
    node: Option<&'a str>,
    sent_s: f64,
    ended_s: f64,
    outcome: OperationOutcome,
    is_acknowledged: bool,
    action: &'a str,
    key: Option<i64>,
    value: Option<i64>,
    data: Option<String>,
    detail: Option<&'a str>,
}

pub(super) fn to_seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / NANOSECONDS_PER_SECOND
}

impl ResultsFile {
    /// Passes each operation of the selected variant's history to `visit`. Of several workloads, one must be named.
    pub fn for_each_recorded_operation(
        &self,
        workload: Option<&str>,
        visit: impl FnMut(RecordedOperation),
    ) -> Result<()> {
        for_each_recorded_operation(&self.connection, WorkloadScope { variant: self.variant(), workload }, visit)
    }

    /// The key and the value of each register of the selected variant that was not empty before the run.
    pub fn initial_registers(&self, workload: Option<&str>) -> Result<Vec<(i64, i64)>> {
        if !self.connection.table_exists(None, "initial_register")? {
            return Ok(Vec::new());
        }
        let sql = "SELECT key, value FROM initial_register WHERE variant = ?1 AND workload IS ?2";
        self.connection.rows(sql, (self.variant(), workload))
    }
}

/// Passes on the operations of the measured time, and then those of the final phase, each as they were recorded.
pub(super) fn for_each_recorded_operation(
    connection: &Connection,
    scope: WorkloadScope,
    mut visit: impl FnMut(RecordedOperation),
) -> Result<()> {
    let columns = "id, node, outcome, action, key, value, data, detail";
    let measured = format!(
        "SELECT {columns}, {IS_ACKNOWLEDGED_SQL} AS is_acknowledged, ifnull(sent_s, start_s) AS sent_s,
            start_s + latency_ms / 1000 AS ended_s FROM operations WHERE variant = ?1 AND workload IS ?2"
    );
    let last = format!(
        "SELECT {columns}, outcome = 'ok' AS is_acknowledged, sent_s, ended_s FROM final_operations
        WHERE variant = ?1 AND workload IS ?2 ORDER BY id DESC"
    );
    for sql in [measured, last] {
        connection.for_each_row(&sql, scope.parameters(), |row| {
            let RecordedOperationRow {
                id,
                node,
                sent_s,
                ended_s,
                outcome,
                is_acknowledged,
                action,
                key,
                value,
                data,
                detail,
            } = row.read()?;
            let decoded = OperationColumns { action, key, value, data }.decode();
            let Some((action, data)) = decoded.with_context(|| format!("operation {id}"))? else { return Ok(()) };
            let outcome = match outcome {
                OperationOutcome::Ok => HistoryOutcome::Ok,
                OperationOutcome::Failed => HistoryOutcome::Failed,
                OperationOutcome::Unknown | OperationOutcome::Wrong => HistoryOutcome::Unknown,
            };
            let [invoked, completed] = [sent_s, ended_s.max(sent_s)].map(|time| (time * NANOSECONDS_PER_SECOND) as u64);
            let span = OperationSpan { invoked, completed, outcome };
            visit(RecordedOperation { id, node, span, is_acknowledged, action, data, detail });
            Ok(())
        })?;
    }
    Ok(())
}
