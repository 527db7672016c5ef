//! The tables about a fault injection campaign.

use super::table::{ReportTable, TableCell, format_interval};
use digest::borderlines::ResourceLimitRun;
use digest::campaign::CampaignReportContent;
use digest::code_sites::FunctionOutcomes;
use digest::findings::{CampaignFinding, FindingExampleFault};
use digest::mechanisms::decade_latency;
use digest::name_map::OrderedNameMap;
use digest::outcome_counts::{OUTCOMES, OutcomeCounts, OutcomeOrMark, outcome_with_marks};
use digest::statistics::OutcomeGroupingColumn;
use digest::summary::CampaignSummary;
use humanize::{escape_control, file_name, format_count, format_percent, sanitize_line, space_commas};
use results::InjectionOutcome;
use results::{RecordedFaultModelKind, ShrunkInterleaving};

const MAX_GROUPS: usize = 60;
const MAX_STDERR_LINES: usize = 4;
const MAX_BORDERLINE_REMARK_CHARS: usize = 110;

/// Returns the outcomes and marks that are the rows of the [`outcomes`] table, each with its meaning.
pub fn outcome_rows(is_machine: bool) -> Vec<(OutcomeOrMark, &'static str)> {
    let with_meaning = |which: OutcomeOrMark| {
        Some((which, if is_machine { which.meaning_for_machine()? } else { which.meaning_for_program() }))
    };
    OUTCOMES.map(OutcomeOrMark::Outcome).into_iter().chain(OutcomeOrMark::MARKS).filter_map(with_meaning).collect()
}

/// Tabulates the count, the share and the meaning of each outcome and mark.
pub fn outcomes(summary: &CampaignSummary, is_machine: bool) -> ReportTable {
    let row = |(which, meaning): (OutcomeOrMark, &str)| {
        let faults = summary.count(which);
        let share = summary.share(faults).unwrap_or_default();
        vec![
            which.name().into(),
            format_count(faults),
            format_percent(share.value),
            format_interval(share),
            meaning.into(),
        ]
    };
    let rows = outcome_rows(is_machine).into_iter().map(row);
    ReportTable::new(&["outcome", "faults", "share", "95% interval", "meaning"], rows)
}

/// Tabulates the share of each outcome for each value of a column.
pub fn outcomes_by_group(column: OutcomeGroupingColumn, groups: &OrderedNameMap<OutcomeCounts>) -> ReportTable {
    let row = |(name, counts): (&String, &OutcomeCounts)| {
        let mut cells = vec![name.clone().into(), format_count(counts.total()).into()];
        cells.extend(OUTCOMES.map(|outcome| TableCell::with_interval(counts.estimate(outcome), format_percent)));
        cells
    };
    let mut header =
        vec![if column == OutcomeGroupingColumn::Odc { "type of defect" } else { column.name() }, "faults"];
    header.extend(OUTCOMES.map(InjectionOutcome::name));
    ReportTable::new(&header, groups.iter().take(MAX_GROUPS).map(row))
}

/// Tabulates the functions with the most silent faults.
pub fn functions(campaign: &CampaignReportContent) -> ReportTable {
    let row = |(label, FunctionOutcomes { counts, .. }): (&String, &FunctionOutcomes)| {
        vec![
            label.clone().into(),
            format_count(counts.silent).into(),
            format_count(counts.total()).into(),
            TableCell::with_interval(counts.estimate(InjectionOutcome::Silent), format_percent),
        ]
    };
    ReportTable::new(&["function", "silent", "faults", "silent rate"], campaign.functions.iter().map(row))
}

/// Tabulates the share of all injected faults that each mechanism detected, within every other power of ten of
/// instructions and in all.
pub fn coverage(campaign: &CampaignReportContent, injected: f64) -> ReportTable {
    let last_decade = campaign.latency_decades();
    let decades: Vec<_> = (1..=last_decade).filter(|decade| decade % 2 == last_decade % 2).collect();
    let limits: Vec<_> =
        decades.iter().map(|&decade| format!("within {}", format_count(decade_latency(decade)))).collect();
    let mut header = vec!["mechanism", "faults", "masked", "leaked"];
    header.extend(limits.iter().map(String::as_str));
    header.push("in all");
    let rows = campaign.mechanisms().map(|(name, mechanism)| {
        let mut cells = vec![name.clone()];
        cells.extend([mechanism.faults, mechanism.masked, mechanism.leaked].map(format_count));
        cells.extend(decades.iter().map(|&decade| format_percent(mechanism.detected_within(decade) / injected)));
        cells.push(format_percent(mechanism.faults / injected));
        cells
    });
    ReportTable::new(&header, rows)
}

fn borderline_remark(run: &ResourceLimitRun) -> String {
    if run.fails_at.is_none() {
        return "it never failed, and this is the least that was tried".into();
    }
    if run.works_at == run.level {
        return "the least that it needs".into();
    }
    let remark = match run.stderr.trim_end().lines().next_back() {
        Some(last_line) => format!("{}: {last_line}", run.ending),
        None => run.ending.clone(),
    };
    remark.chars().take(MAX_BORDERLINE_REMARK_CHARS).collect()
}

/// Returns the resource, the limit, the outcome and a remark for each run with a limited resource. Only the first
/// row of each resource names it.
pub fn borderline_rows(runs: &[ResourceLimitRun]) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for runs_of_resource in runs.chunk_by(|one, other| one.resource == other.resource) {
        for (index, run) in runs_of_resource.iter().enumerate() {
            rows.push(vec![
                if index == 0 { run.resource.clone() } else { String::new() },
                run.level_text.clone(),
                outcome_with_marks(run.outcome, run.leaked, run.damaged),
                escape_control(&borderline_remark(run)),
            ]);
        }
    }
    rows
}

pub fn borderlines(runs: &[ResourceLimitRun]) -> ReportTable {
    ReportTable::new(&["resource", "limit", "outcome", "remark"], borderline_rows(runs))
}

/// The phrases with which every format describes one finding of a campaign.
pub struct CampaignFindingDescription {
    /// The finding's severity and the place at which the fault was injected, as in `high: save.c:12, in save`.
    pub title: String,
    /// The outcome with its marks. For a crash state, the file systems on which the finding holds.
    pub outcome: String,
    /// How the run ended, with what caught it if it crashed.
    pub ending: String,
    /// The lines of the program's stderr that say the most.
    pub stderr: Vec<String>,
    /// How many faults the finding stands for. It is empty if there is only one.
    pub similar_faults: String,
}

/// Says how many findings a campaign has of each severity, as in `1 high, 0 medium, 2 low`.
pub fn describe_severities(summary: &CampaignSummary) -> String {
    let counts =
        summary.findings_by_severity().map(|(severity, count)| format!("{} {}", format_count(count), severity.name()));
    counts.collect::<Vec<_>>().join(", ")
}

/// Picks a few lines of a finding's stderr. A report of a memory error begins with what matters, and any other stderr
/// ends with it.
fn stderr_excerpt(example: &FindingExampleFault) -> Vec<String> {
    let lines: Vec<_> = example.stderr.split(['\r', '\n']).filter(|line| !line.trim().is_empty()).collect();
    let is_report = !example.cause.is_empty() && lines.first().is_some_and(|first| first.contains(&example.cause));
    let skipped = if is_report { 0 } else { lines.len().saturating_sub(MAX_STDERR_LINES) };
    lines.iter().skip(skipped).take(MAX_STDERR_LINES).map(|line| sanitize_line(line, 300)).collect()
}

/// Says how many faults a finding stands for, and of what `kinds` they are if that is known.
fn describe_similar_faults(faults: u64, kinds: &str) -> String {
    let count = format!("{} faults here end so", format_count(faults as f64));
    if kinds.is_empty() { count } else { format!("{count}: {}", space_commas(kinds)) }
}

pub fn describe_finding(finding: &CampaignFinding) -> CampaignFindingDescription {
    let CampaignFinding { example, faults, kinds, file_systems, calls, interleaving } = finding;
    let is_schedule = example.model == RecordedFaultModelKind::Schedule;
    let (function, file, line) = match interleaving {
        Some(ShrunkInterleaving { function: Some(function), file, line, .. }) => {
            (&**function, file.as_deref().unwrap_or_default(), line.unwrap_or(0))
        }
        _ => (&*example.function, &*example.file, example.line),
    };
    let place = match (function, file) {
        ("", "") if is_schedule && example.object.is_empty() => example.site.clone(),
        ("", "") => format!("{} {}", file_name(&example.object), example.address),
        (function, "") if example.object.is_empty() => function.into(),
        (function, "") => format!("{function} ({})", file_name(&example.object)),
        ("", file) => format!("{file}:{line}"),
        (function, file) => format!("{file}:{line}, in {function}"),
    };
    let severity = example.severity.map(|severity| format!("{}: ", severity.name())).unwrap_or_default();
    let cause = if example.ending.contains(&example.cause) { String::new() } else { format!(" ({})", example.cause) };
    let similar_faults = match *faults {
        ..=1 => String::new(),
        states if !calls.is_empty() => format!("{} states show this", format_count(states as f64)),
        schedules if is_schedule => format!("{} schedules end so", format_count(schedules as f64)),
        faults => describe_similar_faults(faults, kinds),
    };
    let outcome = match file_systems {
        Some(names) => super::crash::describe_file_systems(&sanitize_line(names, 60)),
        None if !calls.is_empty() => "on any file system".into(),
        None => outcome_with_marks(example.outcome, example.leaked, example.damaged),
    };
    CampaignFindingDescription {
        outcome,
        title: severity + &sanitize_line(place.trim(), 300),
        ending: sanitize_line(&format!("{}{cause}", example.ending), 300),
        stderr: stderr_excerpt(example),
        similar_faults: sanitize_line(&similar_faults, 300),
    }
}
