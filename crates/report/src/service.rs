//! The summary of a service experiment, for the variant in focus.

use crate::digest::NamedRow;
use crate::humanize::{escape_control, format_count, format_percent};
use crate::tables::align_columns;
use anyhow::Result;
use results::{QueryResult, ResultsFile};

/// More firings than this are left to `query`.
const MAX_FAULTS: usize = 12;

pub fn service_text(file: &ResultsFile) -> Result<String> {
    let summary = file.query("SELECT * FROM summary JOIN about USING (variant)")?;
    let sections = [
        overall(file, &summary)?,
        faults(file)?,
        crate::coverage::detections_text(file)?,
        counterexample(file)?,
        notes(file)?,
    ];
    Ok(sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n"))
}

pub(crate) fn format_milliseconds(time: Option<f64>) -> String {
    time.map_or("-".into(), |time| format!("{time:.*} ms", if time < 10.0 { 2 } else { usize::from(time < 100.0) }))
}

fn overall(file: &ResultsFile, summary: &QueryResult) -> Result<String> {
    let (number, text) = (
        |column| summary.number(0, column).unwrap_or(0.0),
        |column| escape_control(summary.text(0, column).unwrap_or_default()),
    );
    let variant = if file.variant() == results::DEFAULT_VARIANT {
        String::new()
    } else {
        format!(", variant {}", text("variant"))
    };
    let nodes = file.query("SELECT count(*) AS nodes FROM nodes")?.number(0, "nodes").unwrap_or(0.0);
    let cut = if number("finished") == 0.0 {
        format!(" of {:.1} s; unfinished", number("duration_s"))
    } else {
        String::new()
    };
    let plural = if nodes == 1.0 { "" } else { "s" };
    let heading = format!(
        "{}{variant}: {nodes} node{plural}, seed {}, {:.1} s{cut}\n",
        text("name"),
        text("seed"),
        number("seconds")
    );
    if number("operations") == 0.0 {
        return Ok(heading);
    }
    let counts = |columns: &[&str]| {
        columns
            .iter()
            .map(|name| format!("{} {}", format_count(summary.number(0, name).unwrap_or(0.0)), name.replace('_', " ")))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let latencies = ["p50", "p90", "p99", "max"]
        .map(|name| format!("{name} {}", format_milliseconds(summary.number(0, &format!("{name}_ms")))));
    let [share, low, high] =
        ["availability", "availability_low", "availability_high"].map(|column| format_percent(number(column)));
    let mut rows = vec![
        (
            "operations",
            format!("{}: {}", format_count(number("operations")), counts(&["ok", "failed", "wrong", "unknown"])),
        ),
        ("availability", format!("{share} ({low} to {high})")),
        ("throughput", format!("{} a second", format_count(number("throughput")))),
        ("latency", latencies.join(", ")),
    ];
    rows.extend(
        (number("ok") < number("operations"))
            .then(|| ("failure modes", counts(&["error", "no_answer", "late", "wrong"]))),
    );
    let commonest = file
        .query("SELECT detail FROM operations WHERE detail NOTNULL GROUP BY detail ORDER BY count(*) DESC LIMIT 1")?;
    rows.extend(commonest.text(0, "detail").map(|detail| ("commonest", escape_control(detail))));
    rows.extend(
        summary
            .number(0, "lost_writes")
            .map(|lost| ("lost writes", format!("{} that were acknowledged", format_count(lost)))),
    );
    rows.extend(
        summary.number(0, "linearizable").map(|it| ("linearizable", if it == 1.0 { "yes" } else { "NO" }.into())),
    );
    rows.extend(
        summary
            .number(0, "violations")
            .map(|rows| ("violations", format!("{} of the data's rules", format_count(rows)))),
    );
    let own = file.query("SELECT replace(name, '_', ' ') AS name, value FROM measures")?;
    let value = |row| own.number(row, "value").map_or("-".into(), crate::humanize::format_number);
    rows.extend((0..own.rows.len()).map(|row| (own.text(row, "name").unwrap_or_default(), value(row))));
    Ok(heading
        + "\n"
        + &align_columns(
            &rows.into_iter().map(|(label, text)| vec![format!("  {label}"), text]).collect::<Vec<_>>(),
            |_| false,
        ))
}

/// A row for each firing of a fault, over all the nodes that it hit.
pub(crate) const FIRINGS_SQL: &str =
    "SELECT id, kind, count(*) AS hit, group_concat(node, ', ') AS nodes, min(start_s) AS start_s, max(end_s) AS end_s,
        max(downtime_s) AS downtime_s, max(recovery_s) AS recovery_s, min(applied) AS applied, min(evidence) AS evidence,
        iif(corrective, 'Repair', 'Fault') AS role
    FROM faults GROUP BY id ORDER BY id";

pub(crate) fn format_targets(firing: &NamedRow) -> String {
    firing
        .number("hit")
        .filter(|&hit| hit > 5.0)
        .map_or(escape_control(firing.text("nodes")), |hit| format!("{hit} nodes"))
}

pub(crate) fn format_period(firing: &NamedRow) -> String {
    let start = firing.number_or_zero("start_s");
    match firing.number("end_s") {
        Some(end) if end - start < 0.05 => format!("at {start:.1} s"),
        Some(end) => format!("from {start:.1} s to {end:.1} s"),
        None => format!("from {start:.1} s on"),
    }
}

fn faults(file: &ResultsFile) -> Result<String> {
    let (firings, mut text) = (NamedRow::query_all(file, FIRINGS_SQL)?, String::new());
    for firing in firings.iter().take(MAX_FAULTS) {
        let (number, cell) = (|column| firing.number(column), |column| escape_control(firing.text(column)));
        let (id, nodes, time) = (firing.number_or_zero("id"), format_targets(firing), format_period(firing));
        let applied = if number("applied") == Some(0.0) { ", NOT APPLIED" } else { "" };
        text += &format!("{} {id}: {} of {nodes} {time}{applied} ({})\n", cell("role"), cell("kind"), cell("evidence"));
        if let Some(downtime) = number("downtime_s") {
            let recovery = number("recovery_s").map_or("no recovery".into(), |time| format!("recovery {time:.2} s"));
            let spread = file.query(&format!(
                "SELECT group_concat(node || ' (' || sign || ')', ', ') AS nodes FROM spread WHERE fault = {id}"
            ))?;
            let spread = spread
                .text(0, "nodes")
                .map(|nodes| format!("; it spread to {}", escape_control(nodes)))
                .unwrap_or_default();
            text += &format!("  downtime {downtime:.2} s, {recovery}{spread}\n{}", phases(file, id)?);
        }
    }
    let more = firings.len().saturating_sub(MAX_FAULTS);
    Ok(if more > 0 { format!("{text}{more} more are in the views faults and phases.\n") } else { text })
}

fn phases(file: &ResultsFile, fault: f64) -> Result<String> {
    let table =
        file.query(&format!("SELECT * FROM phases WHERE fault = {fault} AND operations > 0 ORDER BY start_s"))?;
    let line = |row| {
        let number = |column| table.number(row, column);
        let [throughput, availability] = ["throughput", "availability"].map(|column| number(column).unwrap_or(0.0));
        let name = format!("  {}", table.text(row, "phase").unwrap_or_default());
        vec![
            name,
            format_percent(availability),
            format_count(throughput),
            format_milliseconds(number("p50_ms")),
            format_milliseconds(number("p99_ms")),
        ]
    };
    let header = ["", "availability", "ok a second", "p50", "p99"].map(String::from).into();
    Ok(align_columns(&[header].into_iter().chain((0..table.rows.len()).map(line)).collect::<Vec<_>>(), |column| {
        column > 0
    }))
}

/// A row of `counterexample` as its node, what it did, and when it was sent and answered.
pub(crate) fn counterexample_cells(operation: &NamedRow) -> [String; 4] {
    let time = |column| operation.number(column).map_or("no answer".into(), |time| format!("{time:.4} s"));
    let value = operation.number("value").map_or("nothing".into(), |value| value.to_string());
    let what = if operation.text("action") == "read" { format!("read gave {value}") } else { format!("write {value}") };
    [escape_control(operation.text("node")), what, time("sent_s"), time("answered_s")]
}

fn counterexample(file: &ResultsFile) -> Result<String> {
    let operations = NamedRow::query_all(file, "SELECT * FROM counterexample ORDER BY sent_s")?;
    let line = |[node, what, sent, answered]: [String; 4]| vec![format!("  {sent}"), "to".into(), answered, node, what];
    let rows: Vec<_> = operations.iter().map(counterexample_cells).map(line).collect();
    let title = |key| {
        format!(
            "No order of these operations on register {key} explains them:\n{}",
            align_columns(&rows, |column| column < 3)
        )
    };
    Ok(operations.first().map(|first| title(first.number_or_zero("key"))).unwrap_or_default())
}

fn notes(file: &ResultsFile) -> Result<String> {
    let table = file.query("SELECT note FROM notes WHERE NOT fails")?;
    let line = |row| {
        format!(
            "Note: {}\n",
            table.text(row, "note").unwrap_or_default().lines().map(escape_control).collect::<Vec<_>>().join("\n")
        )
    };
    Ok((0..table.rows.len().min(20)).map(line).collect())
}
