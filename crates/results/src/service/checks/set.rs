//! Checks the workload's set: what is lost, unexpected or duplicated, and whether the replicas agree.

use super::final_state::{StoredFinalNode, StoredFinalState};
use super::findings::{CheckFindingsWriter, list_nodes, violation_of};
use super::history;
use crate::record::final_state::{FinalNodeStatus, StoredWorkloadValue};
use crate::record::safety::{SafetyMeasure, SafetyViolation};
use crate::record::service::OperationOutcome;
use anyhow::Result;
use checkers::{SetCheckResult, SetInsertOperation, SetInsertOutcome};
use std::collections::HashMap;

/// Where and when an insertion into the set was sent.
struct SetInsertionOrigin {
    /// The id of the operation, which is negative in the final phase.
    id: i64,
    /// The position, among the nodes of the final state, of the node that it was sent to.
    node: Option<usize>,
    sent_s: f64,
    /// What users call the write, if that is not its member.
    label: Option<String>,
}

impl SetInsertionOrigin {
    fn is_in_final_phase(&self) -> bool {
        self.id < 0
    }
}

/// The insertions into the workload's set, in the order in which they were sent.
#[derive(Default)]
struct RecordedSetHistory {
    insertions: Vec<SetInsertOperation<StoredWorkloadValue>>,
    origins: Vec<SetInsertionOrigin>,
    /// Whether the service acknowledged any insertion in the measured time.
    has_measured_write: bool,
}

impl RecordedSetHistory {
    fn load(findings: &CheckFindingsWriter, state: &StoredFinalState) -> Result<Self> {
        let positions: HashMap<&str, usize> = state.nodes.iter().map(|node| node.node.as_str()).zip(0..).collect();
        let mut history = Self::default();
        history::for_each_operation(findings.connection, findings.scope, |row| {
            let Some(value) = row.value else { return };
            let outcome = match row.outcome {
                _ if row.is_acknowledged => SetInsertOutcome::Acknowledged,
                OperationOutcome::Failed => SetInsertOutcome::Failed,
                _ => SetInsertOutcome::Unknown,
            };
            history.has_measured_write |= row.is_measured_write();
            history.insertions.push(SetInsertOperation { member: StoredWorkloadValue::Number(value), outcome });
            let node = row.node.and_then(|name| positions.get(name).copied());
            history.origins.push(SetInsertionOrigin {
                id: row.id,
                node,
                sent_s: row.sent_s,
                label: row.label.map(String::from),
            });
        })?;
        Ok(history)
    }

    /// Describes the insertions with these indices as a violation of `measure`.
    fn violation(&self, measure: SafetyMeasure, indices: &[usize]) -> SafetyViolation {
        let describe = |&index: &usize| {
            let SetInsertionOrigin { label, sent_s, .. } = &self.origins[index];
            (label.clone().unwrap_or_else(|| self.insertions[index].member.to_string()), Some(*sent_s))
        };
        violation_of(measure, indices.iter().map(describe))
    }

    /// Describes these members, which must be in order, as a violation of `measure` at the times of their insertions.
    fn violation_of_members(&self, measure: SafetyMeasure, members: &[&StoredWorkloadValue]) -> SafetyViolation {
        let mut times_s = vec![None; members.len()];
        for (insertion, origin) in self.insertions.iter().zip(&self.origins) {
            if let Ok(position) = members.binary_search(&&insertion.member) {
                times_s[position] = Some(origin.sent_s);
            }
        }
        violation_of(measure, members.iter().zip(times_s))
    }

    /// Whether the service has been seen to replicate the writes of a node that went down at `down_s`, and to go on
    /// taking writes without it. `missing` has the indices of the acknowledged insertions that no other node has.
    fn shows_failover_from(&self, node: usize, down_s: f64, missing: &[usize]) -> bool {
        let is_acknowledged = |&index: &usize| self.insertions[index].outcome == SetInsertOutcome::Acknowledged;
        let acknowledged = || (0..self.insertions.len()).filter(is_acknowledged);
        acknowledged().any(|index| self.origins[index].node == Some(node) && missing.binary_search(&index).is_err())
            && acknowledged().any(|index| self.origins[index].sent_s > down_s)
    }
}

/// Compares the insertions with the sets of the nodes that could be read, and stores each measure of the set.
pub fn check(findings: &CheckFindingsWriter, state: &StoredFinalState) -> Result<()> {
    let read_nodes: Vec<_> = state.nodes_with(FinalNodeStatus::Answered).collect();
    // The check of the nodes' responsiveness says why none could be read.
    if read_nodes.is_empty() {
        return Ok(());
    }
    let reads = read_nodes.iter().map(|node| node.values(findings.connection)).collect::<Result<Vec<_>>>()?;
    let history = RecordedSetHistory::load(findings, state)?;
    let result = checkers::check_set(&history.insertions, &reads);

    store_lost_writes(findings, state, &history, &result.missing)?;
    // Nobody wrote an unexpected value, so the only time that it has is that of the read.
    let read_s = read_nodes[0].read_s;
    let unexpected = result.unexpected.iter().map(|member| (member, read_s));
    findings.set_count(violation_of(SafetyMeasure::UnexpectedValues, unexpected))?;
    findings.set_count(history.violation_of_members(SafetyMeasure::DuplicatedValues, &result.duplicated))?;
    findings.set_count(history.violation(SafetyMeasure::FailedWritesPresent, &result.failed_but_present))?;
    if state.has_replicas() {
        findings.set_count(divergence(state, &history, &read_nodes, &result))?;
    }
    Ok(())
}

/// Describes the replicas that lack members which another one has.
fn divergence(
    state: &StoredFinalState,
    history: &RecordedSetHistory,
    read_nodes: &[&StoredFinalNode],
    result: &SetCheckResult<StoredWorkloadValue>,
) -> SafetyViolation {
    let sizes = read_nodes.iter().zip(&result.read_sizes).map(|(node, size)| format!("{} has {size}", node.node));
    let holdings = format!("{} of the {} values", list_nodes(sizes), result.union_size);
    SafetyViolation {
        count: result.read_sizes.iter().filter(|&&size| size < result.union_size).count() as u64,
        detail: Some(state.describe_divergence(&holdings)),
        ..history.violation_of_members(SafetyMeasure::DivergedReplicas, &result.disputed)
    }
}

/// The nodes that could not be read, and that may have the only copy of a write without that being a loss.
fn unread_holders<'a>(
    state: &'a StoredFinalState,
    history: &RecordedSetHistory,
    missing: &[usize],
) -> Vec<&'a StoredFinalNode> {
    // A replicated service that goes on without a dead node has lost whatever only that node has.
    let is_dispensable = |position, node: &StoredFinalNode| {
        let has_failed_over = |down_s| history.shows_failover_from(position, down_s, missing);
        node.down_s.is_some_and(|down_s| state.replicated.unwrap_or_else(|| has_failed_over(down_s)))
    };
    let is_holder = |&(position, node): &(usize, &StoredFinalNode)| {
        node.may_hold_data && node.status != FinalNodeStatus::Answered && !is_dispensable(position, node)
    };
    state.nodes.iter().enumerate().filter(is_holder).map(|(_, node)| node).collect()
}

/// Marks as `lost` each missing write that no unread node accounts for, and stores their count.
fn store_lost_writes(
    findings: &CheckFindingsWriter,
    state: &StoredFinalState,
    history: &RecordedSetHistory,
    missing: &[usize],
) -> Result<()> {
    let holders = if missing.is_empty() { Vec::new() } else { unread_holders(state, history, missing) };
    // The nodes that were read must agree with a replica that takes writes, so a copy there would not excuse them.
    let is_running_replica =
        |node: &StoredFinalNode| node.status == FinalNodeStatus::Unreadable && state.replicated != Some(false);
    let may_be_held = |&index: &usize| {
        let origin = &history.origins[index];
        holders.iter().any(|node| match node.down_s {
            Some(down_s) => origin.sent_s <= down_s,
            // A write of the final phase may have had no time to spread.
            None => !is_running_replica(node) || origin.is_in_final_phase(),
        })
    };
    let (undecided, lost): (Vec<_>, Vec<_>) = missing.iter().copied().partition(may_be_held);
    if !history.has_measured_write {
        findings
            .add_inconclusive("No write was acknowledged in the measured time, so the set check tested nothing.")?;
    }
    if !undecided.is_empty() {
        let has_dead_holder = holders.iter().any(|node| node.down_s.is_some());
        let advice = match (has_dead_holder, state.replicated) {
            (false, _) => "",
            (true, Some(_)) => " Have every node come back, by a fault's `for` or by `restart`.",
            (true, None) => {
                " Have every node come back, by a fault's `for` or by `restart`. If the other nodes must have a copy, \
                set replicated = true in [workload]."
            }
        };
        findings.add_inconclusive(&format!(
            "The nodes that were read lack {} of the acknowledged writes, which another node may have: {}.{advice}",
            undecided.len(),
            list_nodes(holders.iter().map(|node| node.describe()))
        ))?;
    }
    if lost.is_empty() && !(history.has_measured_write && undecided.is_empty()) {
        return Ok(());
    }
    let mut mark_lost = findings.connection.prepare("UPDATE operation SET mode = 'lost' WHERE id = ?")?;
    for &index in &lost {
        mark_lost.execute([history.origins[index].id])?;
    }
    let unread_replicas = holders.iter().filter(|node| is_running_replica(node));
    let unread_replicas = list_nodes(unread_replicas.map(|node| node.node.clone()));
    let detail = (!unread_replicas.is_empty()).then(|| {
        state.describe_divergence(&format!(
            "no node that could be read has them, and a copy on {unread_replicas} would mean that the replicas disagree"
        ))
    });
    findings.set_count(SafetyViolation { detail, ..history.violation(SafetyMeasure::LostWrites, &lost) })
}
