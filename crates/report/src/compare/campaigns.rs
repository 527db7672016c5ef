//! The measures by which fault injection campaigns are compared. The faults of a variant's repeats are pooled.

use super::figures::{
    ComparedVariant, ComparisonCell, ComparisonColumn, ComparisonTable, ComparisonTableCaption,
    ComparisonTablesAndNotes,
};
use digest::estimate::EstimateWithInterval;
use digest::outcome_counts::OutcomeOrMark::{self, Damaged, Leaked, Outcome};
use digest::summary::CampaignSummary;
use humanize::{format_count, format_number};
use results::InjectionOutcome::{Correct, Crash, Detected, Hang, Silent};
use results::significance::{self, Proportion};

/// A golden run shorter than this is mostly process start-up and noise, so no overhead in time is given for it.
const MIN_COMPARABLE_SECONDS: f64 = 0.02;
/// Weighted figures count faults in as much running time as the baseline needs to meet this many.
const WEIGHTED_FAULTS: f64 = 1e4;
/// The faults that break the fail-silent assumption.
const VIOLATIONS: [OutcomeOrMark; 2] = [Outcome(Silent), Leaked];
const FAILURES: [OutcomeOrMark; 4] = [Outcome(Silent), Outcome(Detected), Outcome(Crash), Outcome(Hang)];

/// A variant of a campaign, with the summary of each of its repeats.
type CampaignVariant<'a> = ComparedVariant<&'a CampaignSummary>;

/// Returns the share of a variant's injected faults that had any of these outcomes or marks.
fn proportion(variant: &CampaignVariant, counted: &[OutcomeOrMark]) -> Proportion {
    let hits = counted.iter().map(|&which| variant.total(|run| run.count(which))).sum();
    Proportion { hits, total: variant.total(|run| run.injected()) }
}

/// Returns whether a variant counted instructions. One in timed mode has only wall-clock time.
fn counts_instructions(variant: &CampaignVariant) -> bool {
    variant.mean(|run| run.run_length).is_some()
}

fn has_same_clock(variant: &CampaignVariant, baseline: &CampaignVariant) -> bool {
    counts_instructions(variant) == counts_instructions(baseline)
}

/// Returns the length of a variant's golden run, in instructions if it counted them and otherwise in seconds.
fn golden_length(variant: &CampaignVariant) -> Option<f64> {
    variant.mean(|run| run.run_length).or_else(|| variant.mean(|run| run.golden_s))
}

fn is_too_short_to_time(baseline: &CampaignVariant) -> bool {
    baseline.mean(|run| run.golden_s).is_some_and(|seconds| seconds < MIN_COMPARABLE_SECONDS)
}

fn share_column(key: &str, variants: &[CampaignVariant], counted: &[OutcomeOrMark]) -> ComparisonColumn {
    let baseline = proportion(&variants[0], counted);
    ComparisonColumn::new(key, variants, |variant| {
        ComparisonCell::from_proportion(proportion(variant, counted), baseline)
    })
}

fn outcome_columns(variants: &[CampaignVariant]) -> Vec<ComparisonColumn> {
    let injected = |variant: &CampaignVariant| Some(variant.total(|run| run.injected()));
    let mut columns = vec![ComparisonColumn::new("injected", variants, |variant| {
        ComparisonCell::plain(injected(variant), format_count)
    })];
    for which in [Correct, Silent, Detected, Crash, Hang].map(Outcome).into_iter().chain([Leaked, Damaged]) {
        let occurred = variants.iter().any(|variant| variant.total(|run| run.count(which)) > 0.0);
        if occurred || which == Outcome(Silent) {
            columns.push(share_column(which.name(), variants, &[which]));
        }
    }
    columns
}

/// Makes the column for one cost of the golden run. With `shows_overhead`, each variant that used the same clock as
/// the baseline also shows by what percentage it differs.
fn cost_column(
    key: &str,
    variants: &[CampaignVariant],
    cost: fn(&&CampaignSummary) -> Option<f64>,
    format: fn(f64) -> String,
    shows_overhead: bool,
) -> ComparisonColumn {
    let baseline = &variants[0];
    let baseline_cost = baseline.mean(cost).filter(|&cost| cost > 0.0);
    ComparisonColumn::new(key, variants, |variant| {
        let mut cell = ComparisonCell::plain(variant.mean(cost), format);
        if shows_overhead
            && !std::ptr::eq(variant, baseline)
            && has_same_clock(variant, baseline)
            && let (Some(cost), Some(baseline_cost)) = (cell.value, baseline_cost)
        {
            cell.shown.annotation = Some(format!("{:+.1}%", 100.0 * (cost / baseline_cost - 1.0)));
        }
        cell
    })
}

fn cost_columns(variants: &[CampaignVariant]) -> Vec<ComparisonColumn> {
    let can_compare_times = !is_too_short_to_time(&variants[0]);
    vec![
        cost_column("instructions", variants, |run| run.run_length, format_count, true),
        cost_column(
            "time",
            variants,
            |run| run.golden_s,
            |seconds| format_number(1e3 * seconds) + " ms",
            can_compare_times,
        ),
        cost_column("memory", variants, |run| run.golden_memory, |bytes| format_count(bytes / 1024.0) + " KiB", true),
    ]
}

/// Makes a column in which each variant's share is weighted by the length of its golden run, since a longer run
/// meets more faults.
fn weighted_column(key: &str, variants: &[CampaignVariant], counted: &[OutcomeOrMark]) -> ComparisonColumn {
    let baseline = &variants[0];
    let baseline_share = proportion(baseline, counted);
    ComparisonColumn::new(key, variants, |variant| {
        let weight = golden_length(variant).zip(golden_length(baseline)).map(|(length, base)| length / base);
        let Some(weight) = weight.filter(|weight| weight.is_normal() && has_same_clock(variant, baseline)) else {
            return ComparisonCell::plain(None, format_count);
        };
        let share = proportion(variant, counted);
        // A wall-clock time is too uncertain a weight for a significance test.
        let p_value = (counts_instructions(variant) && baseline_share.total > 0.0)
            .then(|| significance::weighted_poisson_test((share, weight), (baseline_share, 1.0)));
        let weighted =
            EstimateWithInterval::of_proportion(share).map(|share| share.map(|end| end * weight * WEIGHTED_FAULTS));
        ComparisonCell::with_interval(weighted, format_number, p_value)
    })
}

fn notes(variants: &[CampaignVariant]) -> Vec<String> {
    let baseline = &variants[0];
    let mut notes = Vec::new();
    if !variants.iter().all(|variant| has_same_clock(variant, baseline)) {
        notes.push(
            "Costs and weights cannot be compared between timed mode and the instruction clock; choose with --only."
                .into(),
        );
    } else if !counts_instructions(baseline) {
        notes.push("Timed mode has no count of instructions, so the weights are times, and are not tested.".into());
    }
    if is_too_short_to_time(baseline) {
        notes.push("So short a time is mostly the start of the process and noise; go by the instructions.".into());
    }
    for variant in variants.iter().filter(|variant| variant.has_unfinished_run) {
        notes.push(format!("{} is unfinished, and its faults lean to the start of the run.", variant.name));
    }
    notes
}

/// Computes the tables that compare campaigns. The first variant is the baseline.
pub fn compare(variants: &[CampaignVariant]) -> ComparisonTablesAndNotes {
    let sections = vec![
        ComparisonTable {
            caption: ComparisonTableCaption::Heading("Outcomes, with 95% intervals".into()),
            columns: outcome_columns(variants),
        },
        ComparisonTable {
            caption: ComparisonTableCaption::Heading("Cost of a run without faults".into()),
            columns: cost_columns(variants),
        },
        ComparisonTable {
            caption: ComparisonTableCaption::Explanation(
                "Violations are silent or leaked, and failures are all but correct. A longer run meets more faults, so\n\
                 weighted figures count them in as many runs as it takes the baseline to meet 10,000.",
            ),
            columns: vec![
                share_column("violations", variants, &VIOLATIONS),
                weighted_column("weighted_violations", variants, &VIOLATIONS),
                weighted_column("weighted_failures", variants, &FAILURES),
            ],
        },
    ];
    ComparisonTablesAndNotes { sections, notes: notes(variants) }
}
