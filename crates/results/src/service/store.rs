//! Writes the records of a running service experiment to its results file.

use super::final_store::{store_final_operation, store_final_state, store_initial_registers, store_verification};
use super::redaction::redact_json_text;
use super::workloads::WorkloadScope;
use crate::file::ResultsFile;
use crate::record::operation_columns::OperationColumns;
use crate::record::safety::SafetyViolation;
use crate::record::service::{
    NoteEffect, OperationFailureMode, RemoteHostRecord, ServiceEventRecord, ServiceFaultRecord, ServiceRunMetadata,
    WorkloadOperationRow,
};
use crate::schema;
use anyhow::{Context, Result};
use rusqlite::{Connection, Params, params};
use std::path::Path;

impl ResultsFile {
    /// Creates a service experiment's file atomically and locks it. An existing file is an error unless `replace` is
    /// set. The names of the user's `sensors` and `measures` become columns.
    pub fn create_for_service(path: &Path, sensors: &[&str], measures: &[&str], replace: bool) -> Result<Self> {
        Self::create_with(path, replace, |connection| Ok(schema::service::create(connection, sensors, measures)?))
    }

    /// Adds a variant to a service experiment's file, and selects it.
    pub fn add_service(&mut self, metadata: &ServiceRunMetadata) -> Result<()> {
        let ServiceRunMetadata { variant, name, seed, experiment, vars, duration_s, check, nodes } = metadata;
        let check = check.map(<&str>::from);
        let (experiment, vars) = (self.redactor.redact(experiment), redact_json_text(&self.redactor, vars)?);
        let transaction = self.connection.transaction()?;
        transaction.execute(
            "INSERT INTO service (variant, name, seed, experiment, vars, duration_s, checks, tool_version)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            params![variant, name, seed.to_string(), experiment, vars, duration_s, check, env!("CARGO_PKG_VERSION")],
        )?;
        for (node, group, site, address) in nodes {
            let sql = "INSERT INTO node VALUES (?, ?, ?, ?, ?)";
            transaction.prepare_cached(sql)?.execute(params![variant, node, group, site, address])?;
        }
        transaction.commit()?;
        self.select_variant(variant)
    }

    /// Adds a record to the selected variant. This connection's queries see it at once, and other processes see it
    /// after [`commit`](Self::commit).
    pub fn record(&mut self, record: ServiceEventRecord) -> Result<()> {
        self.record_of_workload(None, record)
    }

    /// Like [`record`](Self::record), for a record of the `[workloads.NAME]` with this name.
    pub fn record_of_workload(&mut self, workload: Option<&str>, mut record: ServiceEventRecord) -> Result<()> {
        record.redact(&self.redactor);
        if self.connection.is_autocommit() {
            self.connection.execute_batch("BEGIN").with_context(|| self.write_error_message())?;
        }
        let writer = VariantResultsWriter {
            connection: &self.connection,
            scope: WorkloadScope { variant: self.variant(), workload },
        };
        writer.store(record).with_context(|| self.write_error_message())
    }

    /// Makes the records that were added since the last commit durable, and visible to other processes.
    pub fn commit(&mut self) -> Result<()> {
        if self.connection.is_autocommit() {
            return Ok(());
        }
        self.connection.execute_batch("COMMIT").with_context(|| self.write_error_message())
    }

    /// Returns a function that any thread can call to abort the query that is running on this file.
    pub fn interrupter(&self) -> impl Fn() + Send + use<> {
        let handle = self.connection.get_interrupt_handle();
        move || handle.interrupt()
    }
}

/// Stores the records of one variant in the tables of a service experiment.
struct VariantResultsWriter<'a> {
    connection: &'a Connection,
    scope: WorkloadScope<'a>,
}

impl VariantResultsWriter<'_> {
    fn store(&self, record: ServiceEventRecord) -> rusqlite::Result<()> {
        let scope @ WorkloadScope { variant, workload } = self.scope;
        match record {
            ServiceEventRecord::Operation(operation) => self.store_operation(&operation),
            ServiceEventRecord::AnswersFoundWrong { node, requests, detail } => {
                let change = "outcome = 'wrong', detail = ? WHERE variant = ? AND workload IS ? AND outcome = 'ok'
                    AND node = ifnull(?, node) AND key IN (SELECT value FROM json_each(?))";
                let requests = serde_json::Value::from(requests).to_string();
                let parameters = params![detail, variant, workload, node, requests];
                self.execute(&format!("UPDATE operation SET mode = 'wrong', {change}"), parameters)?;
                self.execute(&format!("UPDATE final_operation SET {change}"), parameters)
            }
            ServiceEventRecord::Sample { time_s, node, sensor, value } => {
                let (node, sensor) = (&*node, &*sensor);
                self.execute(
                    "INSERT INTO sample VALUES (?, ?, ?, ?, ?)",
                    params![variant, time_s, node, sensor, value],
                )?;
                self.execute("REPLACE INTO latest VALUES (?, ?, ?, ?)", params![variant, node, sensor, value])
            }
            ServiceEventRecord::Log { time_s, node, line } => {
                self.execute("INSERT INTO log VALUES (?, ?, ?, ?)", params![variant, time_s, &*node, line])
            }
            ServiceEventRecord::Fault(fault) => self.store_fault(&fault),
            ServiceEventRecord::Note { text, effect } => store_note(self.connection, scope, &text, effect),
            ServiceEventRecord::SafetyViolation(violation) => {
                store_safety_violation(self.connection, scope, &violation)
            }
            ServiceEventRecord::MeasurementStart(seconds) => {
                self.execute("UPDATE service SET origin_s = ? WHERE variant = ?", params![seconds, variant])
            }
            ServiceEventRecord::MeasuredSeconds(seconds) => {
                self.execute("UPDATE service SET seconds = ? WHERE variant = ?", params![seconds, variant])
            }
            ServiceEventRecord::WorkloadPace { unsent, kept_up } => {
                scope.set_column(self.connection, "unsent", unsent as i64)?;
                scope.set_column(self.connection, "kept_up", kept_up)
            }
            ServiceEventRecord::InitialRegisters(values) => store_initial_registers(self.connection, scope, &values),
            ServiceEventRecord::CheckParameters(parameters) => self.execute(
                "INSERT INTO check_parameters VALUES (?, ?, ?)",
                params![variant, serde_json::json!(parameters).to_string(), workload],
            ),
            ServiceEventRecord::FinalOperation(record) => store_final_operation(self.connection, scope, &record),
            ServiceEventRecord::FinalState(state) => store_final_state(self.connection, scope, &state),
            ServiceEventRecord::Verification(record) => store_verification(self.connection, variant, &record),
            ServiceEventRecord::Violations(violation) => self.store_violations(&violation),
            ServiceEventRecord::RemoteHost(host) => self.store_host(&host),
            ServiceEventRecord::DiskOperations { node, counted } => self.execute(
                "INSERT INTO disk_operation VALUES (?, ?, ?, ?, ?, ?)",
                params![&*node, counted.operation.name(), counted.path, counted.count as i64, counted.first_s, variant],
            ),
            ServiceEventRecord::Finished => {
                self.execute("UPDATE service SET finished = 1 WHERE variant = ?", [variant])
            }
        }
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> rusqlite::Result<()> {
        self.connection.prepare_cached(sql)?.execute(parameters)?;
        Ok(())
    }

    fn store_operation(&self, operation: &WorkloadOperationRow) -> rusqlite::Result<()> {
        let OperationColumns { action, key, value, data } = OperationColumns::encode(operation.action, &operation.data);
        self.execute(
            "INSERT INTO operation VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                self.scope.variant,
                operation.start_s,
                operation.sent_s,
                operation.latency_ms,
                operation.node.as_deref(),
                operation.outcome.name(),
                operation.mode.map(OperationFailureMode::name),
                action,
                key,
                value,
                operation.detail,
                data,
                self.scope.workload,
            ],
        )
    }

    fn store_fault(&self, fault: &ServiceFaultRecord) -> rusqlite::Result<()> {
        self.execute(
            "REPLACE INTO fault (variant, id, hit, name, kind, node, start_s, end_s, applied, evidence, undo, corrective,
                required)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                self.scope.variant,
                fault.id as i64,
                fault.hit as i64,
                fault.name,
                fault.kind,
                fault.node,
                fault.start_s,
                fault.end_s,
                fault.applied,
                fault.evidence,
                fault.undo,
                fault.corrective,
                fault.required,
            ],
        )
    }

    fn store_violations(&self, violation: &SafetyViolation) -> rusqlite::Result<()> {
        if violation.count > 0 {
            store_safety_violation(self.connection, self.scope, violation)?;
        }
        self.scope.set_column(self.connection, "violations", violation.count as i64)
    }

    fn store_host(&self, host: &RemoteHostRecord) -> rusqlite::Result<()> {
        self.execute(
            "INSERT INTO machine VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                host.name,
                host.nodes,
                host.cores,
                host.memory as i64,
                host.delay_ms,
                host.clock_offset_ms,
                host.clock_error_ms,
                host.clock_drift_ms,
                host.control_messages.map(|count| count as i64),
                host.control_bytes.map(|count| count as i64),
                host.total_bytes as i64,
                host.lost_s,
                self.scope.variant,
            ],
        )
    }
}

/// Adds a row to the `notes` view.
pub(super) fn store_note(
    connection: &Connection,
    WorkloadScope { variant, workload }: WorkloadScope,
    text: &str,
    effect: NoteEffect,
) -> rusqlite::Result<()> {
    let fails = matches!(effect, NoteEffect::Fails | NoteEffect::CannotRestart | NoteEffect::FaultFailed);
    let text = workload.map_or(text.into(), |name| format!("Workload {name}: {text}"));
    let mut insert = connection.prepare_cached("INSERT INTO note VALUES (?, ?, ?, ?)")?;
    insert.execute(params![variant, fails, text, effect.name()])?;
    Ok(())
}

/// Adds a row to the `safety_violations` view.
pub(super) fn store_safety_violation(
    connection: &Connection,
    WorkloadScope { variant, workload }: WorkloadScope,
    violation: &SafetyViolation,
) -> rusqlite::Result<()> {
    let SafetyViolation { measure, node, count, sample, window, detail, .. } = violation;
    let sample = serde_json::Value::from_iter(sample.iter().take(SafetyViolation::MAX_SAMPLE_VALUES).cloned());
    let (first_s, last_s) = window.map(|window| (window.first_s, window.last_s)).unzip();
    connection.execute(
        "INSERT INTO safety_violation VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        params![measure.name(), node, *count as i64, sample.to_string(), first_s, last_s, detail, variant, workload],
    )?;
    Ok(())
}
