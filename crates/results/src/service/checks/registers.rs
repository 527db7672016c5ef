//! Checks the workload's registers: linearizability, where the values that were read came from, and whether the
//! replicas agree.

use super::final_state::StoredFinalState;
use super::findings::{CheckFindingsWriter, list_nodes, violation_of};
use super::history::{self, CheckedOperationRow};
use crate::record::final_state::FinalNodeStatus;
use crate::record::safety::{MeasuredTimeWindow, SafetyMeasure, SafetyViolation};
use crate::record::service::OperationOutcome;
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use checkers::{HistoryRegisterAction, LinearizabilityCounterexample, RegisterOperation, RegisterValue};
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

const BUDGET_PER_KEY: Duration = Duration::from_secs(60);
const NANOSECONDS_PER_SECOND: f64 = 1e9;

/// The history of one register.
#[derive(Default)]
struct RecordedRegisterHistory {
    /// What the register held before the run.
    initial: RegisterValue,
    /// The reads that succeeded, and the writes that may have taken effect.
    operations: Vec<RegisterOperation>,
    /// The id of each of those operations.
    ids: Vec<i64>,
    /// The outcome of the write of each value.
    write_outcomes: HashMap<i64, OperationOutcome>,
    /// When each value was first read.
    first_reads_s: BTreeMap<i64, f64>,
}

impl RecordedRegisterHistory {
    fn add(&mut self, row: &CheckedOperationRow) {
        let is_ok = row.outcome == OperationOutcome::Ok;
        let action = if row.is_read {
            if !is_ok {
                return;
            }
            if let Some(value) = row.value {
                self.first_reads_s.entry(value).or_insert(row.ended_s);
            }
            HistoryRegisterAction::Read(row.value)
        } else {
            self.write_outcomes.extend(row.value.map(|value| (value, row.outcome)));
            if row.outcome == OperationOutcome::Failed {
                return;
            }
            if row.is_cas {
                HistoryRegisterAction::Cas { from: row.expected, to: row.value }
            } else {
                HistoryRegisterAction::Write(row.value)
            }
        };
        let nanoseconds = |seconds: f64| (seconds * NANOSECONDS_PER_SECOND) as u64;
        let completed = is_ok.then(|| nanoseconds(row.ended_s));
        self.operations.push(RegisterOperation { invoked: nanoseconds(row.sent_s), completed, action });
        self.ids.push(row.id);
    }

    /// The values that were read and whose write had this outcome, or with `None` that nobody wrote. Each comes with
    /// the time of its first read.
    fn reads_of_writes(&self, outcome: Option<OperationOutcome>) -> impl Iterator<Item = (i64, Option<f64>)> {
        let reads = self.first_reads_s.iter().map(|(&value, &time_s)| (value, Some(time_s)));
        reads.filter(move |&(value, _)| {
            Some(value) != self.initial && self.write_outcomes.get(&value) == outcome.as_ref()
        })
    }

    fn has_read(&self) -> bool {
        self.operations.iter().any(|operation| matches!(operation.action, HistoryRegisterAction::Read(_)))
    }
}

/// Checks the history of every register, with the reads of the final phase at its end, and stores each measure.
pub fn check(findings: &CheckFindingsWriter, final_state: Option<&StoredFinalState>) -> Result<()> {
    let CheckFindingsWriter { connection, scope } = *findings;
    let mut registers = BTreeMap::<i64, RecordedRegisterHistory>::new();
    let mut has_measured_write = false;
    history::for_each_operation(connection, scope, |row| {
        has_measured_write |= row.is_measured_write();
        registers.entry(row.key.unwrap_or_default()).or_default().add(&row);
    })?;
    let sql = "SELECT key, value FROM initial_register WHERE variant = ?1 AND workload IS ?2";
    for (key, value) in connection.rows::<(i64, i64)>(sql, scope.parameters())? {
        registers.entry(key).or_default().initial = Some(value);
    }
    if !registers.values().any(RecordedRegisterHistory::has_read) {
        return findings.add_inconclusive("No read succeeded, so the register check tested nothing.");
    }
    if !has_measured_write {
        findings.add_inconclusive(
            "No write was acknowledged in the measured time, so the register check tested nothing.",
        )?;
    }
    for (measure, write_outcome) in
        [(SafetyMeasure::UnexpectedValues, None), (SafetyMeasure::FailedWritesPresent, Some(OperationOutcome::Failed))]
    {
        let values = registers.values().flat_map(|register| register.reads_of_writes(write_outcome));
        findings.set_count(violation_of(measure, values))?;
    }
    check_linearizability(findings, &registers)?;
    match final_state {
        Some(state) if state.has_replicas() => check_agreement(findings, state, "register"),
        _ => Ok(()),
    }
}

/// Stores whether every register is linearizable, with the first counterexample or a note on each undecided key.
fn check_linearizability(
    findings: &CheckFindingsWriter,
    registers: &BTreeMap<i64, RecordedRegisterHistory>,
) -> Result<()> {
    let mut is_linearizable = Some(true);
    for (key, register) in registers {
        match checkers::find_violation(&register.operations, register.initial, BUDGET_PER_KEY) {
            Ok(None) => {}
            Ok(Some(counterexample)) => {
                store_counterexample(findings, *key, register, &counterexample)?;
                return findings.set_measure(SafetyMeasure::Linearizable, false);
            }
            Err(_) => {
                findings
                    .add_inconclusive(&format!("The checker reached no verdict on key {key} within its budget."))?;
                is_linearizable = None;
            }
        }
    }
    findings.set_measure(SafetyMeasure::Linearizable, is_linearizable)
}

fn store_counterexample(
    findings: &CheckFindingsWriter,
    key: i64,
    register: &RecordedRegisterHistory,
    counterexample: &LinearizabilityCounterexample,
) -> Result<()> {
    for &index in &counterexample.operations {
        findings.connection.execute("INSERT INTO violation VALUES (?)", [register.ids[index]])?;
    }
    let operations = counterexample.operations.iter().map(|&index| register.operations[index]);
    let times = operations.clone().flat_map(|operation| [Some(operation.invoked), operation.completed]).flatten();
    let describe = |operation: RegisterOperation| match operation.action {
        HistoryRegisterAction::Read(None) => "read nothing".into(),
        HistoryRegisterAction::Read(Some(value)) => format!("read {value}"),
        HistoryRegisterAction::Write(value) => format!("write {}", value.unwrap_or_default()),
        HistoryRegisterAction::Cas { from, to } => {
            format!("cas {} to {}", from.map_or("nothing".into(), |from| from.to_string()), to.unwrap_or_default())
        }
    };
    let has_final_operation = counterexample.operations.iter().any(|&index| register.ids[index] < 0);
    let remark = if has_final_operation { ", and the last was made after the faults were lifted" } else { "" };
    findings.add_violation(&SafetyViolation {
        sample: operations.map(describe).collect(),
        window: MeasuredTimeWindow::spanning(times.map(|time| time as f64 / NANOSECONDS_PER_SECOND)),
        detail: Some(format!("These operations are on register {key}{remark}.")),
        ..SafetyViolation::new(SafetyMeasure::Linearizable, 1)
    })
}

/// Stores how many replicas ended with other contents than those that most of them have. `noun` is the word for a key.
pub fn check_agreement(findings: &CheckFindingsWriter, state: &StoredFinalState, noun: &str) -> Result<()> {
    let nodes: Vec<_> = state.nodes_with(FinalNodeStatus::Answered).collect();
    let reads = nodes.iter().map(|node| node.registers(findings.connection)).collect::<Result<Vec<_>>>()?;
    let differing_from = |reference| reads.iter().filter(|&read| read != reference).count();
    let count = reads.iter().map(differing_from).min().unwrap_or_default();
    // Every node was asked for the same keys, in the same order.
    let is_disputed = |&position: &usize| reads.iter().any(|read| read.get(position) != reads[0].get(position));
    let disputed: Vec<_> = (0..reads[0].len()).filter(is_disputed).collect();
    let describe = |position: usize| {
        let contents = nodes.iter().zip(&reads).map(|(node, read)| match read.get(position) {
            Some((_, Some(value))) => format!("{} has {value}", node.node),
            _ => format!("{} has nothing", node.node),
        });
        state.describe_divergence(&format!("{} in {noun} {}", list_nodes(contents), reads[0][position].0))
    };
    let keys = disputed.iter().map(|&position| (format!("{noun} {}", reads[0][position].0), nodes[0].read_s));
    findings.set_count(SafetyViolation {
        count: count as u64,
        detail: disputed.first().copied().map(describe),
        ..violation_of(SafetyMeasure::DivergedReplicas, keys)
    })
}
