//! The terminal summary of one run of a service experiment.

use crate::report_tables::ReportTable;
use crate::report_tables::anomalies::anomaly_paragraphs;
use crate::report_tables::service::{
    CounterexampleOperationText, counterexample_title, describe_operation, format_period, format_targets,
};
use crate::text_table::{align_columns, ranking, titled_table};
use anyhow::Result;
use digest::run::{RunReport, ServiceRunResults};
use digest::service_rows::{FaultFiringSummary, ServiceReportTables};
use digest::summary::{ServiceAboutRow, ServiceRunSummary};
use humanize::{
    escape_control, format_count, format_milliseconds, format_number, format_percent, pluralize, space_commas,
};
use results::ResultsFile;
use results::service::RecoveryStatus;

/// The most firings of faults that the summary describes. The user can query for the others.
const MAX_FIRINGS: usize = 12;
const MAX_NOTES: usize = 20;

/// Returns the sections of the summary in order. Those that do not apply to the run are empty.
pub fn sections(file: &ResultsFile, run: &RunReport, service: &ServiceRunResults) -> Result<Vec<String>> {
    let tables = ServiceReportTables::read(file)?;
    Ok(vec![
        heading(run, &service.settings, &tables),
        workload_figures(&service.summary, &tables),
        workloads(&tables),
        faults(&service.firings, &tables),
        detections(&tables),
        counterexample(&tables),
        anomaly_paragraphs(&tables.anomalies).join("\n"),
        notes(run),
    ])
}

fn heading(run: &RunReport, settings: &ServiceAboutRow, tables: &ServiceReportTables) -> String {
    let mut heading = escape_control(&settings.name);
    if run.common.variant != results::DEFAULT_VARIANT {
        heading += &format!(", variant {}", escape_control(&run.common.variant));
    }
    let nodes = tables.node_count;
    let plural = if nodes == 1.0 { "" } else { "s" };
    heading +=
        &format!(": {nodes} node{plural}, seed {}, {:.1} s", escape_control(&run.common.seed), run.common.seconds);
    if !run.verdict.is_finished() {
        heading += &format!(" of {:.1} s; unfinished", settings.duration_s);
    }
    heading + "\n"
}

fn workload_figures(summary: &ServiceRunSummary, tables: &ServiceReportTables) -> String {
    let Some(availability) = summary.availability() else { return String::new() };
    let list =
        |counts: [(f64, &str); 4]| counts.map(|(count, name)| format!("{} {name}", format_count(count))).join(", ");
    let mut rows = Vec::new();
    let mut add = |label: &str, text: String| rows.push(vec![format!("  {label}"), text]);

    let outcomes =
        [(summary.ok, "ok"), (summary.failed, "failed"), (summary.wrong, "wrong"), (summary.unknown, "unknown")];
    add("operations", format!("{}: {}", format_count(summary.operations), list(outcomes)));
    let [share, low, high] = [availability.value, availability.low, availability.high].map(format_percent);
    add("availability", format!("{share} ({low} to {high})"));
    add("throughput", format!("{} a second", format_count(summary.throughput.unwrap_or(0.0))));
    let latencies =
        [("p50", summary.p50_ms), ("p90", summary.p90_ms), ("p99", summary.p99_ms), ("max", summary.max_ms)];
    add("latency", latencies.map(|(name, time)| format!("{name} {}", format_milliseconds(time))).join(", "));
    if summary.ok < summary.operations {
        let modes = [
            (summary.error, "error"),
            (summary.no_answer, "no answer"),
            (summary.late, "late"),
            (summary.wrong, "wrong"),
        ];
        add("failure modes", list(modes));
    }
    if let Some(error) = tables.client_errors.first() {
        add("commonest", escape_control(&error.detail));
    }
    if let Some(lost_writes) = summary.lost_writes {
        add("lost writes", format!("{} that were acknowledged", format_count(lost_writes)));
    }
    if let Some(is_linearizable) = summary.linearizable {
        add("linearizable", if is_linearizable { "yes" } else { "NO" }.into());
    }
    if let Some(anomalies) = summary.anomalies {
        add("anomalies", format!("{} that the check forbids", format_count(anomalies)));
    }
    if let Some(levels) = &summary.strongest_level {
        add("strongest level", escape_control(levels));
    }
    if let Some(messages) = summary.reordered_messages {
        add("out of order", pluralize(messages, "message"));
    }
    if let Some(violations) = summary.violations {
        add("violations", format!("{} of the data's rules", format_count(violations)));
    }
    for measure in &tables.measures {
        add(&measure.name.replace('_', " "), measure.number.map_or("-".into(), format_number));
    }
    align_columns(&rows, |_| false)
}

fn workloads(tables: &ServiceReportTables) -> String {
    let ReportTable { header, rows } = crate::report_tables::service::workloads(tables);
    if rows.is_empty() {
        return String::new();
    }
    let figures = 1..header.len() - 1;
    let rows = rows.into_iter().map(|row| row.into_iter().map(|cell| cell.text).collect());
    align_columns(&[header].into_iter().chain(rows).collect::<Vec<_>>(), |column| figures.contains(&column))
}

fn faults(firings: &[FaultFiringSummary], tables: &ServiceReportTables) -> String {
    let mut text = String::new();
    for firing in firings.iter().take(MAX_FIRINGS) {
        text += &format!(
            "{} {}: {} of {} {}{} ({})\n",
            if firing.corrective { "Repair" } else { "Fault" },
            firing.id,
            escape_control(&firing.kind),
            format_targets(firing),
            format_period(firing),
            if firing.applied { "" } else { ", NOT APPLIED" },
            escape_control(&firing.evidence)
        );
        if let Some(downtime_s) = firing.downtime_s {
            let mut recovery = match (firing.recovery_s, firing.recovery_status) {
                (Some(time), _) => format!("recovery {time:.2} s"),
                (None, Some(RecoveryStatus::Never)) => "no recovery".into(),
                (None, _) => "recovery not observed before the run ended".into(),
            };
            if let Some(lost_writes) = firing.lost_writes.filter(|&count| count > 0.0) {
                recovery += &format!(", {}", pluralize(lost_writes, "lost write"));
            }
            text += &format!("  downtime {downtime_s:.2} s, {recovery}{}\n", spread_clause(firing, tables));
            text += &phases(firing, tables);
        }
    }
    if let omitted @ 1.. = firings.len().saturating_sub(MAX_FIRINGS) {
        text += &format!("{omitted} more are in the views faults and phases.\n");
    }
    text
}

fn spread_clause(firing: &FaultFiringSummary, tables: &ServiceReportTables) -> String {
    let affected = tables.spread.iter().filter(|spread| spread.fault == firing.id);
    let nodes: Vec<_> = affected.map(|spread| format!("{} ({})", spread.node, spread.sign)).collect();
    if nodes.is_empty() { String::new() } else { format!("; it spread to {}", escape_control(&nodes.join(", "))) }
}

fn phases(firing: &FaultFiringSummary, tables: &ServiceReportTables) -> String {
    let mut rows = vec![["", "availability", "ok a second", "p50", "p99"].map(String::from).into()];
    for phase in tables.phases_of(firing.id) {
        rows.push(vec![
            format!("  {}", phase.phase),
            format_percent(phase.availability),
            format_count(phase.throughput),
            format_milliseconds(phase.p50_ms),
            format_milliseconds(phase.p99_ms),
        ]);
    }
    align_columns(&rows, |column| column > 0)
}

fn detections(tables: &ServiceReportTables) -> String {
    let checks = tables.detections.iter();
    let entries =
        checks.map(|check| (check.reports as f64, format!("{} on {}", check.name, space_commas(&check.nodes))));
    ranking("Detections by mechanism", entries)
}

fn counterexample(tables: &ServiceReportTables) -> String {
    let Some(title) = counterexample_title(tables) else { return String::new() };
    let rows = tables.counterexample.iter().map(|operation| {
        let CounterexampleOperationText { node, action, sent, answered } = describe_operation(operation);
        vec![sent, "to".into(), answered, node, action]
    });
    titled_table(&title, rows.collect(), |column| column < 3)
}

/// Lists the notes that have no bearing on the verdict. The others are among its reasons.
fn notes(run: &RunReport) -> String {
    let notes = run.notes.iter().filter(|note| note.is_caveat()).take(MAX_NOTES);
    let escaped = |text: &str| text.lines().map(escape_control).collect::<Vec<_>>().join("\n");
    notes.map(|note| format!("Note: {}\n", escaped(&note.note))).collect()
}
