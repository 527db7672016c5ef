//! The SQL that groups a campaign's faults into findings, and counts those by severity.
//!
//! A finding is the faults at one site that end in one kind of failure. It has the severity of the worst of them.

/// The kind of failure of a row. A crash and lost data at one site are two bugs.
const FAILURE: &str = "iif(outcome IN ('crash', 'hang'), outcome, 'data')";

/// The site of a row. A fault that is not in a call has its function, and a call in an older file has its backtrace.
const SITE: &str =
    "coalesce(site, call || ' ' || backtrace, model || ' in ' || coalesce(function, object, 'unknown code'))";

/// Whether a row did harm but has no severity, because it is a machine's or was written by an earlier version.
const IS_UNRATED: &str = "severity ISNULL AND (outcome IN ('silent', 'hang') OR damaged
    OR (model IN ('syscall', 'call') AND signal IN ('SIGSEGV', 'SIGBUS')))";

/// The columns of `summary` that count findings, computed from [`counts`]. They are NULL if any row is unrated, so that
/// no condition on them holds.
pub const SEVERITY_COLUMNS: &str = "iif(unrated, NULL, up_to_high) AS high,
    iif(unrated, NULL, up_to_medium - up_to_high) AS medium, iif(unrated, NULL, up_to_low - up_to_medium) AS low";

/// Builds the aggregates over `injection` that count the findings of at least each severity, in the summary's one pass.
pub fn counts() -> String {
    let findings = format!("count(DISTINCT {FAILURE} || {SITE})");
    format!(
        "{findings} FILTER (WHERE severity = 'high') AS up_to_high,
        {findings} FILTER (WHERE severity IN ('high', 'medium')) AS up_to_medium,
        {findings} FILTER (WHERE severity NOTNULL) AS up_to_low,
        count(id) FILTER (WHERE {IS_UNRATED}) AS unrated"
    )
}

/// Builds the `findings` view. SQLite takes the columns that are not aggregated from the row that `min` selects, which
/// is the first among the most serious. A corrupted parameter makes the least telling example.
pub fn view() -> String {
    const ID_RANGE: u64 = 1 << 48;
    let rank = "CASE severity WHEN 'high' THEN 0 WHEN 'medium' THEN 4 ELSE 8 END
        + 2 * (model = 'param') + (outcome != 'silent')";
    format!(
        "CREATE VIEW findings AS
        SELECT min(({rank}) * {ID_RANGE} + id) % {ID_RANGE} AS id, count(*) AS faults, outcome, damaged, model, call, path,
            group_concat(DISTINCT kind) AS kinds, function, file, line, backtrace, fault, ending, difference, variant,
            severity, {FAILURE} AS failure, {SITE} AS site, stderr, cause, object, address
        FROM injection
        WHERE severity NOTNULL OR (call NOTNULL AND {IS_UNRATED})
        GROUP BY variant, {FAILURE}, {SITE};"
    )
}
