//! The tables and views of a service experiment.

use super::provenance;
use crate::record::service::{OperationFailureMode, OperationOutcome};
use crate::sqlite;
use crate::statistics::proportion_columns;
use rusqlite::{Connection, Result};

/// The sensors that are sampled on every node, whatever the experiment file asks for.
pub const BUILT_IN_SENSORS: [&str; 5] = ["up", "cpu", "memory", "bytes_in", "bytes_out"];

/// The tables and fixed views of a service experiment. The `sample` and `log` tables count time from the run's first
/// step, which is `origin_s` before the measured time begins; their views subtract that.
const TABLES: &str = "
CREATE TABLE service (
    variant TEXT PRIMARY KEY, name TEXT NOT NULL, seed TEXT NOT NULL, experiment TEXT NOT NULL, vars TEXT NOT NULL,
    duration_s REAL NOT NULL, checks TEXT, tool_version TEXT NOT NULL,
    origin_s REAL, seconds REAL NOT NULL DEFAULT 0, finished INTEGER NOT NULL DEFAULT 0, unsent INTEGER NOT NULL DEFAULT 0,
    kept_up INTEGER, was_read INTEGER NOT NULL DEFAULT 0, unexpected_values INTEGER, duplicated_values INTEGER,
    failed_writes_present INTEGER, diverged_replicas INTEGER, unresponsive_nodes INTEGER, verified INTEGER,
    verdict TEXT NOT NULL DEFAULT 'inconclusive', requires_faults INTEGER NOT NULL DEFAULT 0,
    recovery_s REAL, recovery_status TEXT, recovery_min_s REAL,
    p50_ms REAL, p90_ms REAL, p99_ms REAL, max_ms REAL, lost_writes INTEGER, linearizable INTEGER, violations INTEGER,
    anomalies INTEGER, reordered_messages INTEGER, strongest_level TEXT
);
CREATE TABLE named_workload (
    variant TEXT NOT NULL, workload TEXT NOT NULL, kind TEXT NOT NULL, checks TEXT, unsent INTEGER NOT NULL DEFAULT 0,
    kept_up INTEGER, p50_ms REAL, p90_ms REAL, p99_ms REAL, max_ms REAL, downtime_s REAL, recovery_s REAL,
    lost_writes INTEGER, unexpected_values INTEGER, duplicated_values INTEGER, failed_writes_present INTEGER,
    linearizable INTEGER, anomalies INTEGER, strongest_level TEXT, reordered_messages INTEGER, violations INTEGER,
    diverged_replicas INTEGER, unresponsive_nodes INTEGER, PRIMARY KEY (variant, workload)
);
CREATE TABLE measure (variant TEXT, name TEXT, value NUMERIC, PRIMARY KEY (variant, name));
CREATE TABLE contagion (variant TEXT NOT NULL, fault INTEGER NOT NULL, node TEXT NOT NULL, sign TEXT NOT NULL, time_s REAL NOT NULL);
CREATE TABLE node (variant TEXT, node TEXT, node_group TEXT, site TEXT, address TEXT, PRIMARY KEY (variant, node));
CREATE TABLE operation (
    id INTEGER PRIMARY KEY, variant TEXT NOT NULL, start_s REAL NOT NULL, sent_s REAL, latency_ms REAL NOT NULL, node TEXT,
    outcome TEXT NOT NULL, mode TEXT, action TEXT NOT NULL, key INTEGER, value INTEGER, detail TEXT, data TEXT,
    workload TEXT
);
CREATE TABLE violation (operation INTEGER PRIMARY KEY);
CREATE TABLE sample (variant TEXT NOT NULL, time_s REAL NOT NULL, node TEXT NOT NULL, sensor TEXT NOT NULL, value NUMERIC);
CREATE TABLE latest (variant TEXT, node TEXT, sensor TEXT, value NUMERIC, PRIMARY KEY (variant, node, sensor)) WITHOUT ROWID;
CREATE TABLE log (variant TEXT NOT NULL, time_s REAL NOT NULL, node TEXT NOT NULL, line TEXT NOT NULL);
CREATE TABLE fault (
    variant TEXT NOT NULL, id INTEGER NOT NULL, hit INTEGER NOT NULL, name TEXT, kind TEXT NOT NULL, node TEXT NOT NULL,
    start_s REAL NOT NULL, end_s REAL, applied INTEGER NOT NULL, evidence TEXT, undo TEXT, downtime_s REAL, recovery_s REAL,
    corrective INTEGER NOT NULL, required INTEGER NOT NULL, recovery_status TEXT, lost_writes INTEGER,
    PRIMARY KEY (variant, id, hit)
);
CREATE TABLE phase (
    variant TEXT NOT NULL, fault INTEGER NOT NULL, phase TEXT NOT NULL, start_s REAL NOT NULL, end_s REAL NOT NULL,
    operations INTEGER NOT NULL, ok INTEGER NOT NULL, p50_ms REAL, p99_ms REAL,
    wrong INTEGER NOT NULL, late INTEGER NOT NULL, lost INTEGER NOT NULL, error INTEGER NOT NULL, no_answer INTEGER NOT NULL
);
CREATE TABLE machine (
    host TEXT NOT NULL, nodes TEXT NOT NULL, cores NUMERIC, memory INTEGER, delay_ms REAL,
    clock_offset_ms REAL, clock_error_ms REAL, clock_drift_ms REAL,
    control_messages INTEGER, control_bytes INTEGER, total_bytes INTEGER, lost_s REAL, variant TEXT NOT NULL
);
CREATE TABLE disk_operation (
    node TEXT NOT NULL, operation TEXT NOT NULL, path TEXT NOT NULL, count INTEGER NOT NULL, first_s REAL NOT NULL,
    variant TEXT NOT NULL
);
CREATE TABLE note (variant TEXT NOT NULL, fails INTEGER NOT NULL, note TEXT NOT NULL, effect TEXT);
CREATE TABLE allowance (variant TEXT, measure TEXT, source TEXT NOT NULL, PRIMARY KEY (variant, measure));
CREATE TABLE undecided_expectation (variant TEXT NOT NULL, condition TEXT NOT NULL, null_columns TEXT NOT NULL);
CREATE TABLE safety_violation (
    measure TEXT NOT NULL, node TEXT, count INTEGER NOT NULL, sample TEXT NOT NULL, first_s REAL, last_s REAL, detail TEXT,
    variant TEXT NOT NULL, workload TEXT
);

CREATE VIEW about AS SELECT name, seed, duration_s, seconds, finished, vars, experiment, tool_version, variant FROM service;
CREATE VIEW measures AS SELECT name, value, variant FROM measure ORDER BY rowid;
CREATE VIEW spread AS SELECT fault, node, sign, time_s, variant FROM contagion;
CREATE VIEW hosts AS SELECT * FROM machine;
CREATE VIEW disk_operations AS SELECT * FROM disk_operation;
CREATE VIEW notes AS SELECT note, fails, variant, effect FROM note;
CREATE VIEW safety_violations AS
SELECT measure, node, count, sample, first_s, last_s, detail, source AS allowed_by, variant, workload
FROM safety_violation LEFT JOIN allowance USING (variant, measure) ORDER BY safety_violation.rowid;
CREATE VIEW operations AS
SELECT id, start_s, latency_ms, node, outcome, mode, action, key, value, detail, sent_s, variant, data, workload FROM operation;
CREATE VIEW samples AS
SELECT time_s - ifnull(origin_s, 0) AS time_s, node, sensor, value, variant FROM sample JOIN service USING (variant);
CREATE VIEW logs AS
SELECT log.rowid AS id, time_s - ifnull(origin_s, 0) AS time_s, node, line, variant FROM log JOIN service USING (variant);
CREATE VIEW events AS
SELECT time_s, node, substr(text, 1, gap - 1) AS event, substr(text, gap + 1, colon - gap - 1) AS name,
    substr(text, colon + 2) AS detail, variant
FROM (SELECT *, instr(text, ' ') AS gap, instr(text, ':') AS colon
    FROM (SELECT *, substr(line, instr(line, 'faultload-guard: ') + 17) AS text FROM logs WHERE instr(line, 'faultload-guard: ')))
WHERE gap BETWEEN 1 AND colon;
CREATE VIEW faults AS
SELECT id, kind, node, start_s, end_s, applied, evidence, downtime_s, recovery_s, name, corrective, variant,
    recovery_status, lost_writes
FROM fault;
CREATE VIEW phases AS
SELECT fault, phase, start_s, end_s, operations, ok, 1.0 * ok / nullif(operations, 0) AS availability,
    ok / nullif(end_s - start_s, 0) AS throughput, p50_ms, p99_ms, wrong, late, lost, error, no_answer, variant
FROM phase;
";

/// The tables and views of the final phase and of the checks. A row of `violation` is the id of an operation, which is
/// negative for one of the final phase. The `value` of a final read has no type, so that text stays as it was read.
const FINAL_PHASE_TABLES: &str = "
CREATE TABLE initial_register (variant TEXT NOT NULL, key INTEGER NOT NULL, value INTEGER NOT NULL, workload TEXT);
CREATE TABLE final_operation (
    id INTEGER PRIMARY KEY, sent_s REAL NOT NULL, ended_s REAL NOT NULL, node TEXT NOT NULL, outcome TEXT NOT NULL,
    action TEXT NOT NULL, key INTEGER, value INTEGER, detail TEXT, variant TEXT NOT NULL, data TEXT, workload TEXT
);
CREATE TABLE final_state (
    variant TEXT NOT NULL, replicated INTEGER, settle_s REAL NOT NULL, write_error TEXT, role_error TEXT, workload TEXT
);
CREATE TABLE final_node (
    id INTEGER PRIMARY KEY, node TEXT NOT NULL, status TEXT NOT NULL, is_target INTEGER NOT NULL,
    may_hold_data INTEGER NOT NULL, down_s REAL, read_s REAL, detail TEXT, variant TEXT NOT NULL, workload TEXT
);
CREATE TABLE final_read (node_id INTEGER NOT NULL, key INTEGER, value);
CREATE INDEX final_read_by_node ON final_read (node_id);
CREATE TABLE verification (node TEXT NOT NULL, outcome TEXT NOT NULL, ending TEXT NOT NULL, output TEXT NOT NULL, variant TEXT NOT NULL);
CREATE TABLE check_parameters (variant TEXT NOT NULL, parameters TEXT NOT NULL, workload TEXT);
CREATE TABLE anomaly (
    name TEXT NOT NULL, count INTEGER NOT NULL, forbidden INTEGER NOT NULL, explanation TEXT NOT NULL, example TEXT NOT NULL,
    variant TEXT NOT NULL, workload TEXT
);

CREATE VIEW anomalies AS SELECT * FROM anomaly ORDER BY rowid;
CREATE VIEW final_operations AS SELECT * FROM final_operation ORDER BY id DESC;
CREATE VIEW final_nodes AS
SELECT node, status, is_target, iif(read_s NOTNULL, (SELECT count(value) FROM final_read WHERE node_id = id), NULL) AS count,
    read_s, down_s, detail, variant, workload
FROM final_node;
CREATE VIEW final_reads AS SELECT node, key, value, read_s, variant, workload FROM final_node JOIN final_read ON node_id = id;
CREATE VIEW verifications AS SELECT * FROM verification;
CREATE VIEW counterexample AS
SELECT id, sent_s, iif(outcome = 'ok', start_s + latency_ms / 1000, NULL) AS answered_s, node, action, key, value, outcome, variant,
    data ->> 'from' AS expected, workload
FROM violation JOIN operation ON id = violation.operation
UNION ALL SELECT id, sent_s, iif(outcome = 'ok', ended_s, NULL), node, action, key, value, outcome, variant, data ->> 'from', workload
FROM violation JOIN final_operation ON id = violation.operation;
";

/// Builds the `summary` view, with a column for each of the user's own measures, and the `workloads` view.
fn summary_views(measures: &[&str]) -> String {
    let measure_column = |name| {
        format!(
            "(SELECT value FROM measure AS m WHERE m.variant = counted.variant AND m.name = '{name}') AS \"{name}\", "
        )
    };
    let measures: String = measures.iter().map(measure_column).collect();
    let outcomes = OperationOutcome::ALL.map(OperationOutcome::name);
    let names = outcomes.join(", ");
    let counts = outcomes.map(|name| format!("count(id) FILTER (WHERE outcome = '{name}') AS {name}")).join(", ");
    let shares = outcomes.map(|name| proportion_columns(name, "_rate", name, "operations")).join(", ");
    let modes = [OperationFailureMode::Late, OperationFailureMode::Error, OperationFailureMode::NoAnswer]
        .map(OperationFailureMode::name);
    let modes = modes.map(|mode| format!("count(id) FILTER (WHERE mode = '{mode}') AS {mode}")).join(", ");
    let availability = proportion_columns("availability", "", "ok", "operations");
    let of_faults = "FROM fault WHERE fault.variant = counted.variant AND applied AND NOT corrective";
    format!(
        "CREATE VIEW summary AS
        SELECT operations, {names}, {availability}, ok / nullif(seconds, 0) AS throughput, p50_ms, p90_ms, p99_ms, max_ms,
            lost_writes, linearizable, violations, (SELECT max(downtime_s) {of_faults}) AS downtime_s,
            recovery_s,
            (SELECT count(DISTINCT id) {of_faults}) AS faults, late, error, no_answer, unsent, kept_up, {measures}{shares}, variant,
            unexpected_values, duplicated_values, failed_writes_present, diverged_replicas, unresponsive_nodes, verified,
            verdict, recovery_status, recovery_min_s, anomalies, reordered_messages, strongest_level
        FROM (SELECT service.*, count(id) AS operations, {counts}, {modes}
            FROM service LEFT JOIN operation USING (variant) GROUP BY variant) AS counted;
        CREATE VIEW workloads AS
        SELECT workload, kind, operations, {names}, {availability}, ok / nullif(seconds, 0) AS throughput,
            p50_ms, p90_ms, p99_ms, max_ms, downtime_s, recovery_s, lost_writes, unexpected_values, duplicated_values,
            failed_writes_present, linearizable, anomalies, strongest_level, reordered_messages, violations, diverged_replicas,
            unresponsive_nodes, late, error, no_answer, unsent, kept_up, {shares}, variant
        FROM (SELECT named_workload.*, seconds, count(id) AS operations, {counts}, {modes}
            FROM named_workload JOIN service USING (variant) LEFT JOIN operation USING (variant, workload)
            GROUP BY named_workload.rowid);"
    )
}

/// Builds the `nodes` view, with a column for the latest value of each built-in sensor and each of the user's.
fn nodes_view(sensors: &[&str]) -> String {
    let sensor_column = |sensor| {
        format!(
            "(SELECT value FROM latest AS l WHERE (l.variant, l.node, l.sensor) = (n.variant, n.node, '{sensor}')) AS \"{sensor}\""
        )
    };
    let columns = BUILT_IN_SENSORS.iter().chain(sensors).map(sensor_column).collect::<Vec<_>>().join(", ");
    format!("CREATE VIEW nodes AS SELECT node, node_group, {columns}, site, address, variant FROM node AS n;")
}

/// Makes an empty database into a service experiment's results file. The names of the user's `sensors` and
/// `measures` become columns, and must be plain identifiers.
pub fn create(connection: &Connection, sensors: &[&str], measures: &[&str]) -> Result<()> {
    sqlite::write_header(connection)?;
    let views = summary_views(measures) + &nodes_view(sensors);
    connection.execute_batch(&[TABLES, FINAL_PHASE_TABLES, &views, provenance::CREATE_IF_MISSING].concat())
}
