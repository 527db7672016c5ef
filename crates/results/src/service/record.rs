//! What is recorded while a service experiment runs.

use super::create_tables;
use crate::ResultsFile;
use anyhow::{Context, Result};
use rusqlite::{Connection, Params, params};
use std::path::Path;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationOutcome {
    Ok,
    /// It is known not to have happened.
    Failed,
    Wrong,
    Unknown,
}

/// How an operation went wrong, as its client sees it. These are DBench's failure modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureMode {
    Wrong,
    /// The right answer came, after the timeout.
    Late,
    /// It was acknowledged, and is not there at the end.
    Lost,
    Error,
    NoAnswer,
}

impl OperationOutcome {
    pub const ALL: [Self; 4] = [Self::Ok, Self::Failed, Self::Wrong, Self::Unknown];

    pub fn name(self) -> &'static str {
        ["ok", "failed", "wrong", "unknown"][self as usize]
    }
}

impl FailureMode {
    pub const ALL: [Self; 5] = [Self::Wrong, Self::Late, Self::Lost, Self::Error, Self::NoAnswer];

    pub fn name(self) -> &'static str {
        ["wrong", "late", "lost", "error", "no_answer"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationAction {
    /// A request that no checker follows. The number tells the workload's requests apart.
    Request(u64),
    /// One of a workload's own. With a `mark` it changes something, and that number has to be there at the end.
    Custom {
        name: &'static str,
        number: u64,
        mark: Option<i64>,
    },
    /// Adds a new member to a set.
    Add(i64),
    /// Gives a register a value that none has had before.
    Write {
        key: i64,
        value: i64,
    },
    Read {
        key: i64,
        value: Option<i64>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConsistencyCheck {
    Set,
    Register,
}

pub struct OperationRecord {
    /// When it was due, and when it went out if it did.
    pub start_s: f64,
    pub sent_s: Option<f64>,
    pub latency_ms: f64,
    pub node: Option<Arc<str>>,
    pub outcome: OperationOutcome,
    pub mode: Option<FailureMode>,
    pub action: OperationAction,
    pub detail: Option<String>,
}

/// What one firing of a fault does to one node.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct FaultRecord {
    pub id: u64,
    /// Which of that firing's.
    pub hit: usize,
    pub name: Option<String>,
    pub kind: String,
    /// It is a repair, and has no measures of its own.
    pub corrective: bool,
    pub node: String,
    pub start_s: f64,
    pub end_s: Option<f64>,
    pub applied: bool,
    pub evidence: Option<String>,
    /// What takes it back, as JSON.
    pub undo: Option<String>,
}

/// Another machine that has had some of the nodes.
pub struct RemoteHostRecord {
    pub name: String,
    pub nodes: String,
    pub cores: f64,
    pub memory: u64,
    /// One way, from the controller.
    pub delay_ms: f64,
    /// How far its date is ahead, how well that is known, and how much its clock has gained during the run.
    pub clock_offset_ms: Option<f64>,
    pub clock_error_ms: Option<f64>,
    pub clock_drift_ms: Option<f64>,
    /// Both ways, in the measured time.
    pub control_messages: Option<u64>,
    pub control_bytes: Option<u64>,
    /// With the start, and with what was fetched at the end.
    pub total_bytes: u64,
    /// When it was last heard of, if it was lost.
    pub lost_s: Option<f64>,
}

pub struct ExperimentMetadata<'a> {
    pub variant: &'a str,
    pub name: &'a str,
    pub seed: u64,
    /// The text of the file, and its variables as JSON.
    pub experiment: &'a str,
    pub vars: String,
    pub duration_s: f64,
    pub check: Option<ConsistencyCheck>,
    /// The name, group, site and address of each.
    pub nodes: Vec<(&'a str, &'a str, Option<&'a str>, String)>,
}

pub enum ExperimentRecord {
    Operation(OperationRecord),
    /// These two count time from the run's first step.
    Sample {
        time_s: f64,
        node: Arc<str>,
        sensor: Arc<str>,
        value: Option<f64>,
    },
    Log {
        time_s: f64,
        node: Arc<str>,
        line: String,
    },
    /// Takes the place of an earlier record of the same hit.
    Fault(FaultRecord),
    Note {
        text: String,
        fails: bool,
    },
    /// The measured time begins, so long after the run's first step.
    MeasurementStart(f64),
    /// So much of it has passed.
    MeasuredSeconds(f64),
    /// How many operations the workload was too far behind to send, and whether it kept its pace.
    WorkloadPace {
        unsent: u64,
        kept_up: bool,
    },
    /// The members of the set at the end.
    FinalSetMembers(Vec<i64>),
    /// Each rule that the data has to obey, with how many rows break it.
    Violations(Vec<(String, u64)>),
    RemoteHost(RemoteHostRecord),
    Finished,
}

impl ResultsFile {
    /// See [`create_with`](Self::create_with).
    pub fn create_for_service(path: &Path, sensors: &[&str], measures: &[&str], replace: bool) -> Result<Self> {
        Self::create_with(path, replace, |connection| Ok(create_tables(connection, sensors, measures)?))
    }

    /// Begins a variant, and focuses on it.
    pub fn add_service(&mut self, description: &ExperimentMetadata) -> Result<()> {
        let ExperimentMetadata { variant, name, seed, experiment, vars, duration_s, check, nodes } = description;
        let check = check.map(|check| if check == ConsistencyCheck::Set { "set" } else { "register" });
        let transaction = self.connection.transaction()?;
        transaction.execute(
            "INSERT INTO service (variant, name, seed, experiment, vars, duration_s, checks, tool_version) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            params![variant, name, seed.to_string(), experiment, vars, duration_s, check, env!("CARGO_PKG_VERSION")],
        )?;
        for (node, group, site, address) in nodes {
            execute(
                &transaction,
                "INSERT INTO node VALUES (?, ?, ?, ?, ?)",
                params![variant, node, group, site, address],
            )?;
        }
        transaction.commit()?;
        self.select_variant(variant)
    }

    /// Queries see the record at once, and other programs after [`commit`](Self::commit).
    pub fn record(&mut self, record: ExperimentRecord) -> Result<()> {
        let begun = if self.connection.is_autocommit() { self.connection.execute_batch("BEGIN") } else { Ok(()) };
        begun
            .and_then(|()| store_record(&self.connection, self.variant(), record))
            .with_context(|| self.write_error_message())
    }

    pub fn commit(&mut self) -> Result<()> {
        if self.connection.is_autocommit() {
            Ok(())
        } else {
            self.connection.execute_batch("COMMIT").with_context(|| self.write_error_message())
        }
    }

    fn write_error_message(&self) -> String {
        format!("cannot write to {}", self.path().display())
    }

    /// Ends the query that is running, from any thread.
    pub fn interrupter(&self) -> impl Fn() + Send + use<> {
        let handle = self.connection.get_interrupt_handle();
        move || handle.interrupt()
    }
}

fn execute(connection: &Connection, sql: &str, parameters: impl Params) -> rusqlite::Result<()> {
    connection.prepare_cached(sql)?.execute(parameters).map(drop)
}

fn store_record(connection: &Connection, variant: &str, record: ExperimentRecord) -> rusqlite::Result<()> {
    let update = |columns: &str, values: &[&dyn rusqlite::ToSql]| {
        execute(
            connection,
            &format!("UPDATE service SET {columns} WHERE variant = ?"),
            &*[values, &[&variant]].concat(),
        )
    };
    match record {
        ExperimentRecord::Operation(OperationRecord {
            start_s,
            sent_s,
            latency_ms,
            node,
            outcome,
            mode,
            action,
            detail,
        }) => {
            let (action, key, value) = match action {
                OperationAction::Request(number) => ("request", Some(number as i64), None),
                OperationAction::Custom { name, number, mark } => (name, Some(number as i64), mark),
                OperationAction::Add(value) => ("add", None, Some(value)),
                OperationAction::Write { key, value } => ("write", Some(key), Some(value)),
                OperationAction::Read { key, value } => ("read", Some(key), value),
            };
            let (outcome, mode) = (outcome.name(), mode.map(FailureMode::name));
            execute(
                connection,
                "INSERT INTO operation VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    variant,
                    start_s,
                    sent_s,
                    latency_ms,
                    node.as_deref(),
                    outcome,
                    mode,
                    action,
                    key,
                    value,
                    detail
                ],
            )
        }
        ExperimentRecord::Sample { time_s, node, sensor, value } => {
            execute(
                connection,
                "INSERT INTO sample VALUES (?, ?, ?, ?, ?)",
                params![variant, time_s, &*node, &*sensor, value],
            )?;
            execute(connection, "REPLACE INTO latest VALUES (?, ?, ?, ?)", params![variant, &*node, &*sensor, value])
        }
        ExperimentRecord::Log { time_s, node, line } => {
            execute(connection, "INSERT INTO log VALUES (?, ?, ?, ?)", params![variant, time_s, &*node, line])
        }
        ExperimentRecord::Fault(FaultRecord {
            id,
            hit,
            name,
            kind,
            corrective,
            node,
            start_s,
            end_s,
            applied,
            evidence,
            undo,
        }) => execute(
            connection,
            "REPLACE INTO fault VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, ?)",
            params![
                variant, id as i64, hit as i64, name, kind, node, start_s, end_s, applied, evidence, undo, corrective
            ],
        ),
        ExperimentRecord::Note { text, fails } => {
            execute(connection, "INSERT INTO note VALUES (?, ?, ?)", params![variant, fails, text])
        }
        ExperimentRecord::MeasurementStart(seconds) => update("origin_s = ?", &[&seconds]),
        ExperimentRecord::MeasuredSeconds(seconds) => update("seconds = ?", &[&seconds]),
        ExperimentRecord::WorkloadPace { unsent, kept_up } => {
            update("unsent = ?, kept_up = ?", &[&(unsent as i64), &kept_up])
        }
        ExperimentRecord::FinalSetMembers(values) => {
            let add = |value| execute(connection, "REPLACE INTO survivor VALUES (?, ?)", params![variant, value]);
            values.into_iter().try_for_each(add).and_then(|()| update("was_read = 1", &[]))
        }
        ExperimentRecord::Violations(rules) => {
            for (rule, rows) in rules.iter().filter(|(_, rows)| *rows > 0) {
                store_record(
                    connection,
                    variant,
                    ExperimentRecord::Note { text: format!("Rows that break {rule}: {rows}."), fails: false },
                )?;
            }
            update("violations = ?", &[&(rules.iter().map(|(_, rows)| rows).sum::<u64>() as i64)])
        }
        ExperimentRecord::RemoteHost(it) => {
            let [messages, bytes] =
                [it.control_messages, it.control_bytes].map(|count| count.map(|count| count as i64));
            let clock = (it.clock_offset_ms, it.clock_error_ms, it.clock_drift_ms);
            let (memory, total) = (it.memory as i64, it.total_bytes as i64);
            execute(
                connection,
                "INSERT INTO machine VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    it.name,
                    it.nodes,
                    it.cores,
                    memory,
                    it.delay_ms,
                    clock.0,
                    clock.1,
                    clock.2,
                    messages,
                    bytes,
                    total,
                    it.lost_s,
                    variant
                ],
            )
        }
        ExperimentRecord::Finished => update("finished = 1", &[]),
    }
}
