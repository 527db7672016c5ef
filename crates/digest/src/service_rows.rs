//! The rows of a service experiment's views.

use super::mechanisms::MAX_MECHANISMS;
use super::rows::{TypedRowWithJson, from_json_text, null_as_default};
use super::workloads::WorkloadSummaryRow;
use anyhow::Result;
use results::ResultsFile;
use results::service::{AnomalyExample, OperationFailureMode, RecoveryStatus};
use serde::{Deserialize, Serialize};

/// What one firing of a fault did to one node: a row of the `faults` view.
#[derive(Deserialize)]
pub struct FaultsViewRow {
    /// The number of the firing, which the rows for all of its nodes share.
    pub id: u64,
    pub kind: String,
    pub node: String,
    pub start_s: f64,
    /// When the fault was undone, or `None` if it never was.
    pub end_s: Option<f64>,
    pub applied: bool,
    /// Whether this is a repair, such as a restart, and not a fault.
    #[serde(deserialize_with = "null_as_default")]
    pub corrective: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub evidence: String,
}

/// One firing of a fault in a service experiment, summed up over all the nodes that it hit.
#[derive(Deserialize)]
pub struct FaultFiringSummary {
    pub id: u64,
    pub kind: String,
    pub node_count: u64,
    /// The names of the nodes, separated by commas.
    pub nodes: String,
    pub start_s: f64,
    /// When the fault was undone, or `None` if it never was.
    pub end_s: Option<f64>,
    /// The service's downtime after the fault, or `None` if it was not measured.
    pub downtime_s: Option<f64>,
    /// The time that the service took to recover, or `None` if the run did not see it do so.
    pub recovery_s: Option<f64>,
    pub recovery_status: Option<RecoveryStatus>,
    /// How many lost writes are attributed to the firing, or `None` if that was not checked.
    pub lost_writes: Option<f64>,
    /// Whether the fault was applied on every one of its nodes.
    pub applied: bool,
    /// Whether this is a repair, such as a restart, and not a fault.
    pub corrective: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub evidence: String,
}

impl FaultFiringSummary {
    pub fn read_all(file: &ResultsFile) -> Result<Vec<Self>> {
        file.rows(
            "SELECT id, kind, count(*) AS node_count, group_concat(node, ', ') AS nodes, min(start_s) AS start_s,
                max(end_s) AS end_s, max(downtime_s) AS downtime_s, max(recovery_s) AS recovery_s,
                max(recovery_status) AS recovery_status, max(lost_writes) AS lost_writes,
                min(applied) AS applied, min(evidence) AS evidence, ifnull(corrective, 0) AS corrective
            FROM faults GROUP BY id ORDER BY id",
        )
    }
}

/// The workload's figures before, during or after one firing of a fault: a row of the `phases` view.
#[derive(Deserialize)]
pub struct FaultPhaseRow {
    /// The number of the firing.
    pub fault: u64,
    pub phase: String,
    pub availability: f64,
    /// Successful operations per second.
    #[serde(deserialize_with = "null_as_default")]
    pub throughput: f64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    error: f64,
    no_answer: f64,
    late: f64,
    wrong: f64,
    lost: f64,
}

impl FaultPhaseRow {
    /// Returns how many of the phase's operations went wrong in this way.
    pub fn count(&self, mode: OperationFailureMode) -> f64 {
        match mode {
            OperationFailureMode::Error => self.error,
            OperationFailureMode::NoAnswer => self.no_answer,
            OperationFailureMode::Late => self.late,
            OperationFailureMode::Wrong => self.wrong,
            OperationFailureMode::Lost => self.lost,
        }
    }
}

/// One of the operations on a register that together prove that a history is not linearizable.
#[derive(Deserialize)]
pub struct CounterexampleOperation {
    #[serde(deserialize_with = "null_as_default")]
    pub node: String,
    pub action: HistoryOperationKind,
    /// The number of the register.
    pub key: i64,
    /// The value that was written or read. It is `None` for a read of an empty register.
    pub value: Option<i64>,
    /// The value that a compare-and-set expected. It is `None` if that was an empty register.
    pub expected: Option<i64>,
    pub sent_s: f64,
    /// When the answer came, or `None` if none did.
    pub answered_s: Option<f64>,
}

/// What an operation did to a register.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryOperationKind {
    Read,
    Write,
    Cas,
}

/// All cases of one kind of anomaly in a history: a row of the `anomalies` view.
#[derive(Serialize, Deserialize)]
pub struct HistoryAnomalyRow {
    /// The workload whose history has the anomaly, in an experiment with several.
    pub workload: Option<String>,
    pub name: String,
    pub count: u64,
    /// Whether the anomaly breaks the check, or is one that the claimed consistency level permits.
    pub forbidden: bool,
    #[serde(deserialize_with = "from_json_text")]
    pub example: AnomalyExample,
}

/// The first sign that a fault affected a node that it was not injected into: a row of the `spread` view.
#[derive(Deserialize)]
pub struct CrossNodeSpreadRow {
    /// The number of the firing.
    pub fault: u64,
    pub node: String,
    pub sign: String,
    pub time_s: f64,
}

/// The value of a measure that the experiment file defines in SQL. The value may be a number, a text or NULL.
#[derive(Deserialize)]
pub struct UserMeasureRow {
    pub name: String,
    pub number: Option<f64>,
    pub text: Option<String>,
}

impl UserMeasureRow {
    pub fn read_all(file: &ResultsFile) -> Result<Vec<Self>> {
        file.rows(
            "SELECT name, iif(typeof(value) IN ('integer', 'real'), value, NULL) AS number,
                iif(typeof(value) = 'text', value, NULL) AS text
            FROM measures",
        )
    }
}

/// One sensor's samples in the measured time, averaged on each node and then combined over all nodes.
#[derive(Deserialize)]
pub struct SensorSummary {
    pub sensor: String,
    /// The sum of the nodes' means.
    pub total: Option<f64>,
    /// The mean of the nodes' means.
    pub mean: Option<f64>,
    /// The highest sample on any node.
    pub most: Option<f64>,
}

impl SensorSummary {
    pub fn read_all(file: &ResultsFile) -> Result<Vec<Self>> {
        file.rows(
            "SELECT sensor, sum(mean) AS total, avg(mean) AS mean, max(most) AS most
            FROM (SELECT sensor, avg(value) AS mean, max(value) AS most FROM samples WHERE time_s >= 0
                GROUP BY sensor, node)
            GROUP BY sensor",
        )
    }
}

/// How often one check of the guard library reported an error in a service's nodes.
#[derive(Serialize, Deserialize)]
pub struct GuardDetectionCountRow {
    pub name: String,
    pub reports: u64,
    /// The names of the nodes that reported it, separated by commas.
    pub nodes: String,
}

impl GuardDetectionCountRow {
    /// Reads the checks that reported the most errors.
    pub fn read_all(file: &ResultsFile) -> Result<Vec<Self>> {
        file.rows(&format!(
            "SELECT name, count(*) AS reports, group_concat(DISTINCT node) AS nodes FROM events WHERE event = 'detected'
            GROUP BY name ORDER BY reports DESC, name LIMIT {MAX_MECHANISMS}"
        ))
    }
}

/// An error message that the workload's client saw, and how many operations ended with it.
#[derive(Deserialize)]
pub struct WorkloadErrorCountRow {
    pub detail: String,
    pub operations: f64,
}

/// A remote machine that ran some of a service experiment's nodes: a row of the `hosts` view.
#[derive(Deserialize)]
pub struct RemoteHostRow {
    pub host: String,
    pub nodes: String,
    #[serde(deserialize_with = "null_as_default")]
    pub cores: f64,
    /// The free memory in bytes.
    #[serde(deserialize_with = "null_as_default")]
    pub memory: f64,
    /// The one-way network delay from the controller.
    pub delay_ms: Option<f64>,
    pub clock_error_ms: Option<f64>,
    /// When the host was last heard from, if the connection to it was lost.
    pub lost_s: Option<f64>,
}

/// The tables about one run of a service experiment that both the terminal summary and the reports show.
pub struct ServiceReportTables {
    /// The phases that had any operations, by firing and then by time.
    pub phases: Vec<TypedRowWithJson<FaultPhaseRow>>,
    /// The proof that the history is not linearizable, in the order of sending. It is empty if there is none.
    pub counterexample: Vec<TypedRowWithJson<CounterexampleOperation>>,
    /// The anomalies of the history, starting with the forbidden ones.
    pub anomalies: Vec<HistoryAnomalyRow>,
    pub workloads: Vec<TypedRowWithJson<WorkloadSummaryRow>>,
    pub spread: Vec<TypedRowWithJson<CrossNodeSpreadRow>>,
    pub measures: Vec<UserMeasureRow>,
    pub detections: Vec<GuardDetectionCountRow>,
    /// The commonest errors, starting with the most common.
    pub client_errors: Vec<WorkloadErrorCountRow>,
    pub node_count: f64,
}

impl ServiceReportTables {
    const MAX_CLIENT_ERRORS: usize = 8;
    const MAX_SPREAD_ROWS: usize = 50;

    pub fn read(file: &ResultsFile) -> Result<Self> {
        Ok(Self {
            phases: TypedRowWithJson::read_all(
                file,
                "SELECT * FROM phases WHERE operations > 0 ORDER BY fault, start_s",
            )?,
            counterexample: TypedRowWithJson::read_all(
                file,
                "SELECT * FROM counterexample WHERE workload IS (SELECT min(workload) FROM counterexample) ORDER BY sent_s",
            )?,
            anomalies: file.rows("SELECT * FROM anomalies")?,
            workloads: WorkloadSummaryRow::read_all(file)?,
            spread: TypedRowWithJson::read_all(file, "SELECT * FROM spread")?,
            measures: UserMeasureRow::read_all(file)?,
            detections: GuardDetectionCountRow::read_all(file)?,
            client_errors: file.rows(&format!(
                "SELECT detail, count(*) AS operations FROM operations WHERE detail NOTNULL
                GROUP BY detail ORDER BY count(*) DESC, min(id) LIMIT {}",
                Self::MAX_CLIENT_ERRORS
            ))?,
            node_count: file.row("SELECT count(*) FROM nodes")?,
        })
    }

    /// Returns the phases around the firing with this number, in order.
    pub fn phases_of(&self, firing: u64) -> impl Iterator<Item = &FaultPhaseRow> {
        self.phases.iter().map(|phase| &**phase).filter(move |phase| phase.fault == firing)
    }

    /// Returns the earliest signs that faults spread to other nodes, in order of time.
    pub fn earliest_spread(&self) -> Vec<&TypedRowWithJson<CrossNodeSpreadRow>> {
        let mut signs: Vec<_> = self.spread.iter().collect();
        signs.sort_by(|one, other| one.time_s.total_cmp(&other.time_s));
        signs.truncate(Self::MAX_SPREAD_ROWS);
        signs
    }
}
