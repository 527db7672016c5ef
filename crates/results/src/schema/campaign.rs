//! The tables and views of a fault-injection campaign.

use super::{findings, provenance};
use crate::record::campaign::InjectionOutcome;
use crate::sqlite;
use crate::statistics::proportion_columns;
use rusqlite::{Connection, Result};

const TABLES: &str = "
CREATE TABLE campaign (
    variant TEXT PRIMARY KEY DEFAULT 'default',
    command TEXT NOT NULL, seed TEXT NOT NULL, planned INTEGER NOT NULL, instructions INTEGER,
    shortcuts INTEGER NOT NULL, repeatable INTEGER NOT NULL, notes TEXT NOT NULL, tool_version TEXT NOT NULL,
    ids_before INTEGER NOT NULL, seconds REAL NOT NULL DEFAULT 0,
    run_length INTEGER, golden_s REAL, golden_memory INTEGER, full_latency INTEGER
);
-- The manifest has its own table, since it can be large and the campaign's row is rewritten at every commit.
CREATE TABLE recipe (variant TEXT PRIMARY KEY DEFAULT 'default', recipe TEXT NOT NULL);
CREATE TABLE injection (
    id INTEGER PRIMARY KEY, variant TEXT NOT NULL DEFAULT 'default',
    model TEXT NOT NULL, fault TEXT NOT NULL, instruction INTEGER,
    object TEXT, address TEXT, function TEXT, file TEXT, line INTEGER,
    outcome TEXT NOT NULL, leaked INTEGER NOT NULL, damaged INTEGER NOT NULL, latency INTEGER,
    ending TEXT, stderr TEXT, route TEXT NOT NULL,
    kind TEXT, odc TEXT, call TEXT, path TEXT, backtrace TEXT, difference TEXT, no_effect INTEGER NOT NULL,
    level NUMERIC, mechanism TEXT,
    register TEXT, bit INTEGER, memory_address TEXT, variable TEXT, opcode TEXT, thread INTEGER,
    signal TEXT, exit_status INTEGER, region TEXT, variable_offset INTEGER, time_s REAL, cause TEXT, denied TEXT,
    level_text TEXT,
    site TEXT, severity TEXT, spreads INTEGER, lost_file TEXT,
    absolute_error REAL, relative_error REAL, wrong_numbers INTEGER,
    file_systems TEXT, calls TEXT, process INTEGER, program TEXT, interleaving TEXT
);
CREATE VIEW injections AS
SELECT id, model, fault, instruction, function, file, line, outcome, leaked, damaged, latency,
    kind, odc, call, path, backtrace, object, address, ending, difference, stderr, no_effect, level, mechanism, variant,
    register, bit, memory_address, variable, opcode, thread, signal, exit_status,
    region, variable_offset, time_s, cause, denied, level_text,
    site, severity, absolute_error, relative_error, wrong_numbers, file_systems, calls, process, program
FROM injection;
CREATE VIEW borderlines AS
SELECT resource, (SELECT min(level) FROM injection WHERE (variant, kind, outcome) = (v, resource, 'correct')
    AND level > ifnull(fails_at, -1)) AS works_at, fails_at, outcome, ending, id, v AS variant
FROM (SELECT variant AS v, kind AS resource, max(iif(outcome = 'correct', NULL, level)) AS fails_at, outcome, ending, id
    FROM injection WHERE level NOTNULL GROUP BY variant, kind);
CREATE VIEW about AS
SELECT command, seed, planned, shortcuts, notes, tool_version, seconds, run_length, golden_s, golden_memory, full_latency,
    variant
FROM campaign;
CREATE VIEW routes AS
SELECT route, count(*) AS faults, variant FROM injection GROUP BY variant, route;
";

/// Builds the `summary` view, which has the count, share and confidence interval of each outcome and mark.
fn summary_view() -> String {
    const INJECTED: &str = "faults - not_injected";
    let outcomes = InjectionOutcome::ALL.map(|outcome| (outcome.name(), format!("outcome = '{}'", outcome.name())));
    let marks = ["leaked", "damaged"].map(|mark| (mark, mark.to_owned()));
    let mut names = Vec::new();
    let mut counts = Vec::new();
    let mut shares = Vec::new();
    for (name, condition) in outcomes.into_iter().chain(marks) {
        let total = if name == InjectionOutcome::NotInjected.name() { "faults" } else { INJECTED };
        names.push(name.to_owned());
        counts.push(format!("count(id) FILTER (WHERE {condition}) AS {name}"));
        shares.push(proportion_columns(name, "_rate", name, total));
    }
    let [names, counts, shares] = [names, counts, shares].map(|columns| columns.join(",\n"));
    let fail_silent = proportion_columns("fail_silent", "", &format!("{INJECTED} - silent - leaked"), INJECTED);
    let (severities, finding_counts) = (findings::SEVERITY_COLUMNS, findings::counts());
    let unrated = format!("count(id) FILTER (WHERE {})", findings::IS_UNRATED);
    format!(
        "CREATE VIEW summary AS
        SELECT faults, {names}, no_effect, {fail_silent}, instructions, repeatable, {shares}, variant,
            {severities}
        FROM (SELECT variant, instructions, repeatable, count(id) AS faults, {counts},
                count(id) FILTER (WHERE no_effect) AS no_effect, {unrated} AS unrated
            FROM campaign LEFT JOIN injection USING (variant) GROUP BY variant)
        LEFT JOIN ({finding_counts}) USING (variant);"
    )
}

/// Makes an empty database into a campaign's results file.
pub fn create(connection: &Connection) -> Result<()> {
    sqlite::write_header(connection)?;
    connection.execute_batch(&[TABLES, &findings::view(), &summary_view(), provenance::CREATE_IF_MISSING].concat())
}
