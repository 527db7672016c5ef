//! Computes the measures of a service experiment from its record: latencies, downtime, recovery time and error spread.
//!
//! A fault is held responsible for the time from its start until another fault begins after its end and the service
//! has recovered.

use super::recovery::{self, FiringRecovery};
use super::timeline::{OperationSample, OperationSampleSlice};
use super::workloads::{self, WorkloadScope};
use super::{checks, lost_write_causes};
use crate::file::ResultsFile;
use crate::record::service::OperationFailureMode;
use crate::rows::SqliteTypedQueryExt;
use anyhow::{Context, Result};
use rusqlite::{Connection, params};
use serde::Deserialize;
use std::ops::Range;

/// Records the first sign of trouble on each node that no fault was hitting: the node went down, its `errors` sensor
/// rose, or an operation of the workload went wrong. Each sign is attributed to the latest fault before it. Signs
/// after `?2`, the time at which a remote host was lost, are left out.
const INSERT_SPREAD_SQL: &str = "
WITH change AS (
    SELECT node, sensor, time_s, value - lag(value) OVER (PARTITION BY node, sensor ORDER BY time_s) AS step
    FROM main.samples WHERE variant = ?1 AND sensor IN ('up', 'errors')
), sign AS (
    SELECT node, iif(sensor = 'up', 'down', 'errors') AS sign, time_s FROM change WHERE iif(sensor = 'up', step < 0, step > 0)
    UNION ALL SELECT 'workload', min(mode), min(start_s + latency_ms / 1000) FROM operation
    WHERE variant = ?1 AND mode != 'lost' GROUP BY CAST(20 * (start_s + latency_ms / 1000) AS INT)
), hit AS MATERIALIZED (SELECT * FROM fault WHERE variant = ?1 AND applied AND NOT corrective), blamed AS (
    SELECT *, (SELECT id FROM hit WHERE start_s <= time_s ORDER BY start_s DESC) AS cause FROM sign
)
INSERT INTO contagion SELECT ?1, cause, node, sign, min(time_s) FROM blamed WHERE cause NOTNULL AND time_s < ?2 AND NOT EXISTS (
    SELECT 1 FROM fault WHERE variant = ?1 AND fault.node = blamed.node
    AND (id = cause OR time_s BETWEEN start_s AND ifnull(end_s, time_s) + 0.1)
) GROUP BY cause, node";

/// Records lost writes as a sign of trouble, for a firing whose clients saw no other.
const INSERT_LOSS_SPREAD_SQL: &str = "
INSERT INTO contagion SELECT ?1, ?2, 'workload', 'lost', ?3
WHERE NOT EXISTS (SELECT 1 FROM contagion WHERE variant = ?1 AND fault = ?2 AND node = 'workload')";

/// Cuts a run short at `?2`, the time at which a remote host was lost. What was seen later says nothing of the service.
const HOST_LOSS_CLEANUP_SQL: [&str; 5] = [
    "UPDATE named_workload SET violations = NULL WHERE variant = ?1 AND ?2 NOTNULL",
    "DELETE FROM operation WHERE variant = ?1 AND start_s + latency_ms / 1000 > ?2",
    "UPDATE service SET seconds = min(seconds, ?2), finished = 0, was_read = 0, violations = NULL WHERE variant = ?1",
    "UPDATE note SET fails = 0, effect = 'none' WHERE variant = ?1 AND ?2 NOTNULL",
    "DELETE FROM safety_violation WHERE variant = ?1 AND ?2 NOTNULL",
];

/// The period during which one firing of a fault was active on any of the nodes that it hit.
#[derive(Deserialize)]
struct FaultFiringPeriod {
    id: i64,
    start_s: f64,
    end_s: f64,
}

impl ResultsFile {
    /// Runs the consistency checks and computes the measures of the selected variant, as far as it has run.
    pub fn compute_measures(&mut self) -> Result<()> {
        let variant = self.variant().to_owned();
        let transaction = self.connection.transaction()?;
        let host_lost_s: Option<f64> =
            transaction.row("SELECT min(lost_s) FROM machine WHERE variant = ?", [&variant])?;
        if let Some(lost_s) = host_lost_s {
            for sql in HOST_LOSS_CLEANUP_SQL {
                transaction.execute(sql, params![variant, lost_s])?;
            }
        }
        let host_lost_s = host_lost_s.unwrap_or(f64::MAX);
        checks::check_history(&transaction, &variant)?;
        workloads::sum_up(&transaction, &variant)?;

        let whole_run = WorkloadScope { variant: &variant, workload: None };
        let samples = load_operations(&transaction, whole_run)?;
        let operations = OperationSampleSlice(&samples);
        store_latencies(&transaction, whole_run, operations)?;

        let end_s: f64 = transaction.row("SELECT seconds FROM service WHERE variant = ?", [&variant])?;
        let sql = "SELECT id, min(start_s) AS start_s, min(?2, max(ifnull(end_s, ?2))) AS end_s FROM fault
            WHERE variant = ?1 AND applied AND NOT corrective AND fault.start_s < ?3 GROUP BY id ORDER BY 2";
        let firings: Vec<FaultFiringPeriod> = transaction.rows(sql, params![variant, end_s, host_lost_s])?;
        let periods: Vec<_> = firings.iter().map(|firing| firing.start_s..firing.end_s).collect();
        let loss_times = lost_write_causes::loss_times_by_firing(&transaction, &variant, &periods)?;
        transaction.execute(INSERT_SPREAD_SQL, params![variant, host_lost_s])?;
        let timeline = OperationAndFaultTimeline { operations, firings: &firings, loss_times: &loss_times, end_s };
        timeline.store_measures(&transaction, &variant)?;
        for name in transaction.rows::<String>("SELECT workload FROM named_workload WHERE variant = ?", [&variant])? {
            let scope = WorkloadScope { workload: Some(&name), ..whole_run };
            let operations = OperationSampleSlice(&load_operations(&transaction, scope)?);
            store_latencies(&transaction, scope, operations)?;
            OperationAndFaultTimeline { operations, ..timeline }.store_workload_measures(&transaction, scope)?;
        }
        transaction.commit()?;
        // The user's measures and expectations may read the verdict that the run has without them.
        self.store_service_verdict().map(drop)
    }

    /// Stores one of the user's own measures for the selected variant. Its value is the first cell of the query.
    pub fn add_measure(&mut self, name: &str, sql: &str) -> Result<()> {
        let value = self.query(sql).with_context(|| format!("the measure {name}"))?.rows.into_iter().flatten().next();
        self.connection.execute("REPLACE INTO measure VALUES (?, ?, ?)", params![self.variant(), name, value])?;
        Ok(())
    }
}

fn store_latencies(connection: &Connection, scope: WorkloadScope, operations: OperationSampleSlice) -> Result<()> {
    let latencies = operations.percentiles([0.5, 0.9, 0.99, 1.0]);
    for (column, latency) in ["p50_ms", "p90_ms", "p99_ms", "max_ms"].into_iter().zip(latencies) {
        scope.set_column(connection, column, latency)?;
    }
    Ok(())
}

/// Reads the operations of a named workload, or else of the whole run, in the order in which they were due.
fn load_operations(connection: &Connection, scope: WorkloadScope) -> Result<Vec<OperationSample>> {
    let sql = "SELECT start_s, latency_ms, outcome = 'ok' AS is_ok, mode FROM operation
        WHERE variant = ?1 AND (?2 ISNULL OR workload = ?2)";
    let mut samples: Vec<OperationSample> = connection.rows(sql, scope.parameters())?;
    samples.sort_by(|one, other| one.start_s.total_cmp(&other.start_s));
    Ok(samples)
}

/// A run's operations and fault firings, from which the effect of each fault is measured.
struct OperationAndFaultTimeline<'a> {
    operations: OperationSampleSlice<'a>,
    /// The applied faults, without repair actions, in order of their start.
    firings: &'a [FaultFiringPeriod],
    /// For each firing, the times at which the writes that are attributed to it were lost.
    loss_times: &'a [Vec<f64>],
    /// The end of the measured time.
    end_s: f64,
}

impl OperationAndFaultTimeline<'_> {
    /// Stores the downtime, the recovery, the lost writes and the three phases of each firing.
    fn store_measures(&self, connection: &Connection, variant: &str) -> Result<()> {
        let mut recoveries = Vec::new();
        for (index, firing) in self.firings.iter().enumerate() {
            let Range { start: from_s, end: until_s } = self.gap_around(index);
            let over_s = self.end_of_responsibility(index, until_s);
            let downtime_s = self.operations_under(firing, over_s).downtime(over_s);
            let losses = &self.loss_times[index];
            connection.execute(
                "UPDATE fault SET downtime_s = ?1, lost_writes = (SELECT ?2 FROM service WHERE variant = ?3 AND lost_writes NOTNULL)
                WHERE variant = ?3 AND id = ?4 AND applied",
                params![downtime_s, losses.len() as i64, variant, firing.id],
            )?;
            if let Some(first_loss_s) = losses.iter().copied().reduce(f64::min) {
                connection.execute(INSERT_LOSS_SPREAD_SQL, params![variant, firing.id, first_loss_s])?;
            }
            if !self.operations.0.is_empty() {
                recoveries.push((firing.id, self.recovery(firing, over_s)));
            }
            let phases = [
                ("before", from_s..firing.start_s),
                ("during", firing.start_s..firing.end_s),
                ("after", firing.end_s..until_s),
            ];
            for (name, period) in phases.into_iter().filter(|(_, period)| !period.is_empty()) {
                self.store_phase(connection, variant, index, name, period)?;
            }
        }
        recovery::store_recoveries(connection, variant, &recoveries)
    }

    /// Stores the longest downtime and the slowest recovery that one of several workloads saw. The answers to the others
    /// would hide its downtime, so each firing keeps the longest of any workload.
    fn store_workload_measures(&self, connection: &Connection, scope: WorkloadScope) -> Result<()> {
        let (mut downtimes_s, mut recoveries_s) = (Vec::new(), Vec::new());
        for (index, firing) in self.firings.iter().enumerate() {
            let over_s = self.end_of_responsibility(index, self.gap_around(index).end);
            let Some(downtime_s) = self.operations_under(firing, over_s).downtime(over_s) else { continue };
            let sql =
                "UPDATE fault SET downtime_s = max(ifnull(downtime_s, 0), ?) WHERE variant = ? AND id = ? AND applied";
            connection.execute(sql, params![downtime_s, scope.variant, firing.id])?;
            downtimes_s.push(downtime_s);
            recoveries_s.push(self.recovery_time(firing, over_s));
        }
        scope.set_column(connection, "downtime_s", downtimes_s.into_iter().reduce(f64::max))?;
        let slowest_s = recoveries_s.into_iter().reduce(|one, other| Some(one?.max(other?))).flatten();
        Ok(scope.set_column(connection, "recovery_s", slowest_s)?)
    }

    /// The period from the last end of a fault before this firing to the first start of a fault after it.
    fn gap_around(&self, index: usize) -> Range<f64> {
        let firing = &self.firings[index];
        let earlier_ends = self.firings[..index].iter().map(|earlier| earlier.end_s);
        let from_s = earlier_ends.filter(|&end_s| end_s <= firing.start_s).fold(0.0, f64::max);
        let until_s = self.later_starts(index).find(|&start_s| start_s >= firing.end_s && start_s > firing.start_s);
        from_s..until_s.unwrap_or(self.end_s)
    }

    fn later_starts(&self, index: usize) -> impl Iterator<Item = f64> {
        self.firings[index + 1..].iter().map(|later| later.start_s)
    }

    /// Finds the first start of a fault, from `next_start_s` on, by which the service had recovered from this firing.
    /// Trouble that is still going on when the next fault comes is not over for this one either.
    fn end_of_responsibility(&self, index: usize, next_start_s: f64) -> f64 {
        let later = self.later_starts(index).filter(|&start_s| start_s > next_start_s);
        let has_recovered = |&time_s: &f64| self.recovery_time(&self.firings[index], time_s).is_some();
        [next_start_s].into_iter().chain(later).find(has_recovered).unwrap_or(self.end_s)
    }

    /// The operations from a firing's start to `until_s`, without those that a fault starting then could have hit.
    fn operations_under(&self, firing: &FaultFiringPeriod, until_s: f64) -> OperationSampleSlice<'_> {
        let due = self.operations.within(&(firing.start_s..until_s));
        if until_s < self.end_s { due.ended_by(until_s) } else { due }
    }

    fn recovery_time(&self, firing: &FaultFiringPeriod, until_s: f64) -> Option<f64> {
        let before_any_fault = self.operations.within(&(0.0..self.firings[0].start_s));
        self.operations_under(firing, until_s).recovery_time(firing.start_s, before_any_fault)
    }

    fn recovery(&self, firing: &FaultFiringPeriod, until_s: f64) -> FiringRecovery {
        let last_failure = || self.operations_under(firing, until_s).0.iter().rfind(|sample| !sample.is_ok).copied();
        match self.recovery_time(firing, until_s) {
            Some(seconds) => FiringRecovery::After(seconds),
            None => match last_failure() {
                Some(failure) => FiringRecovery::StillFailingAfter(failure.start_s - firing.start_s),
                None => FiringRecovery::NoOperations,
            },
        }
    }

    /// Stores one phase of the firing with this index.
    fn store_phase(
        &self,
        connection: &Connection,
        variant: &str,
        index: usize,
        name: &str,
        period: Range<f64>,
    ) -> Result<()> {
        let operations = self.operations.within(&period);
        let [p50, p99] = operations.percentiles([0.5, 0.99]);
        let [wrong, late, lost, error, no_answer] = OperationFailureMode::ALL.map(|mode| match mode {
            OperationFailureMode::Lost => {
                self.loss_times[index].iter().filter(|time_s| period.contains(time_s)).count()
            }
            _ => operations.failure_count(mode),
        } as i64);
        connection.execute(
            "INSERT INTO phase VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                variant,
                self.firings[index].id,
                name,
                period.start,
                period.end,
                operations.0.len() as i64,
                operations.ok_count() as i64,
                p50,
                p99,
                wrong,
                late,
                lost,
                error,
                no_answer,
            ],
        )?;
        Ok(())
    }
}
