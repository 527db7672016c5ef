//! What the append, bank, counter and queue checks share: the names of operations, and the storing of what they find.

use super::final_state::StoredFinalState;
use super::findings::{CheckFindingsWriter, list_nodes, violation_of};
use crate::record::final_state::FinalNodeStatus;
use crate::record::operation_data::OperationData;
use crate::record::safety::{SafetyMeasure, SafetyViolation};
use crate::record::service::OperationAction;
use crate::service::operations::{for_each_recorded_operation, to_seconds};
use anyhow::Result;
use checkers::{Anomaly, HistoryLabels, HistoryOutcome, OperationSpan};
use rusqlite::params;
use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;

/// Where and when an operation ran.
pub struct CheckedOperationOrigin {
    /// The id of the operation, which is negative in the final phase.
    pub id: i64,
    pub node: Option<Rc<str>>,
    pub span: OperationSpan,
    pub is_acknowledged: bool,
}

/// The origin of each operation of a run. The checkers know an operation by its position here.
pub struct CheckedOperationOrigins {
    pub all: Vec<CheckedOperationOrigin>,
    /// Whether the service acknowledged any write in the measured time.
    has_measured_write: bool,
}

impl CheckedOperationOrigins {
    /// Passes each operation to `visit`, with its position.
    pub fn load(
        findings: &CheckFindingsWriter,
        mut visit: impl FnMut(usize, &CheckedOperationOrigin, OperationAction, OperationData),
    ) -> Result<Self> {
        let mut origins = Self { all: Vec::new(), has_measured_write: false };
        let mut names = HashMap::<String, Rc<str>>::new();
        for_each_recorded_operation(findings.connection, findings.scope, |operation| {
            let node = operation.node.map(|name| names.entry(name.into()).or_insert_with(|| name.into()).clone());
            let (id, span, is_acknowledged) = (operation.id, operation.span, operation.is_acknowledged);
            let is_write =
                !operation.action.is_read_only() && !matches!(operation.action, OperationAction::Dequeue { .. });
            origins.has_measured_write |= id > 0 && is_acknowledged && is_write;
            let origin = CheckedOperationOrigin { id, node, span, is_acknowledged };
            visit(origins.all.len(), &origin, operation.action, operation.data);
            origins.all.push(origin);
        })?;
        Ok(origins)
    }

    /// The span of a write. One that was acknowledged after its timeout counts as done before the final phase.
    pub fn span_of_write(&self, position: usize) -> OperationSpan {
        let CheckedOperationOrigin { span, is_acknowledged, .. } = self.all[position];
        match self.all.get(self.all.partition_point(|origin| origin.id > 0)) {
            Some(first_final) if is_acknowledged && !span.is_ok() => OperationSpan {
                completed: first_final.span.invoked.saturating_sub(1).max(span.invoked),
                outcome: HistoryOutcome::Ok,
                ..span
            },
            _ => span,
        }
    }

    /// Returns whether the check had something to test, and makes the run inconclusive if not.
    pub fn require_activity(&self, findings: &CheckFindingsWriter, check: &str, has_read: bool) -> Result<bool> {
        let lack = match (has_read, self.has_measured_write) {
            (true, true) => return Ok(true),
            (false, _) => "No read succeeded",
            (true, false) => "No write was acknowledged in the measured time",
        };
        findings.add_inconclusive(&format!("{lack}, so the {check} check tested nothing."))?;
        Ok(false)
    }

    /// Describes values as a violation. Each comes with the position of the operation that it concerns.
    pub fn violation<V: Display>(&self, measure: SafetyMeasure, values: &[(V, usize)]) -> SafetyViolation {
        let time_s = |position: usize| Some(to_seconds(self.all[position].span.invoked));
        violation_of(measure, values.iter().map(|(value, position)| (value, time_s(*position))))
    }

    /// Marks the operations of the missing values as lost, and stores their violation. If a
    /// node that could not be read may have them, the run is only inconclusive.
    pub fn store_losses(
        &self,
        findings: &CheckFindingsWriter,
        state: &StoredFinalState,
        violation: SafetyViolation,
        positions: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let unread = state.nodes.iter().filter(|node| node.may_hold_data && node.status != FinalNodeStatus::Answered);
        let holders = list_nodes(unread.map(|node| node.describe()));
        if violation.count > 0 && !holders.is_empty() && state.replicated != Some(true) {
            return findings.add_inconclusive(&format!(
                "The nodes that were read lack {} of the acknowledged writes, which another node may have: {holders}. \
                If the other nodes must have a copy, set replicated = true in [workload].",
                violation.count
            ));
        }
        let mut mark_lost = findings.connection.prepare("UPDATE operation SET mode = 'lost' WHERE id = ?")?;
        for position in positions {
            mark_lost.execute([self.all[position].id])?;
        }
        findings.set_count(violation)
    }
}

impl HistoryLabels for CheckedOperationOrigins {
    fn origin(&self, position: usize) -> String {
        let CheckedOperationOrigin { id, node, span, .. } = &self.all[position];
        let name = if *id < 0 { "final operation" } else { "operation" };
        let node = node.as_ref().map_or(String::new(), |node| format!(" on {node}"));
        format!("{name} {id}{node}, {:.4} s to {:.4} s", to_seconds(span.invoked), to_seconds(span.completed))
    }
}

/// Adds a row to the `anomalies` view.
pub fn store_anomaly(findings: &CheckFindingsWriter, anomaly: &Anomaly, is_forbidden: bool) -> Result<()> {
    let Anomaly { kind, count, example } = anomaly;
    let (explanation, example) = (example.lines().join("\n"), serde_json::to_string(example)?);
    findings.connection.execute(
        "INSERT INTO anomaly VALUES (?, ?, ?, ?, ?, ?, ?)",
        params![
            kind.to_string(),
            *count as i64,
            is_forbidden,
            explanation,
            example,
            findings.scope.variant,
            findings.scope.workload
        ],
    )?;
    Ok(())
}

/// Stores the anomalies that break the workload's check, and their total as the measure `anomalies`.
pub fn store_forbidden_anomalies<'a>(
    findings: &CheckFindingsWriter,
    anomalies: impl Iterator<Item = &'a Anomaly>,
    detail: Option<String>,
) -> Result<()> {
    let mut violation = SafetyViolation { detail, ..SafetyViolation::new(SafetyMeasure::Anomalies, 0) };
    for anomaly in anomalies {
        store_anomaly(findings, anomaly, true)?;
        violation.count += anomaly.count as u64;
        violation.sample.push(format!("{} ({})", anomaly.kind, anomaly.count));
    }
    findings.set_count(violation)
}
