//! The tables about a service experiment.

use super::table::ReportTable;
use digest::run::ServiceRunResults;
use digest::service_rows::{CounterexampleOperation, FaultFiringSummary, HistoryOperationKind, ServiceReportTables};
use digest::workloads::WorkloadSummaryRow;
use humanize::{
    escape_control, format_count, format_milliseconds, format_number, format_percent, format_seconds, pluralize,
    space_commas,
};
use results::service::{OperationFailureMode, RecoveryStatus};

const MAX_FIRINGS: usize = 50;
const MAX_COUNTEREXAMPLE_ROWS: usize = 100;
/// A firing that hit more nodes than this shows their number in place of their names.
const MAX_NAMED_NODES: u64 = 5;
/// A fault that lasted less than this is shown as happening at one moment.
const INSTANT_S: f64 = 0.05;
const BYTES_PER_GIB: f64 = (1u64 << 30) as f64;

/// Names the nodes that a firing hit, or counts them if they are many.
pub fn format_targets(firing: &FaultFiringSummary) -> String {
    if firing.node_count > MAX_NAMED_NODES {
        format!("{} nodes", firing.node_count)
    } else {
        escape_control(&firing.nodes)
    }
}

/// Says when a firing was active, as in `from 4.0 s to 6.0 s`.
pub fn format_period(firing: &FaultFiringSummary) -> String {
    let start = firing.start_s;
    match firing.end_s {
        Some(end) if end - start < INSTANT_S => format!("at {start:.1} s"),
        Some(end) => format!("from {start:.1} s to {end:.1} s"),
        None => format!("from {start:.1} s on"),
    }
}

/// Gives a recovery time, or says why there is none.
pub fn format_recovery(recovery_s: Option<f64>, status: Option<RecoveryStatus>) -> String {
    let missing = if status == Some(RecoveryStatus::Never) { "never" } else { "not observed" };
    recovery_s.map_or(missing.into(), format_seconds)
}

fn firing_label(firing: &FaultFiringSummary) -> String {
    format!("{}: {}{}", firing.id, firing.kind, if firing.corrective { " (repair)" } else { "" })
}

/// Says in a few words what the checks of one of several workloads have found.
fn describe_checks(row: &WorkloadSummaryRow) -> String {
    let wrong = Some(row.wrong).filter(|&count| count > 0.0);
    let phrases = [
        row.lost_writes.map(|count| pluralize(count, "lost write")),
        row.linearizable.map(|holds| if holds { "linearizable" } else { "not linearizable" }.into()),
        row.anomalies
            .map(|count| if count == 1.0 { "1 anomaly".into() } else { format!("{} anomalies", format_count(count)) }),
        row.strongest_level.clone(),
        row.violations.map(|count| pluralize(count, "violation")),
        wrong.map(|count| pluralize(count, "wrong answer")),
    ];
    phrases.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Tabulates the measures of each workload, in an experiment with several.
pub fn workloads(tables: &ServiceReportTables) -> ReportTable {
    let rows = tables.workloads.iter().map(|row| {
        vec![
            row.workload.clone(),
            format_count(row.operations),
            row.availability.map(format_percent).unwrap_or_default(),
            format_number(row.throughput.unwrap_or(0.0)),
            format_milliseconds(row.p50_ms),
            format_milliseconds(row.p99_ms),
            row.downtime_s.map(format_seconds).unwrap_or_default(),
            row.downtime_s.map(|_| format_recovery(row.recovery_s, None)).unwrap_or_default(),
            describe_checks(row),
        ]
    });
    let header =
        ["workload", "operations", "availability", "ok a second", "p50", "p99", "downtime", "recovery", "checks"];
    ReportTable::new(&header, rows)
}

/// Tabulates the firings of faults, with the downtime and recovery time after each.
pub fn faults(service: &ServiceRunResults) -> ReportTable {
    let has_losses = service.firings.iter().any(|firing| firing.lost_writes > Some(0.0));
    let row = |firing: &FaultFiringSummary| {
        let recovery = firing.downtime_s.map(|_| format_recovery(firing.recovery_s, firing.recovery_status));
        let warning = if firing.applied { "" } else { "NOT APPLIED: " };
        let mut cells = vec![
            firing_label(firing),
            format_targets(firing),
            format_period(firing),
            firing.downtime_s.map(format_seconds).unwrap_or_default(),
            recovery.unwrap_or_default(),
        ];
        cells.extend(has_losses.then(|| firing.lost_writes.map(format_count).unwrap_or_default()));
        cells.push(format!("{warning}{}", firing.evidence));
        cells
    };
    let rows = service.firings.iter().take(MAX_FIRINGS).map(row);
    let mut header = vec!["fault", "nodes", "when", "downtime", "recovery"];
    header.extend(has_losses.then_some("lost writes"));
    header.push("evidence");
    ReportTable::new(&header, rows)
}

/// Says how many firings the tables [`faults`] and [`phases`] leave out, if they leave out any.
pub fn omitted_faults_note(service: &ServiceRunResults) -> Option<String> {
    let omitted = service.firings.len().saturating_sub(MAX_FIRINGS);
    (omitted > 0).then(|| format!("{} more are in the views faults and phases.", format_count(omitted as f64)))
}

/// Tabulates the workload's figures before, during and after each firing, with a column for each failure mode that
/// occurred.
pub fn phases(service: &ServiceRunResults, tables: &ServiceReportTables) -> ReportTable {
    use OperationFailureMode::{Error, Late, Lost, NoAnswer, Wrong};
    let mut modes = vec![Error, NoAnswer, Late, Wrong, Lost];
    modes.retain(|&mode| tables.phases.iter().any(|phase| phase.count(mode) > 0.0));
    let mut rows = Vec::new();
    for firing in service.firings.iter().take(MAX_FIRINGS) {
        for (index, phase) in tables.phases_of(firing.id).enumerate() {
            let mut cells = vec![
                if index == 0 { firing_label(firing) } else { String::new() },
                phase.phase.clone(),
                format_percent(phase.availability),
                format_number(phase.throughput),
                format_milliseconds(phase.p50_ms),
                format_milliseconds(phase.p99_ms),
            ];
            cells.extend(modes.iter().map(|&mode| format_count(phase.count(mode))));
            rows.push(cells);
        }
    }
    let mode_names: Vec<_> = modes.iter().map(|mode| mode.name().replace('_', " ")).collect();
    let mut header = vec!["fault", "phase", "availability", "ok a second", "p50", "p99"];
    header.extend(mode_names.iter().map(String::as_str));
    ReportTable::new(&header, rows)
}

/// The phrases with which every format describes one operation of a linearizability counterexample.
pub struct CounterexampleOperationText {
    pub node: String,
    /// What the operation did, as in `write 7` or `read gave 7`.
    pub action: String,
    pub sent: String,
    pub answered: String,
}

pub fn describe_operation(operation: &CounterexampleOperation) -> CounterexampleOperationText {
    let time = |seconds: f64| format!("{seconds:.4} s");
    let format_value = |value: Option<i64>| value.map_or("nothing".into(), |value| value.to_string());
    let value = format_value(operation.value);
    CounterexampleOperationText {
        node: escape_control(&operation.node),
        action: match operation.action {
            HistoryOperationKind::Read => format!("read gave {value}"),
            HistoryOperationKind::Write => format!("write {value}"),
            HistoryOperationKind::Cas => format!("cas {} to {value}", format_value(operation.expected)),
        },
        sent: time(operation.sent_s),
        answered: operation.answered_s.map_or("no answer".into(), time),
    }
}

/// Returns the sentence that introduces the counterexample, if the history is not linearizable.
pub fn counterexample_title(tables: &ServiceReportTables) -> Option<String> {
    let key = tables.counterexample.first()?.key;
    Some(format!("No order of these operations on register {key} explains them:"))
}

pub fn counterexample(tables: &ServiceReportTables) -> ReportTable {
    let rows = tables.counterexample.iter().take(MAX_COUNTEREXAMPLE_ROWS).map(|operation| {
        let CounterexampleOperationText { node, action, sent, answered } = describe_operation(operation);
        vec![node, action, sent, answered]
    });
    ReportTable::new(&["node", "operation", "sent", "answered"], rows)
}

pub fn client_errors(tables: &ServiceReportTables) -> ReportTable {
    let rows = tables.client_errors.iter().map(|error| vec![error.detail.clone(), format_count(error.operations)]);
    ReportTable::new(&["what the client saw", "operations"], rows)
}

/// Tabulates the nodes that faults affected without being injected into them.
pub fn spread(tables: &ServiceReportTables) -> ReportTable {
    let rows = tables.earliest_spread().into_iter().map(|spread| {
        vec![
            spread.node.clone(),
            spread.sign.replace('_', " "),
            format_seconds(spread.time_s),
            format_count(spread.fault as f64),
        ]
    });
    ReportTable::new(&["trouble spread to", "first sign", "at", "after fault"], rows)
}

/// Tabulates the errors that the guard library's checks reported in the nodes.
pub fn detections(tables: &ServiceReportTables) -> ReportTable {
    let rows = tables
        .detections
        .iter()
        .map(|check| vec![check.name.clone(), format_count(check.reports as f64), space_commas(&check.nodes)]);
    ReportTable::new(&["mechanism", "detections", "nodes"], rows)
}

/// Tabulates the remote machines that ran nodes.
pub fn hosts(service: &ServiceRunResults) -> ReportTable {
    let rows = service.hosts.iter().map(|host| {
        vec![
            format!("{}{}", host.host, if host.lost_s.is_some() { " (lost)" } else { "" }),
            host.nodes.clone(),
            format_number(host.cores),
            format!("{:.1} GiB", host.memory / BYTES_PER_GIB),
            format_milliseconds(host.delay_ms),
            format_milliseconds(host.clock_error_ms),
        ]
    });
    ReportTable::new(&["host", "nodes", "cores", "free memory", "real delay", "clock error"], rows)
}
