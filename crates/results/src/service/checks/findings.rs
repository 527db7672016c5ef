//! Stores what the checks find: the value of each safety measure, its violations, and why a check could not finish.

use crate::record::safety::{MeasuredTimeWindow, SafetyMeasure, SafetyViolation};
use crate::record::service::NoteEffect;
use crate::service::store::{store_note, store_safety_violation};
use crate::service::workloads::WorkloadScope;
use anyhow::Result;
use rusqlite::{Connection, ToSql};
use std::fmt::Display;

/// The most characters of a value that a violation shows.
const MAX_VALUE_CHARS: usize = 100;
/// The most nodes that one sentence lists.
const MAX_LISTED_NODES: usize = 20;

/// Writes the findings of the checks on one workload to its results file.
#[derive(Clone, Copy)]
pub(super) struct CheckFindingsWriter<'a> {
    pub connection: &'a Connection,
    pub scope: WorkloadScope<'a>,
}

impl CheckFindingsWriter<'_> {
    /// Sets the measure's column of the `summary` view, or of the `workloads` view.
    pub fn set_measure(&self, measure: SafetyMeasure, value: impl ToSql) -> Result<()> {
        Ok(self.scope.set_column(self.connection, measure.name(), value)?)
    }

    pub fn add_violation(&self, violation: &SafetyViolation) -> Result<()> {
        Ok(store_safety_violation(self.connection, self.scope, violation)?)
    }

    /// Sets the violation's measure to its count, and stores the violation unless that is zero.
    pub fn set_count(&self, violation: SafetyViolation) -> Result<()> {
        self.set_measure(violation.measure, violation.count as i64)?;
        if violation.count > 0 { self.add_violation(&violation) } else { Ok(()) }
    }

    /// Records why the run cannot pass.
    pub fn add_inconclusive(&self, reason: &str) -> Result<()> {
        Ok(store_note(self.connection, self.scope, reason, NoteEffect::Inconclusive)?)
    }
}

/// Describes the values that break a measure. Each comes with the time of the operation that concerns it, if any.
pub fn violation_of<V: Display>(
    measure: SafetyMeasure,
    values: impl IntoIterator<Item = (V, Option<f64>)>,
) -> SafetyViolation {
    let (values, times_s): (Vec<_>, Vec<_>) = values.into_iter().unzip();
    let shorten = |value: &V| value.to_string().chars().take(MAX_VALUE_CHARS).collect();
    SafetyViolation {
        sample: values.iter().take(SafetyViolation::MAX_SAMPLE_VALUES).map(shorten).collect(),
        window: MeasuredTimeWindow::spanning(times_s.into_iter().flatten()),
        ..SafetyViolation::new(measure, values.len() as u64)
    }
}

/// Joins a phrase for each of some nodes with commas, and leaves out the end of a long list.
pub fn list_nodes(phrases: impl IntoIterator<Item = String>) -> String {
    let mut phrases = Vec::from_iter(phrases);
    if phrases.len() > MAX_LISTED_NODES {
        let omitted = phrases.drain(MAX_LISTED_NODES..).count();
        phrases.push(format!("and {omitted} more"));
    }
    phrases.join(", ")
}
