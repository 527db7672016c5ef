//! The safety measures that the user has taken over, so that a violation of them does not fail the run by itself.

use crate::file::ResultsFile;
use crate::record::safety::SafetyMeasure;
use crate::rows::SqliteTypedQueryExt;
use anyhow::{Context, Result};
use rusqlite::params;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use strum::IntoStaticStr;

/// The key of the experiment file by which the user took over a safety measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SafetyAllowanceSource {
    /// The measure is in the `allow` list, so any value of it is accepted.
    Allow,
    /// A condition in `expect` reads the measure, and so decides which values are accepted.
    Expect,
}

/// The safety measures that the user has taken over in one run.
pub type SafetyAllowances = BTreeMap<SafetyMeasure, SafetyAllowanceSource>;

/// What an experiment file says about how its runs are judged, besides its expectations.
#[derive(Default)]
pub struct ServiceVerdictRules<'a> {
    /// The safety measures that may be violated.
    pub allowed: &'a [SafetyMeasure],
    /// Whether the file has a fault that is neither optional nor a repair.
    pub requires_faults: bool,
}

/// Whether a column of the `summary` view gives a safety measure, as a count or as a share.
fn is_column_of(measure: SafetyMeasure, column: &str) -> bool {
    column.strip_prefix(measure.name()).is_some_and(|suffix| match measure {
        SafetyMeasure::Wrong => ["", "_rate", "_low", "_high"].contains(&suffix),
        _ => suffix.is_empty(),
    })
}

impl ResultsFile {
    /// Stores the rules by which the selected variant of a service experiment is judged.
    pub fn record_verdict_rules(&self, rules: &ServiceVerdictRules) -> Result<()> {
        let sql = "UPDATE service SET requires_faults = ? WHERE variant = ?";
        let updated = self.connection.execute(sql, params![rules.requires_faults, self.variant()]);
        updated.with_context(|| self.write_error_message())?;
        self.record_allowances(rules.allowed, SafetyAllowanceSource::Allow)
    }

    /// Hands each safety measure that one of the conditions reads over to those conditions.
    pub(crate) fn record_expected_measures(&self, conditions: &[String]) -> Result<()> {
        self.connection.execute("DELETE FROM allowance WHERE variant = ? AND source = 'expect'", [self.variant()])?;
        let mut measures = self.measures_read_by(conditions)?;
        // The column `wrong` leaves out the final phase. A condition that sees 0 there has not accepted its answers.
        if measures.contains(&SafetyMeasure::Wrong) && self.row::<u64>("SELECT wrong FROM summary")? == 0 {
            measures.retain(|measure| *measure != SafetyMeasure::Wrong);
        }
        self.record_allowances(&measures, SafetyAllowanceSource::Expect)
    }

    fn record_allowances(&self, measures: &[SafetyMeasure], source: SafetyAllowanceSource) -> Result<()> {
        for measure in measures {
            let row = params![self.variant(), measure.name(), <&str>::from(source)];
            let inserted = self.connection.execute("INSERT OR IGNORE INTO allowance VALUES (?, ?, ?)", row);
            inserted.with_context(|| self.write_error_message())?;
        }
        Ok(())
    }

    fn measures_read_by(&self, conditions: &[String]) -> Result<Vec<SafetyMeasure>> {
        let columns = self.summary_columns_read_by(conditions)?;
        let is_read = |&measure: &SafetyMeasure| columns.iter().any(|column| is_column_of(measure, column));
        Ok(SafetyMeasure::ALL.into_iter().filter(is_read).collect())
    }

    /// Reads the measures that the user has taken over in a variant. An older file records only its expectations.
    pub(super) fn allowances(&self, variant: &str) -> Result<SafetyAllowances> {
        if self.connection.table_exists(None, "allowance")? {
            let sql = "SELECT measure, source FROM allowance WHERE variant = ?";
            return Ok(self.connection.rows(sql, [variant])?.into_iter().collect());
        }
        let conditions: Vec<_> = self.expectations(variant)?.into_iter().map(|(condition, _)| condition).collect();
        let measures = self.measures_read_by(&conditions)?;
        Ok(measures.into_iter().map(|measure| (measure, SafetyAllowanceSource::Expect)).collect())
    }
}
