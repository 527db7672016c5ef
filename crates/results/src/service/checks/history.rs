//! Loads the history that the checks judge: the operations of the measured time, followed by those of the final phase.

use crate::record::service::OperationOutcome;
use crate::rows::SqliteTypedQueryExt;
use crate::service::history::IS_ACKNOWLEDGED_SQL;
use crate::service::workloads::WorkloadScope;
use anyhow::Result;
use rusqlite::Connection;
use serde::Deserialize;

/// An operation that read or wrote the workload's data.
#[derive(Deserialize)]
pub struct CheckedOperationRow<'a> {
    /// The id in `operations`, or if it is negative in `final_operations`.
    pub id: i64,
    pub node: Option<&'a str>,
    pub is_read: bool,
    pub is_cas: bool,
    /// The value that a compare-and-set expected.
    pub expected: Option<i64>,
    pub key: Option<i64>,
    pub value: Option<i64>,
    /// What users call the write of a scenario, such as `order 17`.
    pub label: Option<&'a str>,
    pub outcome: OperationOutcome,
    /// Whether the service reported success, even if it did so after the timeout.
    pub is_acknowledged: bool,
    /// When the operation was sent, or when it was due if it never was.
    pub sent_s: f64,
    /// When the answer came or the wait for it ended.
    pub ended_s: f64,
}

impl CheckedOperationRow<'_> {
    /// Whether the operation is an acknowledged write of the measured time. Without one, a check has tested nothing.
    pub fn is_measured_write(&self) -> bool {
        self.id > 0 && self.is_acknowledged && !self.is_read
    }
}

/// Passes each read and each write of a workload to `visit`, in the order in which they were sent.
pub(super) fn for_each_operation(
    connection: &Connection,
    scope: WorkloadScope,
    mut visit: impl FnMut(CheckedOperationRow),
) -> Result<()> {
    let columns = "id, node, action = 'read' AS is_read, key, value, outcome,
        iif(action = 'scenario', data ->> 'acknowledged', NULL) AS label, action = 'cas' AS is_cas,
        iif(action = 'cas', data ->> 'from', NULL) AS expected";
    let condition = "variant = ?1 AND workload IS ?2 AND (action = 'read' OR value NOTNULL)";
    let sql = format!(
        "SELECT {columns}, {IS_ACKNOWLEDGED_SQL} AS is_acknowledged, ifnull(sent_s, start_s) AS sent_s,
            start_s + latency_ms / 1000 AS ended_s FROM operation WHERE {condition}
        UNION ALL SELECT {columns}, outcome = 'ok', sent_s, ended_s FROM final_operation WHERE {condition}
        ORDER BY sent_s"
    );
    connection.for_each_row(&sql, scope.parameters(), |row| row.read().map(&mut visit))
}
