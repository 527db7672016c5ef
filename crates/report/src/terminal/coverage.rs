//! The sections of a campaign's terminal summary about error detection latency and coverage.

use crate::text_table::titled_table;
use digest::mechanisms::{MAX_MECHANISMS, decade_latency};
use digest::statistics::CampaignStatistics;
use digest::summary::CampaignSummary;
use humanize::{escape_control, format_count, format_percent};

/// The latencies for which the coverage table can have a column, as powers of ten.
const COLUMN_DECADES: [usize; 8] = [1, 3, 4, 5, 6, 7, 8, 9];

/// Describes how soon after their faults the program crashed or stopped, if instructions were counted.
pub fn latency(summary: &CampaignSummary, statistics: &CampaignStatistics) -> String {
    let latencies = &statistics.stop_latencies;
    if latencies.stopped == 0 || summary.instructions.is_none() {
        return String::new();
    }
    let uncounted = if summary.full_latency { "unknown" } else { "over 100,000" };
    let median = latencies.median().map_or(uncounted.into(), format_count);
    let shares = [10.0, 1000.0, 100_000.0]
        .map(|limit| format!("{} within {}", format_percent(latencies.share_within(limit)), format_count(limit)));
    format!(
        "Detection latency, in instructions from the fault to the crash or the stop\n  median {median}; {}\n",
        shares.join(", ")
    )
}

/// Tabulates the coverage of each detection mechanism. The table is shown only if the guard library reported an error
/// or the user asked for full latencies, since otherwise it adds nothing to the other sections.
pub fn by_mechanism(summary: &CampaignSummary, statistics: &CampaignStatistics) -> String {
    if statistics.mechanisms.is_empty() || !(statistics.has_guard_reports || summary.full_latency) {
        return String::new();
    }
    let mut decades = Vec::new();
    if summary.instructions.is_some() {
        for decade in COLUMN_DECADES {
            decades.push(decade);
            if decade_latency(decade) >= statistics.longest_latency {
                break;
            }
        }
    }
    let mut header: Vec<_> = ["", "faults", "masked", "leaked"].map(String::from).into();
    header.extend(decades.iter().map(|&decade| format_count(decade_latency(decade))));
    header.push("in all".into());
    let mut mechanisms: Vec<_> = statistics.mechanisms.iter().collect();
    mechanisms.sort_by(|(one_name, one), (other_name, other)| {
        other.faults.total_cmp(&one.faults).then_with(|| one_name.cmp(other_name))
    });
    let share = |faults: f64| format_percent(faults / summary.injected());
    let mut rows = vec![header];
    for (name, mechanism) in mechanisms.into_iter().take(MAX_MECHANISMS) {
        let mut cells = vec![escape_control(name)];
        cells.extend([mechanism.faults, mechanism.masked, mechanism.leaked].map(format_count));
        cells.extend(decades.iter().map(|&decade| share(mechanism.detected_within(decade))));
        cells.push(share(mechanism.faults));
        rows.push(cells);
    }
    let within = if decades.is_empty() { "" } else { " within so many instructions" };
    let title = format!("Detections by mechanism, and the share of all faults that each caught{within}");
    titled_table(&title, rows, |column| column > 0)
}
