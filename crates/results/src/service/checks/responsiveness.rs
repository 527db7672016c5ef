//! Checks that the service answers, and answers rightly, once all faults have been lifted.

use super::final_state::{StoredFinalNode, StoredFinalState};
use super::findings::{CheckFindingsWriter, list_nodes, violation_of};
use crate::record::final_state::FinalNodeStatus::{Answered, Crashed, Killed, Left, Unreadable, Unresponsive};
use crate::record::safety::{SafetyMeasure, SafetyViolation};
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;

/// Stores how many targets do not answer. A node that stays down is a fault that was never lifted, and may be why the
/// others cannot answer, so such a run is only inconclusive.
pub fn check(findings: &CheckFindingsWriter, state: &StoredFinalState) -> Result<()> {
    store_wrong_answers(findings)?;
    for node in state.nodes_with(Unreadable) {
        findings.add_inconclusive(&format!("The data was not checked on every node: {}.", node.describe()))?;
    }
    if let Some(error) = &state.role_error {
        findings.add_inconclusive(&format!("The service had not settled after {} s: {error}.", state.settle_s))?;
    }

    let answering: Vec<_> = state.nodes.iter().filter(|node| matches!(node.status, Answered | Unreadable)).collect();
    // A fault may make a target crash. That counts against the service only if no other target answers.
    let is_crashed_target = |node: &StoredFinalNode| node.status == Crashed && node.is_target;
    let is_silent =
        |node: &&StoredFinalNode| node.status == Unresponsive || is_crashed_target(node) && answering.is_empty();
    let is_absent = |node: &&StoredFinalNode| matches!(node.status, Killed | Left) || is_crashed_target(node);
    let (mut failing, others): (Vec<_>, Vec<_>) = state.nodes.iter().partition(is_silent);
    let absent: Vec<_> = others.into_iter().filter(is_absent).collect();

    let problem = match &state.write_error {
        _ if !failing.is_empty() => list_nodes(failing.iter().map(|node| node.describe())),
        _ if answering.is_empty() => "no target is left".into(),
        Some(error) => {
            failing = answering;
            format!("no target takes a write ({error})")
        }
        None => return findings.set_measure(SafetyMeasure::UnresponsiveNodes, 0),
    };
    if failing.is_empty() || !absent.is_empty() {
        return findings.add_inconclusive(&format!(
            "The service could not be checked at the end, as {problem} and not every fault was lifted: {}. Have every \
            node come back, by a fault's `for` or by `restart`.",
            list_nodes(absent.iter().map(|node| node.describe()))
        ));
    }
    findings.set_count(SafetyViolation {
        detail: Some(format!("With settle = {} s, {problem}.", state.settle_s)),
        ..violation_of(SafetyMeasure::UnresponsiveNodes, failing.iter().map(|node| (&node.node, node.down_s)))
    })
}

/// Stores a violation for the wrong answers of the final phase, which the `wrong` column does not count.
fn store_wrong_answers(findings: &CheckFindingsWriter) -> Result<()> {
    let sql = "SELECT ifnull(detail, ''), ended_s FROM final_operation
        WHERE variant = ?1 AND workload IS ?2 AND outcome = 'wrong' ORDER BY sent_s";
    let answers: Vec<(String, Option<f64>)> = findings.connection.rows(sql, findings.scope.parameters())?;
    if answers.is_empty() {
        return Ok(());
    }
    let detail = Some("This was in the final phase, with no fault in force.".into());
    findings.add_violation(&SafetyViolation { detail, ..violation_of(SafetyMeasure::Wrong, answers) })
}
