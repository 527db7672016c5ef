//! The SQL that groups a campaign's faults into findings, and counts those by severity.
//!
//! A finding is the faults at one site that end in one kind of failure. It has the severity of the worst of them.

use crate::record::crash::FILE_SYSTEM_NAMES;

/// The kind of failure of a row. A crash, an ignored error, and a file that a reported error destroys are three bugs.
const FAILURE: &str = "iif(outcome IN ('crash', 'hang'), outcome, iif(damaged, 'damage', 'data'))";

/// The site of a row. A fault that is not in a call has its function, and a call in an older file has its backtrace.
const SITE: &str =
    "coalesce(site, call || ' ' || backtrace, model || ' in ' || coalesce(function, object, 'unknown code'))";

/// Whether a row did harm but has no severity, because it is a machine's or was written by an earlier version.
pub const IS_UNRATED: &str = "severity ISNULL AND (outcome IN ('silent', 'hang') OR damaged
    OR (model IN ('syscall', 'call') AND signal IN ('SIGSEGV', 'SIGBUS')))";

/// The severity of a row as a number, which is least for the worst.
const LEVEL: &str = "CASE severity WHEN 'high' THEN 0 WHEN 'medium' THEN 1 WHEN 'low' THEN 2 ELSE 3 END";

/// The columns of `summary` that count findings, computed from [`counts`]. They are NULL if any row is unrated, so that
/// no condition on them holds.
pub const SEVERITY_COLUMNS: &str = "iif(unrated, NULL, ifnull(high_findings, 0)) AS high,
    iif(unrated, NULL, ifnull(medium_findings, 0)) AS medium, iif(unrated, NULL, ifnull(low_findings, 0)) AS low";

/// Builds the common table `shared_sites`, which gives one site to all those that seem to have one cause.
///
/// Without source code, an error cannot be followed to the place that drops it. If several sites always leave exactly the
/// same wrong data, they are taken to pass their errors to one such place. Two sites may well do so by chance.
fn shared_sites() -> String {
    const MIN_SITES: u32 = 3;
    format!(
        "uniform_sites AS (
            SELECT variant, site, min(level) AS level, min(harm) AS harm FROM in_calls
            WHERE outcome = 'silent' AND line ISNULL AND NOT spreads
            GROUP BY variant, site HAVING min(harm) = max(harm) AND min(level) = max(level)
        ), common_harms AS (
            SELECT variant, level, harm, min(site) AS site FROM uniform_sites
            GROUP BY variant, level, harm HAVING count(*) >= {MIN_SITES}
        ), shared_sites AS (
            SELECT variant, 'data' AS failure, own.site AS site, min(common.site) AS shared_site
            FROM uniform_sites AS own JOIN common_harms AS common USING (variant, level)
            WHERE instr(own.harm, common.harm) = 1 GROUP BY variant, own.site
        )"
    )
}

/// Builds the common table `grouped`, which has a row for each finding.
///
/// A fault that spreads, such as a disk that stays full, may begin at a site that copes with it and then trip a bug
/// further on. A row is *established* at its site if a fault that does not spread does as much harm there. Any other
/// row counts towards an established finding that shows the same harm, and keeps its own site only if there is none.
///
/// A program that overwrites a file in place loses it whichever later call fails. The rows that lose one file therefore
/// share a site, which is that of a call on the file itself if there is one. If that call's line also spoils the file
/// without a word, the rows belong to that finding.
///
/// A finding's example is the first of its most serious rows. A corrupted parameter makes the least telling one.
fn grouped() -> String {
    const ID_RANGE: u64 = 1 << 48;
    // Among crash states, the example is one that holds on the most file systems.
    const NARROWNESS: &str =
        "31 - ifnull((SELECT length(file_systems) FROM injection AS state WHERE state.id = attributed.id), 0)";
    const FILE_AND_LINE: &str = "variant, site, path, coalesce(line, address, 0)";
    let (failure, site) = (format!("ifnull(losing_failure, {FAILURE})"), format!("ifnull(losing_site, {SITE})"));
    let shared_sites = shared_sites();
    format!(
        "WITH losses AS (
            SELECT variant, lost_file, site, path = lost_file AS is_on_file, path = lost_file AND ({FILE_AND_LINE}) IN (
                SELECT {FILE_AND_LINE} FROM injection WHERE outcome = 'silent' AND severity = 'high' AND NOT spreads
            ) AS is_also_silent
            FROM injection WHERE lost_file NOTNULL AND outcome = 'detected'
        ), lost_files AS (
            SELECT variant AS loser_variant, lost_file AS lost, iif(max(is_also_silent), 'data', NULL) AS losing_failure,
                coalesce(min(iif(is_also_silent, site, NULL)), min(iif(is_on_file, site, NULL)), min(site)) AS losing_site
            FROM losses GROUP BY variant, lost_file
        ), in_calls AS (
            SELECT id, variant, model, kind, outcome, cause, line, spreads, ifnull(difference, '') AS harm, {LEVEL} AS level,
                {failure} AS failure, {site} AS site, ifnull(site != losing_site, 0) AS is_elsewhere,
                min(iif(spreads, 4, {LEVEL})) OVER (PARTITION BY variant, {failure}, {site}) <= {LEVEL} AS established
            FROM injection LEFT JOIN lost_files ON (variant, lost_file, outcome) = (loser_variant, lost, 'detected')
            WHERE call NOTNULL AND (severity NOTNULL OR {IS_UNRATED})
        ), known AS (
            SELECT DISTINCT variant, failure, site, cause, harm, level FROM in_calls WHERE established
        ), attributed AS (
            SELECT id, variant, kind, failure, level,
                4 * (is_elsewhere OR NOT established) + 2 * (model = 'param') + (outcome != 'silent') AS preference,
                iif(established, site, ifnull((
                    SELECT min(known.site) FROM known
                    WHERE (known.variant, known.failure, known.level) = (own.variant, own.failure, own.level)
                        AND known.cause IS own.cause AND (known.harm = own.harm OR instr(own.harm, known.harm))
                ), site)) AS site
            FROM in_calls AS own
            UNION ALL
            SELECT id, variant, kind, {FAILURE}, {LEVEL}, 0, {SITE} FROM injection WHERE call ISNULL AND severity NOTNULL
        ), {shared_sites}, grouped AS (
            SELECT variant AS group_variant, failure, ifnull(shared_site, site) AS group_site,
                min(level) AS level, count(*) AS faults,
                min((32 * (8 * level + preference) + {NARROWNESS}) * {ID_RANGE} + id) % {ID_RANGE} AS example, group_concat(DISTINCT kind) AS kinds
            FROM attributed LEFT JOIN shared_sites USING (variant, failure, site) GROUP BY variant, failure, group_site
        )"
    )
}

/// Builds the query that counts each variant's findings by severity.
pub fn counts() -> String {
    format!(
        "{} SELECT group_variant AS variant, sum(level = 0) AS high_findings, sum(level = 1) AS medium_findings,
            sum(level = 2) AS low_findings
        FROM grouped GROUP BY group_variant",
        grouped()
    )
}

/// Builds the expression that lists the file systems on which any state of a finding of `power-loss` can occur.
fn file_systems() -> String {
    let names = FILE_SYSTEM_NAMES.map(|name| format!("('{name}')")).join(", ");
    format!(
        "iif(file_systems ISNULL, NULL, (SELECT group_concat(column1, ', ') FROM (VALUES {names}) WHERE EXISTS (
            SELECT 1 FROM injection WHERE severity NOTNULL AND instr(file_systems, column1)
                AND (variant, {FAILURE}, {SITE}) = (group_variant, failure, group_site)
        )))"
    )
}

/// Builds the `findings` view.
pub fn view() -> String {
    format!(
        "CREATE VIEW findings AS {}
        SELECT id, faults, outcome, damaged, model, call, path, kinds,
            ifnull(json_extract(interleaving, '$.function'), function) AS function, ifnull(json_extract(interleaving, '$.file'), file) AS file,
            ifnull(json_extract(interleaving, '$.line'), line) AS line, backtrace, fault, ending,
            difference, variant, severity, failure,
            group_site || iif(failure = 'data' AND call ISNULL, ifnull(' in ' || json_extract(interleaving, '$.function'), ''), '') AS site,
            stderr, cause, object, address,
            {} AS file_systems, interleaving
        FROM grouped JOIN injection ON id = example;",
        grouped(),
        file_systems()
    )
}
