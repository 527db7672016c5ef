//! The tables and views of a campaign in format 1, and what those of a service experiment share with them.

use crate::InjectionOutcome;
use crate::statistics::wilson_interval_sql;
use rusqlite::functions::FunctionFlags;
use rusqlite::{Connection, Result};

/// "FLTL", which marks the file as ours.
pub const APPLICATION_ID: i32 = 0x464c_544c;
pub const VERSION: i32 = 1;

const TABLES: &str = "
CREATE TABLE campaign (
    variant TEXT PRIMARY KEY DEFAULT 'default',
    command TEXT NOT NULL, seed TEXT NOT NULL, planned INTEGER NOT NULL, instructions INTEGER,
    shortcuts INTEGER NOT NULL, repeatable INTEGER NOT NULL, notes TEXT NOT NULL, tool_version TEXT NOT NULL,
    ids_before INTEGER NOT NULL, seconds REAL NOT NULL DEFAULT 0,
    run_length INTEGER, golden_s REAL, golden_memory INTEGER, full_latency INTEGER
);
-- Apart, since it can be large and the campaign's row is written again at every commit.
CREATE TABLE recipe (variant TEXT PRIMARY KEY DEFAULT 'default', recipe TEXT NOT NULL);
CREATE TABLE injection (
    id INTEGER PRIMARY KEY, variant TEXT NOT NULL DEFAULT 'default',
    model TEXT NOT NULL, fault TEXT NOT NULL, instruction INTEGER,
    object TEXT, address TEXT, function TEXT, file TEXT, line INTEGER,
    outcome TEXT NOT NULL, leaked INTEGER NOT NULL, damaged INTEGER NOT NULL, latency INTEGER,
    ending TEXT, stderr TEXT, route TEXT NOT NULL,
    kind TEXT, odc TEXT, call TEXT, path TEXT, backtrace TEXT, difference TEXT, no_effect INTEGER NOT NULL,
    level NUMERIC, mechanism TEXT
);
CREATE VIEW injections AS
SELECT id, model, fault, instruction, function, file, line, outcome, leaked, damaged, latency,
    kind, odc, call, path, backtrace, object, address, ending, difference, stderr, no_effect, level, mechanism, variant
FROM injection;
CREATE VIEW borderlines AS
SELECT resource, (SELECT min(level) FROM injection WHERE (variant, kind, outcome) = (v, resource, 'correct')
    AND level > ifnull(fails_at, -1)) AS works_at, fails_at, outcome, ending, id, v AS variant
FROM (SELECT variant AS v, kind AS resource, max(iif(outcome = 'correct', NULL, level)) AS fails_at, outcome, ending, id
    FROM injection WHERE level NOTNULL GROUP BY variant, kind);
CREATE VIEW findings AS
SELECT min(id) AS id, count(*) AS faults, outcome, damaged, model, call, path, group_concat(DISTINCT kind) AS kinds,
    function, file, line, backtrace, fault, ending, difference, variant
FROM injection
WHERE call NOTNULL AND (outcome IN ('silent', 'crash', 'hang') OR damaged)
GROUP BY variant, model, call, backtrace, outcome, damaged;
CREATE VIEW about AS
SELECT command, seed, planned, shortcuts, notes, tool_version, seconds, run_length, golden_s, golden_memory, full_latency,
    variant
FROM campaign;
CREATE VIEW routes AS
SELECT route, count(*) AS faults, variant FROM injection GROUP BY variant, route;
";

/// Columns for the share that `hits` are of `total`, with its interval.
pub fn proportion_columns(name: &str, suffix: &str, hits: &str, total: &str) -> String {
    let [low, high] = wilson_interval_sql(hits, total);
    format!("1.0 * ({hits}) / nullif({total}, 0) AS {name}{suffix}, {low} AS {name}_low, {high} AS {name}_high")
}

fn summary_view() -> String {
    const INJECTED: &str = "faults - not_injected";
    let outcomes = InjectionOutcome::ALL.map(|outcome| (outcome.name(), format!("outcome = '{}'", outcome.name())));
    let counted = [&outcomes[..], &["leaked", "damaged"].map(|mark| (mark, mark.to_owned()))].concat();
    let list = |column: &dyn Fn(&str, &str) -> String| {
        counted.iter().map(|(name, condition)| column(name, condition)).collect::<Vec<_>>().join(",\n")
    };
    let counts = list(&|name, condition| format!("count(id) FILTER (WHERE {condition}) AS {name}"));
    let names = list(&|name, _| name.to_owned());
    let shares = list(&|name, _| {
        proportion_columns(name, "_rate", name, if name == "not_injected" { "faults" } else { INJECTED })
    });
    let fail_silent = proportion_columns("fail_silent", "", &format!("{INJECTED} - silent - leaked"), INJECTED);
    format!(
        "CREATE VIEW summary AS
        SELECT faults, {names}, no_effect, {fail_silent}, instructions, repeatable, {shares}, variant
        FROM (SELECT variant, instructions, repeatable, count(id) AS faults, {counts},
                count(id) FILTER (WHERE no_effect) AS no_effect
            FROM campaign LEFT JOIN injection USING (variant) GROUP BY variant);"
    )
}

/// The bundled SQLite is built without the mathematical functions that other clients have.
pub fn add_functions(connection: &Connection) -> Result<()> {
    // Otherwise a mistyped "column" is taken for a text.
    connection.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    let flags = FunctionFlags::SQLITE_DETERMINISTIC | FunctionFlags::SQLITE_INNOCUOUS;
    connection.create_scalar_function("sqrt", 1, flags, |call| Ok(call.get::<Option<f64>>(0)?.map(f64::sqrt)))
}

pub fn write_header_pragmas(connection: &Connection) -> Result<()> {
    connection.execute_batch(&format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};"))
}

pub fn create(connection: &Connection) -> Result<()> {
    write_header_pragmas(connection)?;
    connection.execute_batch(&[TABLES, &summary_view()].concat())
}

pub fn open_in_memory() -> Result<Connection> {
    let connection = Connection::open_in_memory()?;
    add_functions(&connection).map(|()| connection)
}
