//! Checks the user's expectations on a run of a service experiment. A condition on a figure that the run did not
//! observe is undecided: it neither holds nor fails.

use super::recovery::RecoveryStatus;
use crate::file::ResultsFile;
use crate::query::{Value, parenthesized};
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::params;
use std::collections::BTreeSet;
use std::sync::mpsc;

/// The recovery times that a condition is tried with lie this factor apart, from the time that the run saw upwards.
const RECOVERY_PROBE_FACTOR: f64 = 1.02;
/// The number of those times, which reaches from a millisecond beyond what the run saw to more than a week.
const RECOVERY_PROBE_COUNT: i32 = 1024;

/// What became of one expectation.
enum ExpectationOutcome {
    Held,
    Failed,
    /// The condition is NULL; holds the columns of `summary` that it reads and that are NULL.
    Undecided(Vec<String>),
}

impl ResultsFile {
    /// Lists the columns of the `summary` view that the conditions name, as SQLite resolves them. A name in a string,
    /// in a comment, or of another view's column is not one of them.
    pub(crate) fn summary_columns_read_by(&self, conditions: &[String]) -> Result<BTreeSet<String>> {
        let mut columns = BTreeSet::new();
        if conditions.is_empty() {
            return Ok(columns);
        }
        // The authorizer gets a connection of its own, so that it never slows down or sees another query.
        let mut file = Self::open(self.path())?;
        let (sender, reads) = mpsc::channel();
        file.connection.authorizer(Some(move |context: AuthContext| {
            if let AuthAction::Read { table_name: "summary", column_name } = context.action
                && context.accessor != Some("summary")
            {
                // The receiver outlives every query on this connection.
                let _ = sender.send(column_name.to_lowercase());
            }
            Authorization::Allow
        }))?;
        for condition in conditions {
            file.query_limited(&format!("SELECT {} FROM summary", parenthesized(condition)), 0)?;
            // A `SELECT *` in a subquery reads every column, and names none.
            let text = condition.to_lowercase();
            columns.extend(reads.try_iter().filter(|column| !column.is_empty() && text.contains(column)));
        }
        Ok(columns)
    }

    /// Checks the conditions on the selected variant, and records what became of each.
    pub(crate) fn check_service_expectations(&self, conditions: &[String]) -> Result<()> {
        let outcomes = conditions.iter().map(|condition| self.evaluate(condition)).collect::<Result<Vec<_>>>()?;
        self.connection.execute("DELETE FROM undecided_expectation WHERE variant = ?", [self.variant()])?;
        let mut checked = Vec::new();
        for (condition, outcome) in conditions.iter().zip(outcomes) {
            checked.push((condition.clone(), matches!(outcome, ExpectationOutcome::Held)));
            if let ExpectationOutcome::Undecided(columns) = outcome {
                let row = params![self.variant(), condition, serde_json::to_string(&columns)?];
                self.connection.execute("INSERT INTO undecided_expectation VALUES (?, ?, ?)", row)?;
            }
        }
        self.record_expectations(&checked)
    }

    fn evaluate(&self, condition: &str) -> Result<ExpectationOutcome> {
        if self.expectation_holds(condition)? {
            return Ok(ExpectationOutcome::Held);
        }
        let summary = self.query(&format!("SELECT {} ISNULL, * FROM summary", parenthesized(condition)))?;
        if summary.rows.iter().any(|row| row[0] != Value::Integer(1)) {
            return Ok(ExpectationOutcome::Failed);
        }
        let read = self.summary_columns_read_by(&[condition.into()])?;
        let is_unobserved =
            |column: &&String| read.contains(&column.to_lowercase()) && *summary.cell(0, column) == Value::Null;
        let unobserved: Vec<_> = summary.columns.iter().filter(is_unobserved).cloned().collect();
        if unobserved.iter().any(|column| column == "recovery_s") && self.rules_out_any_recovery(condition)? {
            return Ok(ExpectationOutcome::Failed);
        }
        Ok(ExpectationOutcome::Undecided(unobserved))
    }

    /// Whether a condition fails whatever the recovery time that the run did not see may be. That is so if the service
    /// never recovered, or if it had been out for too long already when the run ended.
    fn rules_out_any_recovery(&self, condition: &str) -> Result<bool> {
        let sql = "SELECT recovery_status, recovery_min_s FROM service WHERE variant = ?";
        let at_least_s = match self.connection.row::<(Option<RecoveryStatus>, Option<f64>)>(sql, [self.variant()])? {
            (Some(RecoveryStatus::Never), _) => return Ok(true),
            (Some(RecoveryStatus::NotObserved), Some(at_least_s)) => at_least_s,
            _ => return Ok(false),
        };
        let probe = |step| at_least_s + 0.001 * RECOVERY_PROBE_FACTOR.powi(step);
        let times = serde_json::to_string(&Vec::from_iter((0..RECOVERY_PROBE_COUNT).map(probe)))?;
        // Of two columns with one name, SQLite takes the first.
        let possible = self.query(&format!(
            "SELECT 1 FROM (SELECT probe.value AS recovery_s, summary.* FROM summary CROSS JOIN json_each('{times}') AS probe)
            AS summary WHERE {} IS NOT FALSE LIMIT 1",
            parenthesized(condition)
        ))?;
        Ok(possible.rows.is_empty())
    }

    /// Reads each condition that was undecided in a variant, with the columns that were NULL.
    pub(super) fn undecided_expectations(&self, variant: &str) -> Result<Vec<(String, Vec<String>)>> {
        if !self.connection.table_exists(None, "undecided_expectation")? {
            return Ok(Vec::new());
        }
        let sql = "SELECT condition, null_columns FROM undecided_expectation WHERE variant = ? ORDER BY rowid";
        let rows: Vec<(String, String)> = self.connection.rows(sql, [variant])?;
        rows.into_iter().map(|(condition, columns)| Ok((condition, serde_json::from_str(&columns)?))).collect()
    }
}
