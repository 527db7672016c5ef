//! What the final phase of a run needs to know about the operations of its measured time.

use super::recorder::ExperimentRecorderHandle;
use crate::query::Value;
use crate::sqlite::quote_text;
use anyhow::Result;
use std::time::Duration;

/// An SQL condition on an operation. An acknowledgement that came after the timeout is a promise all the same, and so
/// is one in a scenario whose later steps failed.
pub(super) const IS_ACKNOWLEDGED_SQL: &str =
    "(outcome = 'ok' OR mode IS 'late' OR action = 'scenario' AND data NOTNULL)";
/// How long a query on the history may take, which includes the wait for a recorder that is behind.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3600);

impl ExperimentRecorderHandle {
    /// The members of the set that the service has acknowledged so far.
    pub async fn acknowledged_members(&self) -> Result<Vec<i64>> {
        self.integers(&format!("SELECT value FROM history WHERE value NOTNULL AND {IS_ACKNOWLEDGED_SQL}")).await
    }

    /// The keys of the registers that have been read or written so far, in order.
    pub async fn used_register_keys(&self) -> Result<Vec<i64>> {
        self.integers("SELECT DISTINCT key FROM history ORDER BY key").await
    }

    /// The highest number that a write or a request has had so far, or 0 if there was none.
    pub async fn highest_operation_number(&self) -> Result<u64> {
        let sql = "SELECT max(ifnull(value, key)) FROM history WHERE action != 'read'";
        Ok(self.integers(sql).await?.first().map_or(0, |number| number.unsigned_abs()))
    }

    /// Whether the latest write succeeded, and was sent when every fault was over.
    pub async fn has_written_since_last_fault(&self) -> Result<bool> {
        let sql = "SELECT outcome = 'ok' AND NOT EXISTS (SELECT 1 FROM faults WHERE end_s ISNULL OR end_s >= sent_s)
            FROM (SELECT outcome, sent_s FROM history WHERE action != 'read' AND value NOTNULL ORDER BY start_s DESC LIMIT 1)";
        Ok(self.integers(sql).await? == [1])
    }

    /// Runs a query on `history`, which has this workload's operations, and returns the integers that it selects.
    async fn integers(&self, sql: &str) -> Result<Vec<i64>> {
        let workload = self.workload.as_deref().map_or("NULL".into(), quote_text);
        let sql = format!("WITH history AS (SELECT * FROM operations WHERE workload IS {workload}) {sql}");
        let cells = self.query_with_timeout(&sql, QUERY_TIMEOUT).await?.rows.into_iter().flatten();
        Ok(cells.filter_map(|cell| if let Value::Integer(number) = cell { Some(number) } else { None }).collect())
    }
}
