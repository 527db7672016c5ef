//! One injection in full, as `replay` shows it.

use crate::tables::align;
use crate::words::{count, printable};
use results::{Injection, Outcome};
use std::fs;

/// `instructions` is the whole count from the fault to the end, where the row has it only if it is short.
pub fn describe_injection(row: &Injection, instructions: Option<u64>, differences: &[String]) -> String {
    let mut lines = vec![("fault", format!("{} ({}): {}", row.id, row.model, row.fault))];
    lines.extend(row.instruction.map(|number| ("instruction", count(number as f64))));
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
    let marks = [(row.leaked, ", leaked"), (row.damaged, ", damaged")].map(|(set, mark)| if set { mark } else { "" });
    lines.push(("outcome", [row.outcome.name(), marks[0], marks[1]].concat()));
    lines.extend(row.ending.clone().map(|ending| ("ending", ending)));
    if let Some(latency) = instructions.filter(|_| matches!(row.outcome, Outcome::Crash | Outcome::Detected)) {
        lines.push(("latency", format!("{} instructions", count(latency as f64))));
    }
    const MOST: usize = 20;
    let more = differences.len().checked_sub(MOST).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    let stderr: Vec<_> = row.stderr.iter().flat_map(|text| text.lines().map(String::from)).collect();
    for (label, block) in
        [("results", differences.iter().take(MOST).cloned().chain(more).collect()), ("stderr", stderr)]
    {
        lines.extend(block.into_iter().enumerate().map(|(index, line)| (if index == 0 { label } else { "" }, line)));
    }
    align(&lines.into_iter().map(|(label, text)| vec![label.into(), printable(&text)]).collect::<Vec<_>>(), |_| false)
}
