//! The table and the drawing with which every format shows the states of `kill` and `power-loss`.

use super::ReportTable;
use digest::crash_states::{CrashStateCounts, CrashStateSummary};
use humanize::{format_count, sanitize_line};
use results::{CallPersistence, CrashStateCall};

pub const STATE_COLUMNS: [&str; 6] = ["file systems", "states", "no finding", "low", "medium", "high"];

/// Returns the cells of the table of states, in the order of [`STATE_COLUMNS`].
pub fn state_rows(summary: &CrashStateSummary) -> impl Iterator<Item = Vec<String>> {
    summary.counts.iter().map(|&CrashStateCounts { ref name, states, high, medium, low }| {
        let counts = [states, states - high - medium - low, low, medium, high].map(format_count);
        [name.clone()].into_iter().chain(counts).collect()
    })
}

pub fn states(summary: &CrashStateSummary) -> ReportTable {
    ReportTable::new(&STATE_COLUMNS, state_rows(summary))
}

/// Says on which file systems a finding holds.
pub fn describe_file_systems(names: &str) -> String {
    match names {
        "posix" => "under POSIX alone".into(),
        _ => format!("on {names}"),
    }
}

/// One line of the drawing of a crash state.
pub enum CrashDrawingLine<'a> {
    Call(&'a CrashStateCall),
    /// So many calls are left out.
    Gap(usize),
    Crash,
}

/// Lays out the calls of a state in order, with the gaps between them and the moment of the crash.
pub fn drawing_lines(calls: &[CrashStateCall]) -> Vec<CrashDrawingLine<'_>> {
    let made = calls.partition_point(|call| call.persistence != CallPersistence::NotMade);
    let (mut lines, mut next_number) = (Vec::new(), 1);
    for (index, call) in calls.iter().enumerate() {
        lines.extend((index == made).then_some(CrashDrawingLine::Crash));
        lines.extend((call.number > next_number).then(|| CrashDrawingLine::Gap(call.number - next_number)));
        lines.push(CrashDrawingLine::Call(call));
        next_number = call.number.saturating_add(1);
    }
    lines.extend((made == calls.len() && made > 0).then_some(CrashDrawingLine::Crash));
    lines
}

pub fn persistence_label(persistence: CallPersistence) -> &'static str {
    match persistence {
        CallPersistence::OnDisk => "on disk",
        CallPersistence::Torn => "in part",
        CallPersistence::Lost => "lost",
        CallPersistence::Returned => "returned",
        CallPersistence::NotMade => "not made",
    }
}

pub fn describe_gap(calls: usize) -> String {
    format!("… {}", humanize::pluralize(calls as f64, "call"))
}

/// Draws a crash state as lines of text. An arrow marks the calls that the finding names.
pub fn draw_as_text(calls: &[CrashStateCall]) -> Vec<String> {
    let draw = |line| match line {
        CrashDrawingLine::Call(CrashStateCall { call, place, persistence, is_blamed, .. }) => {
            let place = place.as_ref().map(|place| format!(" at {place}")).unwrap_or_default();
            let mark = if *is_blamed { '>' } else { ' ' };
            format!("{mark} {:<9} {}", persistence_label(*persistence), sanitize_line(&format!("{call}{place}"), 200))
        }
        CrashDrawingLine::Gap(calls) => format!("{:12}{}", "", describe_gap(calls)),
        CrashDrawingLine::Crash => "  --------- the crash".into(),
    };
    drawing_lines(calls).into_iter().map(draw).collect()
}
