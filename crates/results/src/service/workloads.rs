//! The workloads of an experiment that has several. Each has a row with its own measures, which add up to the run's.

use crate::file::ResultsFile;
use crate::record::service::ConsistencyCheckKind;
use anyhow::Result;
use rusqlite::{Connection, ToSql, params};

/// Gives the run the totals of its workloads' measures. A node that two workloads find at fault counts once.
const SUM_UP_SQL: &str = "
UPDATE service SET (unsent, kept_up, lost_writes, unexpected_values, duplicated_values, failed_writes_present, linearizable,
    anomalies, reordered_messages, violations, diverged_replicas, unresponsive_nodes, strongest_level) = (
    SELECT sum(unsent), min(kept_up), sum(lost_writes), sum(unexpected_values), sum(duplicated_values),
        sum(failed_writes_present), min(linearizable), sum(anomalies), sum(reordered_messages), sum(violations),
        max(diverged_replicas), max(unresponsive_nodes), iif(min(strongest_level) = max(strongest_level), min(strongest_level), NULL)
    FROM named_workload WHERE variant = ?1)
WHERE variant = ?1 AND EXISTS (SELECT 1 FROM named_workload WHERE variant = ?1)";

/// The run, and the workload in it, that a record or a finding belongs to.
#[derive(Clone, Copy)]
pub(super) struct WorkloadScope<'a> {
    pub variant: &'a str,
    /// The NAME of `[workloads.NAME]`. It is `None` for `[workload]`, and for what concerns the whole run.
    pub workload: Option<&'a str>,
}

impl WorkloadScope<'_> {
    /// The parameters of a query with the condition `variant = ?1 AND workload IS ?2`.
    pub fn parameters(&self) -> (&str, Option<&str>) {
        (self.variant, self.workload)
    }

    /// Sets a column of the workload's row in `workloads`, or for one without a name of the run's row in `summary`.
    pub fn set_column(&self, connection: &Connection, column: &str, value: impl ToSql) -> rusqlite::Result<()> {
        let (table, condition) =
            if self.workload.is_some() { ("named_workload", "workload = ?2") } else { ("service", "?2 ISNULL") };
        let sql = format!("UPDATE {table} SET {column} = ?3 WHERE variant = ?1 AND {condition}");
        connection.execute(&sql, params![self.variant, self.workload, value]).map(drop)
    }
}

impl ResultsFile {
    /// Adds a `[workloads.NAME]` of this kind to the selected variant.
    pub fn add_named_workload(&self, name: &str, kind: &str, check: Option<ConsistencyCheckKind>) -> Result<()> {
        let sql = "INSERT INTO named_workload (variant, workload, kind, checks) VALUES (?, ?, ?, ?)";
        self.connection.execute(sql, params![self.variant(), name, kind, check.map(<&str>::from)])?;
        Ok(())
    }

    /// The names of the selected variant's workloads. There are none for a single `[workload]`.
    pub fn workload_names(&self) -> Result<Vec<String>> {
        Ok(self.rows::<(String,)>("SELECT workload FROM workloads")?.into_iter().map(|(name,)| name).collect())
    }
}

/// Sets the run's measures from those of its workloads, if it has several.
pub(super) fn sum_up(connection: &Connection, variant: &str) -> Result<()> {
    connection.execute(SUM_UP_SQL, [variant])?;
    Ok(())
}
