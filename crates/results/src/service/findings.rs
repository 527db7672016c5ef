//! Reads all that a service experiment's file records for or against one of its runs, in any results format.

use super::allowances::SafetyAllowances;
use super::answers;
use crate::file::ResultsFile;
use crate::record::safety::{MeasuredTimeWindow, SafetyMeasure, SafetyViolation};
use crate::record::service::NoteEffect;
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use rusqlite::Connection;
use serde::Deserialize;

/// The evidence from which the verdict on one run of a service experiment is decided.
pub(crate) struct ServiceRunFindings {
    /// Whether the run reached its planned end.
    pub reached_end: bool,
    /// The notes that bear on the verdict, in the order in which they were recorded.
    pub notes: Vec<(String, NoteEffect)>,
    pub violations: Vec<SafetyViolation>,
    pub allowances: SafetyAllowances,
    /// Whether the run had required faults, and none of them was applied.
    pub missed_every_fault: bool,
    /// Whether the workload asked for a consistency check that gave no result.
    pub lacks_check_result: bool,
    /// Each expectation that was neither true nor false, with the columns of `summary` that were NULL.
    pub undecided_expectations: Vec<(String, Vec<String>)>,
}

/// The columns of the `service` table that every format has.
#[derive(Deserialize)]
struct ServiceCheckResults {
    finished: bool,
    has_check: bool,
    /// Whether the check counted anomalies, which no file of format 1 has.
    has_anomaly_count: bool,
    lost_writes: Option<u64>,
    linearizable: Option<bool>,
    violations: Option<u64>,
}

#[derive(Deserialize)]
struct SafetyViolationRow {
    measure: SafetyMeasure,
    node: Option<String>,
    /// An older file has no such column.
    #[serde(default)]
    workload: Option<String>,
    count: u64,
    /// The sample values, as a JSON array.
    sample: String,
    first_s: Option<f64>,
    last_s: Option<f64>,
    detail: Option<String>,
}

impl ResultsFile {
    pub(crate) fn service_findings(&self, variant: &str) -> Result<ServiceRunFindings> {
        let connection = &self.connection;
        let counts_anomalies = connection.table_exists(None, "anomaly")?;
        let anomalies = if counts_anomalies { "anomalies" } else { "NULL" };
        let sql = format!(
            "SELECT finished, checks NOTNULL AS has_check, {anomalies} NOTNULL AS has_anomaly_count, lost_writes,
                linearizable, violations FROM service WHERE variant = ?"
        );
        let results: ServiceCheckResults = connection.row(&sql, [variant])?;
        let records_verdicts = connection.table_exists(None, "allowance")?;
        let effect = if records_verdicts { "effect" } else { "iif(fails, 'fails', 'none')" };
        let sql = format!("SELECT note, {effect} FROM note WHERE variant = ? AND {effect} != 'none' ORDER BY rowid");
        let notes: Vec<(String, NoteEffect)> = connection.rows(&sql, [variant])?;

        let mut violations = if records_verdicts {
            read_violations(connection, variant)?
        } else {
            Vec::from_iter(answers::find_wrong_answers(connection, variant, "1")?)
        };
        for violation in results.implied_violations() {
            if violations.iter().all(|known| known.measure != violation.measure) {
                violations.push(violation);
            }
        }
        violations.sort_by_key(|violation| violation.measure);

        let sql = "SELECT (requires_faults OR ?2)
            AND NOT EXISTS (SELECT 1 FROM fault WHERE variant = ?1 AND required AND applied AND NOT corrective)
            FROM service WHERE variant = ?1";
        let has_failed_fault = notes.iter().any(|(_, effect)| *effect == NoteEffect::FaultFailed);
        Ok(ServiceRunFindings {
            reached_end: results.finished,
            missed_every_fault: records_verdicts && connection.row(sql, (variant, has_failed_fault))?,
            lacks_check_result: results.has_check
                && !results.has_anomaly_count
                && results.lost_writes.is_none()
                && results.linearizable.is_none(),
            allowances: self.allowances(variant)?,
            undecided_expectations: self.undecided_expectations(variant)?,
            notes,
            violations,
        })
    }
}

impl ServiceCheckResults {
    /// The violations that the totals alone show. A file of format 1 has no other record of them.
    fn implied_violations(&self) -> impl Iterator<Item = SafetyViolation> {
        let counts = [
            (SafetyMeasure::LostWrites, self.lost_writes.unwrap_or(0)),
            (SafetyMeasure::Linearizable, u64::from(self.linearizable == Some(false))),
            (SafetyMeasure::Violations, self.violations.unwrap_or(0)),
        ];
        counts.into_iter().filter(|&(_, count)| count > 0).map(|(measure, count)| SafetyViolation::new(measure, count))
    }
}

fn read_violations(connection: &Connection, variant: &str) -> Result<Vec<SafetyViolation>> {
    let rows = connection.rows("SELECT * FROM safety_violation WHERE variant = ? ORDER BY rowid", [variant])?;
    let convert = |SafetyViolationRow { measure, node, workload, count, sample, first_s, last_s, detail }| {
        let window = MeasuredTimeWindow::spanning(first_s.into_iter().chain(last_s));
        Ok(SafetyViolation { measure, node, workload, count, sample: serde_json::from_str(&sample)?, window, detail })
    };
    rows.into_iter().map(convert).collect()
}
