//! The terminal summary of a fault injection campaign.

use super::coverage;
use crate::report_tables::campaign::{
    CampaignFindingDescription, borderline_rows, describe_finding, describe_severities,
};
use crate::report_tables::{crash, interleaving};
use crate::text_table::{align_columns, ranking, titled_table};
use anyhow::Result;
use digest::borderlines::ResourceLimitRun;
use digest::code_sites::{CodeSiteOutcomes, InjectedCodeSites, function_label, object_label};
use digest::estimate::EstimateWithInterval;
use digest::findings::{CampaignFinding, WorstCampaignFindings, WorstFault};
use digest::name_map::OrderedNameMap;
use digest::outcome_counts::{OutcomeCounts, OutcomeOrMark};
use digest::run::{CampaignRunReport, RunReport};
use digest::statistics::{
    CampaignStatistics, OutcomeGroupingColumn, count_denied_runs, read_crash_causes, read_share_without_shortcuts,
};
use digest::summary::CampaignSummary;
use humanize::{escape_control, format_count, format_percent};
use results::InjectionOutcome::{self, Correct, Crash, Detected, Hang, NotInjected, Silent};
use results::{FindingSeverity, ResultsFile};

/// The outcomes of injected faults, in the order in which the terminal lists them.
const LISTED_OUTCOMES: [InjectionOutcome; 5] = [Correct, Silent, Detected, Crash, Hang];
const MAX_HOTSPOTS: usize = 5;
const MAX_FINDINGS: usize = 10;
const MAX_LOW_FINDINGS: usize = 3;
const MAX_FRAMES: usize = 6;
/// The summary mentions the faults that ran from the program's start if they are at least this share of all.
const NOTABLE_SLOW_SHARE: f64 = 0.05;

/// Returns the sections of the summary in order. Those that do not apply to the campaign are empty.
pub fn sections(file: &ResultsFile, run: &RunReport, campaign: &CampaignRunReport) -> Result<Vec<String>> {
    let summary = &campaign.summary;
    let mut sections = vec![heading(run, summary, if campaign.crash_states.is_some() { "states" } else { "faults" })];
    if let Some(states) = &campaign.crash_states {
        let statistics = CampaignStatistics::read(file)?;
        sections.push(findings(file, summary, &statistics)?);
        let rows = [crash::STATE_COLUMNS.map(String::from).into()].into_iter().chain(crash::state_rows(states));
        sections.push(titled_table(&format!("States that {} can leave", states.event()), rows.collect(), |column| {
            column > 0
        }));
    } else if campaign.borderlines.is_empty() {
        let statistics = CampaignStatistics::read(file)?;
        if statistics.has_calls || statistics.has_schedules {
            sections.push(findings(file, summary, &statistics)?);
        }
        sections.push(outcomes(summary));
        sections.extend(statistics.breakdowns().map(|(column, groups)| outcomes_by_group(column, groups)));
        sections.push(ranking("Crashes, by the check that caught them", read_crash_causes(file)?.into_iter()));
        sections.push(coverage::latency(summary, &statistics));
        sections.push(coverage::by_mechanism(summary, &statistics));
        sections.extend(silent_hotspots(&statistics.sites));
    } else {
        sections.push(borderlines(&campaign.borderlines));
    }
    sections.push(notes(file, run, summary)? + &next_steps(file, run)?);
    Ok(sections)
}

/// `rows` says what the rows of the campaign are, in the plural.
fn heading(run: &RunReport, summary: &CampaignSummary, rows: &str) -> String {
    let mut heading = format!(
        "{}\n{} {rows}, seed {}",
        escape_control(&summary.command),
        format_count(summary.faults),
        escape_control(&run.common.seed)
    );
    if let Some(instructions) = summary.instructions {
        heading += &format!(", in a run of {} instructions", format_count(instructions));
    }
    let seconds = run.common.seconds;
    if seconds > 0.0 {
        heading += &format!("; {seconds:.1} s, {:.1} {rows} a second", summary.faults / seconds);
    }
    if !run.verdict.is_finished() {
        heading += &format!(
            "\nUnfinished: {} {rows} are still to come, and these lean to the start of the run.",
            format_count(summary.planned - summary.faults)
        );
    }
    heading + "\n"
}

fn outcomes(summary: &CampaignSummary) -> String {
    let Some(fail_silent) = summary.fail_silent() else { return String::new() };
    let row = |name: &str, faults: Option<f64>, share: Option<EstimateWithInterval>, meaning: &str| {
        let interval =
            |share: EstimateWithInterval| format!("{} to {}", format_percent(share.low), format_percent(share.high));
        vec![
            format!("  {name}"),
            faults.map(format_count).unwrap_or_default(),
            share.map(|share| format_percent(share.value)).unwrap_or_default(),
            share.map(interval).unwrap_or_default(),
            meaning.into(),
        ]
    };
    let counted_row = |which: OutcomeOrMark| {
        let faults = summary.count(which);
        row(which.name(), Some(faults), summary.share(faults), which.meaning_for_program())
    };
    let mut rows = vec![["", "faults", "share", "95% interval"].map(String::from).into()];
    rows.extend(LISTED_OUTCOMES.map(OutcomeOrMark::Outcome).map(counted_row));
    rows.push(Vec::new());
    rows.extend(OutcomeOrMark::MARKS.map(counted_row));
    rows.push(row("fail-silent", None, Some(fail_silent), "neither silent nor leaked"));
    if summary.no_effect > 0.0 {
        rows.push(row("no effect", Some(summary.no_effect), None, "changed nothing; left out of every share"));
    }
    let never_met = summary.not_injected - summary.no_effect;
    if never_met > 0.0 {
        rows.push(row(
            "not injected",
            Some(never_met),
            None,
            OutcomeOrMark::Outcome(NotInjected).meaning_for_program(),
        ));
    }
    align_columns(&rows, |column| (1..=3).contains(&column))
}

fn outcomes_by_group(column: OutcomeGroupingColumn, groups: &OrderedNameMap<OutcomeCounts>) -> String {
    let title = match column {
        OutcomeGroupingColumn::Model => "By model",
        OutcomeGroupingColumn::Kind => "By kind of fault",
        OutcomeGroupingColumn::Odc => "By type of defect (ODC)",
    };
    let header = [title, "faults"].into_iter().chain(LISTED_OUTCOMES.map(InjectionOutcome::name));
    let mut rows = vec![header.map(String::from).collect()];
    for (name, counts) in groups {
        let mut cells = vec![format!("  {}", escape_control(name)), format_count(counts.total())];
        cells.extend(LISTED_OUTCOMES.map(|outcome| format_percent(counts.rate(outcome))));
        rows.push(cells);
    }
    align_columns(&rows, |column| column > 0)
}

/// Lists the places with the most silent faults, each of which `label` names.
fn hotspot_ranking<K>(title: &str, ranked: &[(K, OutcomeCounts)], label: impl Fn(&K) -> String) -> String {
    let entries = ranked
        .iter()
        .take(MAX_HOTSPOTS)
        .map(|(place, counts)| (counts.silent, format!("of {} in {}", format_count(counts.total()), label(place))));
    ranking(title, entries)
}

fn silent_hotspots(sites: &InjectedCodeSites) -> Vec<String> {
    let functions = sites.rank_by_silent_faults(|site| Some((site.object.as_deref(), site.function.as_deref())));
    let lines = sites.rank_by_silent_faults(|site| Some((site.file.as_deref()?, site.line.unwrap_or(0))));
    let mut sections = vec![
        hotspot_ranking("Functions with most silent faults", &functions, |&(object, function)| {
            function_label(function, object)
        }),
        hotspot_ranking("Source lines with most silent faults", &lines, |(file, line)| format!("{file}:{line}")),
    ];
    // Without symbols or line information, only an address can lead the user to the code.
    if let Some(((_, None), _)) = functions.first() {
        let addresses = sites
            .rank_by_silent_faults(|site: &CodeSiteOutcomes| Some((site.object.as_deref(), site.address.as_deref()?)));
        let title = "Instructions with most silent faults (build with -g to see lines)";
        sections.push(hotspot_ranking(title, &addresses, |&(object, address)| {
            format!("{} at {address}", object_label(object))
        }));
    }
    sections
}

fn finding_paragraph(finding: &CampaignFinding) -> String {
    let CampaignFindingDescription { title, outcome, ending, stderr, similar_faults } = describe_finding(finding);
    let example = &finding.example;
    let harm: Vec<_> = [&*ending, &*example.difference].into_iter().filter(|part| !part.is_empty()).collect();
    let mut lines = vec![format!("{outcome}: {} (fault {})", example.fault, example.id)];
    lines.extend(interleaving::sentences(finding.interleaving.as_ref()));
    // A deadlock has a line for each thread.
    lines.extend(harm.join("; ").split('\n').map(String::from));
    lines.extend(stderr.iter().map(|line| format!("stderr: {line}")));
    if example.severity != Some(FindingSeverity::Low) {
        lines.extend((stderr.is_empty() && finding.calls.is_empty()).then(|| "nothing on stderr".into()));
        lines.extend(Some(similar_faults).filter(|text| !text.is_empty()));
        lines.extend(example.backtrace.lines().take(MAX_FRAMES).map(|frame| format!("  at {frame}")));
    }
    let details: String = lines.iter().map(|line| format!("    {}\n", escape_control(line))).collect();
    format!("  {title}\n{details}")
}

fn findings(file: &ResultsFile, summary: &CampaignSummary, statistics: &CampaignStatistics) -> Result<String> {
    let WorstCampaignFindings { shown, total } = &WorstCampaignFindings::read_in_calls(file, statistics, MAX_FINDINGS)?;
    let title = if statistics.has_schedules { "Findings" } else { "Findings, by call site" };
    let is_low = |finding: &CampaignFinding| finding.example.severity == Some(FindingSeverity::Low);
    let serious = shown.iter().take_while(|finding| !is_low(finding)).count();
    let shown = &shown[..shown.len().min(serious + MAX_LOW_FINDINGS)];
    let count = match shown.len() {
        0 => return Ok(format!("{title}: none\n")),
        all if all == *total => all.to_string(),
        some => format!("the first {some} of {total}, which are all in the view `findings`"),
    };
    let severities = Some(describe_severities(summary)).filter(|text| !text.is_empty());
    let severities = severities.map(|text| format!("  {text}\n\n")).unwrap_or_default();
    let paragraphs: String = shown.iter().map(finding_paragraph).collect();
    Ok(format!("{title}: {count}\n{severities}{paragraphs}"))
}

fn borderlines(runs: &[ResourceLimitRun]) -> String {
    titled_table("Borderlines", borderline_rows(runs), |column| column == 1)
}

fn notes(file: &ResultsFile, run: &RunReport, summary: &CampaignSummary) -> Result<String> {
    let mut notes: Vec<_> = run.notes.iter().map(|note| escape_control(&note.note)).collect();
    if summary.shortcuts {
        let slow_share = read_share_without_shortcuts(file)?;
        if slow_share >= NOTABLE_SLOW_SHARE {
            let share = format_percent(slow_share);
            notes.push(format!("{share} of the faults had a run of their own from the start, which is slower."));
        }
    }
    let denied_runs = count_denied_runs(file)?;
    if denied_runs > 0.0 {
        notes.push(format!(
            "{} of the faults led to something that only timed mode offers, and that was denied; the column denied names it, and --timed allows it.",
            format_count(denied_runs)
        ));
    }
    Ok(notes.iter().map(|note| format!("Note: {note}\n")).collect())
}

/// Names the results file, and suggests commands that show the most serious faults.
fn next_steps(file: &ResultsFile, run: &RunReport) -> Result<String> {
    let path = escape_control(&shlex::try_quote(&run.path)?);
    let mut rows = vec![vec!["Results".to_owned(), path.clone()]];
    if let Some(WorstFault { id, outcome }) = WorstFault::read(file)? {
        let outcome = outcome.name();
        let sql = format!("SELECT id, fault, function FROM injections WHERE outcome = '{outcome}'");
        rows.push(vec![format!("Replay one ({outcome})"), format!("faultload replay {path} {id}")]);
        rows.push(vec!["List them".into(), format!("faultload query {path} \"{sql}\"")]);
    }
    Ok(align_columns(&rows, |_| false))
}
