//! Computes the measures of a run from its record.

use super::FailureMode;
use super::timeline::{OperationSample, OperationSeries};
use crate::ResultsFile;
use anyhow::{Context, Result};
use rusqlite::{Connection, params};

/// The first sign of trouble on each host that no fault had hit: it went down, its `errors` rose, or it is the
/// workload's and an operation went wrong. It is laid at the door of the latest fault before it, unless a
/// machine had been lost, at `?2`.
const INSERT_SPREAD_SQL: &str = "
WITH change AS (
    SELECT node, sensor, time_s, value - lag(value) OVER (PARTITION BY node, sensor ORDER BY time_s) AS step
    FROM main.samples WHERE variant = ?1 AND sensor IN ('up', 'errors')
), sign AS (
    SELECT node, iif(sensor = 'up', 'down', 'errors') AS sign, time_s FROM change WHERE iif(sensor = 'up', step < 0, step > 0)
    UNION ALL SELECT 'workload', min(mode), min(start_s + latency_ms / 1000) FROM operation
    WHERE variant = ?1 AND mode NOTNULL GROUP BY CAST(20 * (start_s + latency_ms / 1000) AS INT)
), hit AS MATERIALIZED (SELECT * FROM fault WHERE variant = ?1 AND applied AND NOT corrective), blamed AS (
    SELECT *, (SELECT id FROM hit WHERE start_s <= time_s ORDER BY start_s DESC) AS cause FROM sign
)
INSERT INTO contagion SELECT ?1, cause, node, sign, min(time_s) FROM blamed WHERE cause NOTNULL AND time_s < ?2 AND NOT EXISTS (
    SELECT 1 FROM fault WHERE variant = ?1 AND fault.node = blamed.node
    AND (id = cause OR time_s BETWEEN start_s AND ifnull(end_s, time_s) + 0.1)
) GROUP BY cause, node";

/// What was seen after a host was lost, at `?2`, says nothing of the service. The run counts as cut short there.
const HOST_LOSS_CLEANUP_SQL: [&str; 3] = [
    "DELETE FROM operation WHERE variant = ?1 AND start_s + latency_ms / 1000 > ?2",
    "UPDATE service SET seconds = min(seconds, ?2), finished = 0, was_read = 0, violations = NULL WHERE variant = ?1",
    "UPDATE note SET fails = 0 WHERE variant = ?1 AND ?2 NOTNULL",
];

/// One firing of a fault, over all the nodes that it hit.
struct FaultFiring {
    id: i64,
    start_s: f64,
    end_s: f64,
}

impl ResultsFile {
    /// For the variant in focus, as far as it has run.
    pub fn compute_measures(&mut self) -> Result<()> {
        let variant = self.variant().to_owned();
        let transaction = self.connection.transaction()?;
        let sql = "SELECT min(lost_s) FROM machine WHERE variant = ?";
        let lost_s: Option<f64> = transaction.query_row(sql, [&variant], |row| row.get(0))?;
        for sql in HOST_LOSS_CLEANUP_SQL.iter().filter(|_| lost_s.is_some()) {
            transaction.execute(sql, params![variant, lost_s])?;
        }
        let lost_s = lost_s.unwrap_or(f64::MAX);
        super::checks::check_history(&transaction, &variant)?;
        let points = load_operations(&transaction, &variant)?;
        let [p50, p90, p99, max] = OperationSeries(&points).percentiles([0.5, 0.9, 0.99, 1.0]);
        let sql =
            "UPDATE service SET p50_ms = ?, p90_ms = ?, p99_ms = ?, max_ms = ? WHERE variant = ? RETURNING seconds";
        let end_s = transaction.query_row(sql, params![p50, p90, p99, max, variant], |row| row.get(0))?;
        measure_faults(&transaction, &variant, OperationSeries(&points), end_s, lost_s)?;
        transaction.execute(INSERT_SPREAD_SQL, params![variant, lost_s])?;
        Ok(transaction.commit()?)
    }

    /// One of the user's own, from the first cell of a query.
    pub fn add_measure(&mut self, name: &str, sql: &str) -> Result<()> {
        let value = self.query(sql).with_context(|| format!("the measure {name}"))?.rows.into_iter().flatten().next();
        Ok(self
            .connection
            .execute("REPLACE INTO measure VALUES (?, ?, ?)", params![self.variant(), name, value])
            .map(drop)?)
    }
}

fn load_operations(connection: &Connection, variant: &str) -> rusqlite::Result<Vec<OperationSample>> {
    let mut statement =
        connection.prepare("SELECT start_s, latency_ms, outcome = 'ok', mode FROM operation WHERE variant = ?")?;
    let point = |row: &rusqlite::Row| {
        let name = row.get_ref(3)?.as_str_or_null()?;
        let mode = FailureMode::ALL.into_iter().find(|mode| Some(mode.name()) == name);
        Ok(OperationSample { start_s: row.get(0)?, latency_ms: row.get(1)?, is_ok: row.get(2)?, mode })
    };
    let mut points = statement.query_map([variant], point)?.collect::<rusqlite::Result<Vec<_>>>()?;
    points.sort_by(|one, other| one.start_s.total_cmp(&other.start_s));
    Ok(points)
}

/// A fault answers for the time from its start until another begins after its end and the service has recovered.
fn measure_faults(
    connection: &Connection,
    variant: &str,
    all: OperationSeries,
    end_s: f64,
    lost_s: f64,
) -> rusqlite::Result<()> {
    let mut statement = connection.prepare(
        "SELECT id, min(start_s) AS first, min(?2, max(ifnull(end_s, ?2))) FROM fault
        WHERE variant = ?1 AND applied AND NOT corrective AND start_s < ?3 GROUP BY id ORDER BY first",
    )?;
    let firing = |row: &rusqlite::Row| Ok(FaultFiring { id: row.get(0)?, start_s: row.get(1)?, end_s: row.get(2)? });
    let firings =
        statement.query_map(params![variant, end_s, lost_s], firing)?.collect::<rusqlite::Result<Vec<_>>>()?;
    let undisturbed = all.within(&(0.0..firings.first().map_or(0.0, |first| first.start_s)));
    for (index, firing) in firings.iter().enumerate() {
        let earlier_ends =
            firings[..index].iter().map(|earlier| earlier.end_s).filter(|&end_s| end_s <= firing.start_s);
        let next =
            firings[index + 1..].iter().find(|later| later.start_s >= firing.end_s && later.start_s > firing.start_s);
        let (from_s, until_s) = (earlier_ends.fold(0.0, f64::max), next.map_or(end_s, |next| next.start_s));
        // Trouble that is still going on when the next fault comes is not over for this one either.
        let later_starts = firings[index + 1..].iter().map(|later| later.start_s).filter(|&start_s| start_s > until_s);
        let own =
            |until_s| all.within(&(firing.start_s..until_s)).ended_by(if until_s < end_s { until_s } else { f64::MAX });
        let recovery = |until_s| own(until_s).recovery_time(firing.start_s, undisturbed);
        let over_s = [until_s].into_iter().chain(later_starts).find(|&time| recovery(time).is_some()).unwrap_or(end_s);
        let downtime = own(over_s).downtime(over_s);
        connection.execute(
            "UPDATE fault SET downtime_s = ?, recovery_s = ? WHERE variant = ? AND id = ? AND applied",
            params![downtime, recovery(over_s), variant, firing.id],
        )?;
        let phases = [
            ("before", from_s..firing.start_s),
            ("during", firing.start_s..firing.end_s),
            ("after", firing.end_s..until_s),
        ];
        for (name, seconds) in phases.into_iter().filter(|(_, seconds)| !seconds.is_empty()) {
            let phase = all.within(&seconds);
            let ([p50, p99], [wrong, late, lost, error, no_answer]) =
                (phase.percentiles([0.5, 0.99]), FailureMode::ALL.map(|mode| phase.failure_count(mode) as i64));
            let (operations, ok) = (phase.0.len() as i64, phase.ok_count() as i64);
            connection.execute(
                "INSERT INTO phase VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    variant,
                    firing.id,
                    name,
                    seconds.start,
                    seconds.end,
                    operations,
                    ok,
                    p50,
                    p99,
                    wrong,
                    late,
                    lost,
                    error,
                    no_answer
                ],
            )?;
        }
    }
    Ok(())
}
