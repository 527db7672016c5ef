//! Judges the outcomes of the user's own `verify` commands.

use super::findings::CheckFindingsWriter;
use crate::record::final_state::{VerifyCommandOutcome, VerifyCommandRecord};
use crate::record::safety::{SafetyMeasure, SafetyViolation};
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;

/// Stores a violation for each command that failed, and makes the run inconclusive for each that did not finish.
pub fn check(findings: &CheckFindingsWriter) -> Result<()> {
    let sql = "SELECT * FROM verification WHERE variant = ? ORDER BY rowid";
    let records: Vec<VerifyCommandRecord> = findings.connection.rows(sql, [findings.scope.variant])?;
    for VerifyCommandRecord { node, outcome, ending, output } in &records {
        let output = if output.is_empty() { ".".into() } else { format!(", and printed: {output}") };
        match outcome {
            VerifyCommandOutcome::Passed => {}
            VerifyCommandOutcome::Failed => findings.add_violation(&SafetyViolation {
                node: Some(node.clone()),
                detail: Some(format!("It ended with {ending}{output}")),
                ..SafetyViolation::new(SafetyMeasure::Verified, 1)
            })?,
            VerifyCommandOutcome::Unfinished => {
                findings.add_inconclusive(&format!("The verify command on {node} did not finish: {ending}{output}"))?
            }
        }
    }
    let has = |outcome| records.iter().any(|record| record.outcome == outcome);
    let is_decided =
        has(VerifyCommandOutcome::Failed) || !(records.is_empty() || has(VerifyCommandOutcome::Unfinished));
    findings.set_measure(SafetyMeasure::Verified, is_decided.then(|| !has(VerifyCommandOutcome::Failed)))
}
