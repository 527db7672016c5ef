//! One injection in full, as `replay` shows it.

use crate::humanize::{escape_control, format_count};
use crate::tables::align_columns;
use results::{InjectionOutcome, ReplayResult};
use std::fs;

/// Only the first line has the label.
fn labelled(label: &str, lines: impl IntoIterator<Item = String>) -> impl Iterator<Item = (&str, String)> {
    [label].into_iter().chain(std::iter::repeat("")).zip(lines)
}

pub fn describe_injection(ReplayResult { row, instructions_after, spread, differences }: &ReplayResult) -> String {
    let mut lines = vec![("fault", format!("{} ({}): {}", row.id, row.model, row.fault))];
    lines.extend(row.instruction.map(|number| ("instruction", format_count(number as f64))));
    let place =
        row.address.map(|address| format!("{address:#x} of {}", row.object.as_deref().unwrap_or("generated code")));
    lines.extend(place.map(|place| {
        ("in", row.function.as_ref().map_or(place.clone(), |function| format!("{function}, at {place}")))
    }));
    if let Some((file, line)) = row.file.as_ref().zip(row.line) {
        lines.push(("source", format!("{file}:{line}")));
        let source = fs::metadata(file)
            .is_ok_and(|found| found.is_file())
            .then(|| fs::read(file).ok())
            .flatten()
            .unwrap_or_default();
        let text = String::from_utf8_lossy(&source);
        lines
            .extend(text.lines().nth((line as usize).wrapping_sub(1)).map(|code| ("", code.trim().replace('\t', " "))));
    }
    let frames = row.backtrace.iter().flat_map(|text| text.lines().map(String::from));
    lines.extend(labelled("backtrace", frames));
    let marks = [
        (true, row.outcome.name()),
        (row.leaked, ", leaked"),
        (row.damaged, ", damaged"),
        (row.no_effect, ", as it changed nothing"),
    ];
    lines.push(("outcome", marks.into_iter().filter_map(|(set, mark)| set.then_some(mark)).collect()));
    lines.extend(row.mechanism.clone().map(|mechanism| ("reported by", mechanism)));
    lines.extend(row.ending.clone().map(|ending| ("ending", ending)));
    if let Some(latency) =
        instructions_after.filter(|_| matches!(row.outcome, InjectionOutcome::Crash | InjectionOutcome::Detected))
    {
        lines.push(("latency", format!("{} instructions", format_count(latency as f64))));
    }
    for first in spread {
        let label = if first.kind == "store" { "first store" } else { "first branch" };
        let when = format!(
            "{} instructions after the fault, in {}",
            format_count(first.instructions_after as f64),
            first.place
        );
        lines.extend(labelled(label, [first.what.clone(), when]));
    }
    const MOST: usize = 20;
    let more = differences.len().checked_sub(MOST).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    lines.extend(labelled("output", differences.iter().take(MOST).cloned().chain(more)));
    lines.extend(labelled("stderr", row.stderr.iter().flat_map(|text| text.lines().map(String::from))));
    align_columns(
        &lines.into_iter().map(|(label, text)| vec![label.into(), escape_control(&text)]).collect::<Vec<_>>(),
        |_| false,
    )
}
