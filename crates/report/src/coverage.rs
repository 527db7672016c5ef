//! Which mechanism caught each error, and how soon.

use crate::humanize::{escape_control, format_count, format_percent};
use crate::tables::align_columns;
use anyhow::Result;
use results::{QueryResult, ResultsFile};

const MAX_MECHANISMS: usize = 20;
/// What caught a fault, or NULL if nothing did.
pub const MECHANISM_SQL: &str =
    "ifnull(mechanism, CASE outcome WHEN 'crash' THEN 'hardware' WHEN 'detected' THEN 'other exit' END)";

/// Only for a program with a guard, or whose latencies were asked for: the other sections say all about the rest.
pub fn coverage_text(file: &ResultsFile, summary: &QueryResult) -> Result<String> {
    let known = file.query("SELECT count(mechanism) AS reports, max(latency) AS longest FROM injections")?;
    let is_full = summary.number(0, "full_latency") == Some(1.0);
    if known.number(0, "reports") == Some(0.0) && !is_full {
        return Ok(String::new());
    }
    let longest = known.number(0, "longest").unwrap_or(0.0);
    let limits = [1e1, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9];
    let limits = &limits[..limits.iter().position(|&limit| limit >= longest).map_or(limits.len(), |last| last + 1)];
    let limits = if summary.number(0, "instructions").is_some() { limits } else { &[] };
    let within: String = limits.iter().map(|limit| format!(r#", total(latency <= {limit}) AS "{limit}""#)).collect();
    let table = file.query(&format!(
        "SELECT {MECHANISM_SQL} AS name, count(*) AS faults,
            total(outcome = 'correct') AS masked, total(leaked) AS leaked {within}
        FROM injections WHERE name NOTNULL
        GROUP BY name ORDER BY faults DESC, name LIMIT {MAX_MECHANISMS}"
    ))?;
    let injected = summary.number(0, "faults").unwrap_or(0.0) - summary.number(0, "not_injected").unwrap_or(0.0);
    let line = |row| {
        let number = |column: &str| table.number(row, column).unwrap_or(0.0);
        let name = format!("  {}", escape_control(table.text(row, "name").unwrap_or_default()));
        let start =
            [name, format_count(number("faults")), format_count(number("masked")), format_count(number("leaked"))];
        let shares = limits.iter().map(f64::to_string).chain(["faults".into()]);
        start.into_iter().chain(shares.map(|column| format_percent(number(&column) / injected))).collect()
    };
    let header = ["", "faults", "masked", "leaked"].map(String::from).into_iter();
    let header = header.chain(limits.iter().map(|&limit| format_count(limit))).chain(["in all".into()]).collect();
    let rows: Vec<_> = [header].into_iter().chain((0..table.rows.len()).map(line)).collect();
    let title = if limits.is_empty() { "" } else { " within so many instructions" };
    let title = format!("Detections by mechanism, and the share of all faults that each caught{title}\n");
    Ok(if table.rows.is_empty() { String::new() } else { title + &align_columns(&rows, |column| column > 0) })
}

pub fn detections_query() -> String {
    format!(
        "SELECT name, count(*) AS reports, group_concat(DISTINCT node) AS nodes FROM events WHERE event = 'detected'
        GROUP BY name ORDER BY reports DESC, name LIMIT {MAX_MECHANISMS}"
    )
}

/// Those that the nodes of a service experiment have reported.
pub fn detections_text(file: &ResultsFile) -> Result<String> {
    let table = file.query(&detections_query())?;
    let line = |row| {
        let text = |column| escape_control(table.text(row, column).unwrap_or_default());
        let reports = format_count(table.number(row, "reports").unwrap_or(0.0));
        vec![format!("  {reports}"), format!("{} on {}", text("name"), text("nodes").replace(',', ", "))]
    };
    let rows: Vec<_> = (0..table.rows.len()).map(line).collect();
    Ok(if rows.is_empty() {
        String::new()
    } else {
        format!("Detections by mechanism\n{}", align_columns(&rows, |column| column == 0))
    })
}
