//! The description of one injection that `faultload replay` prints.

use crate::report_tables::{crash, interleaving};
use crate::text_table::align_columns;
use digest::outcome_counts::outcome_with_marks;
use humanize::{escape_control, format_count};
use results::{FindingSeverity, InjectionOutcome, ReplayResult};
use std::fs;

const MAX_DIFFERENCES: usize = 20;

/// The rows of a two-column table of labels and values.
#[derive(Default)]
struct LabelValueTable(Vec<Vec<String>>);

impl LabelValueTable {
    /// Adds a row for each line, if there are any. Only the first row gets the label.
    fn add(&mut self, label: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) {
        for (index, line) in lines.into_iter().enumerate() {
            self.0.push(vec![if index == 0 { label } else { "" }.into(), escape_control(line.as_ref())]);
        }
    }
}

/// Returns one line of a source file, or `None` if it cannot be read: the replay is complete without it.
fn read_source_line(path: &str, number: u32) -> Option<String> {
    if !fs::metadata(path).ok()?.is_file() {
        return None;
    }
    let source = fs::read(path).ok()?;
    let index = (number as usize).checked_sub(1)?;
    Some(String::from_utf8_lossy(&source).lines().nth(index)?.trim().replace('\t', " "))
}

/// Describes a replayed injection in full: the fault, its place, its outcome, and how the run left the golden run.
pub fn describe_injection(replayed: &ReplayResult) -> String {
    let ReplayResult { row, instructions_after, spread, differences, state_directory } = replayed;
    let mut lines = LabelValueTable::default();
    lines.add("fault", [format!("{} ({}): {}", row.id, row.model, row.fault)]);
    lines.add("instruction", row.instruction.map(|number| format_count(number as f64)));
    if let (Some(thread @ 2..), Some(process), Some(program)) = (row.thread, row.process, &row.program) {
        lines.add("thread", [format!("{thread}, of process {process} ({program})")]);
    }
    if let Some(address) = row.address {
        let place = format!("{address:#x} of {}", row.object.as_deref().unwrap_or("generated code"));
        match &row.function {
            Some(function) => lines.add("in", [format!("{function}, at {place}")]),
            None => lines.add("in", [place]),
        }
    }
    if let (Some(file), Some(line)) = (&row.file, row.line) {
        lines.add("source", [format!("{file}:{line}")].into_iter().chain(read_source_line(file, line)));
    }
    lines.add("backtrace", row.backtrace.iter().flat_map(|text| text.lines()));
    let no_effect = if row.no_effect { ", as it changed nothing" } else { "" };
    lines.add("outcome", [outcome_with_marks(row.outcome, row.leaked, row.damaged) + no_effect]);
    lines.add("severity", row.severity.map(FindingSeverity::name));
    lines.add("file systems", &row.file_systems);
    lines.add("calls", crash::draw_as_text(row.calls.as_deref().unwrap_or_default()));
    lines.add("switches", interleaving::sentences(row.interleaving.as_ref()));
    lines.add("threads", interleaving::draw_as_text(row.interleaving.as_ref()));
    lines.add("cause", row.cause.iter().filter(|cause| row.ending.as_ref() != Some(cause)));
    lines.add("reported by", &row.mechanism);
    lines.add("ending", &row.ending);
    if matches!(row.outcome, InjectionOutcome::Crash | InjectionOutcome::Detected) && row.interleaving.is_none() {
        lines.add("latency", instructions_after.map(|count| format!("{} instructions", format_count(count as f64))));
    }
    for divergence in spread {
        let label = if divergence.kind == "store" { "first store" } else { "first branch" };
        let delay = format_count(divergence.instructions_after as f64);
        let when = format!("{delay} instructions after the fault, in {}", divergence.place);
        lines.add(label, [&divergence.what, &when]);
    }
    let omitted = differences.len().saturating_sub(MAX_DIFFERENCES);
    let omitted_note = (omitted > 0).then(|| format!("and {omitted} more"));
    lines.add("output", differences.iter().take(MAX_DIFFERENCES).chain(&omitted_note));
    lines.add("stderr", row.stderr.iter().flat_map(|text| text.lines()));
    lines.add("files in", state_directory);
    align_columns(&lines.0, |_| false)
}
