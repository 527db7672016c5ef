//! Decides whether the runs of a service experiment are worse than the baseline's, for `faultload compare --gate`.

use super::figures::{ComparisonColumn, ComparisonGateFindings, ComparisonTable};
use super::large_regressions::{LargeRegression, TypicalRunFigures, find_large_regressions};
use super::services::{ComparedServiceRunFigures, ServiceVariant};
use crate::verdict_text::tally_runs;
use digest::service_rows::FaultFiringSummary;
use humanize::{escape_control, format_number, format_percent};
use results::service::{RecoveryStatus, SafetyMeasure};
use results::{RunFailureReason, ServiceVerdict};

/// A measure whose significant differences are gated, with the least change for the worse that matters. Repeats on a
/// machine whose load drifts differ significantly in amounts that nobody would notice.
struct GatedMeasure {
    key: &'static str,
    is_higher_better: bool,
    /// The least change, as a share of the baseline's value.
    min_share: f64,
    /// The least change, in the measure's own unit.
    min_amount: f64,
}

const GATED_MEASURES: [GatedMeasure; 9] = [
    GatedMeasure { key: "availability", is_higher_better: true, min_share: 0.0, min_amount: 0.001 },
    GatedMeasure { key: "throughput", is_higher_better: true, min_share: 0.01, min_amount: 0.0 },
    GatedMeasure { key: "p50_ms", is_higher_better: false, min_share: 0.1, min_amount: 2.0 },
    GatedMeasure { key: "p99_ms", is_higher_better: false, min_share: 0.1, min_amount: 50.0 },
    GatedMeasure { key: "downtime_s", is_higher_better: false, min_share: 0.1, min_amount: 0.1 },
    GatedMeasure { key: "recovery_s", is_higher_better: false, min_share: 0.1, min_amount: 0.1 },
    GatedMeasure { key: "wrong", is_higher_better: false, min_share: 0.0, min_amount: 0.0 },
    GatedMeasure { key: "lost_writes", is_higher_better: false, min_share: 0.0, min_amount: 0.0 },
    GatedMeasure { key: "violations", is_higher_better: false, min_share: 0.0, min_amount: 0.0 },
];

/// The checks that a run must make if the baseline does. Every other safety measure comes with one of these.
const REQUIRED_CHECKS: [SafetyMeasure; 6] = [
    SafetyMeasure::LostWrites,
    SafetyMeasure::Linearizable,
    SafetyMeasure::Anomalies,
    SafetyMeasure::ReorderedMessages,
    SafetyMeasure::Violations,
    SafetyMeasure::Verified,
];
/// The faults of two runs count as the same if they began no further apart than this.
const SAME_START_S: f64 = 0.5;

/// Gates each variant against the first. The p-values in `tables` must have been corrected.
pub fn gate(variants: &[ServiceVariant], tables: &[ComparisonTable]) -> ComparisonGateFindings {
    let mut findings = ComparisonGateFindings::default();
    let baseline = &variants[0];
    for (index, variant) in variants.iter().enumerate() {
        let name = escape_control(&variant.name);
        if let inconclusive @ 1.. = count_runs(variant, |run| run.verdict() == ServiceVerdict::Inconclusive) {
            let state = if variant.has_unfinished_run { "unfinished, and so inconclusive" } else { "inconclusive" };
            findings.inconclusive.push(match variant.runs.len() {
                1 => format!("{name} is {state}"),
                all => format!("{name} is inconclusive in {inconclusive} of {all} runs"),
            });
        }
        if index == 0 {
            continue;
        }
        let mut worse = safety_regressions(variant, baseline);
        let figures = significant_regressions(variant, baseline, tables, index);
        for (measure, text) in figures.into_iter().chain(large_regressions(variant, baseline)) {
            if worse.iter().all(|(known, _)| *known != measure) {
                worse.push((measure, text));
            }
        }
        findings
            .regressions
            .extend(worse.iter().map(|(measure, text)| format!("{name} is worse in {measure}: {text}")));
        for measure in REQUIRED_CHECKS {
            let checks = |variant| count_runs(variant, |run| run.report.has_checked(measure)) > 0;
            if checks(baseline) && !checks(variant) {
                findings.inconclusive.push(format!("{name} did not check {}, as the baseline did", measure.name()));
            }
        }
    }
    findings
}

fn count_runs(variant: &ServiceVariant, test: impl Fn(&ComparedServiceRunFigures) -> bool) -> usize {
    variant.runs.iter().filter(|run| test(run)).count()
}

/// Describes each guarantee that a variant breaks, with its measure. One occurrence is enough, so no test applies. A
/// violation passes only if it is allowed and the baseline has it too.
fn safety_regressions(variant: &ServiceVariant, baseline: &ServiceVariant) -> Vec<(&'static str, String)> {
    let tally = || tally_runs(&variant.name, &Vec::from_iter(variant.runs.iter().map(|run| run.report))).text;
    let mut found = Vec::new();
    for measure in SafetyMeasure::ALL {
        let violates = |variant| count_runs(variant, |run| run.report.has_violated(measure)) > 0;
        let forbidden = RunFailureReason::SafetyViolation(measure);
        let is_forbidden = count_runs(variant, |run| run.report.verdict.reasons.contains(&forbidden)) > 0;
        if is_forbidden || violates(variant) && !violates(baseline) {
            found.push((measure.name(), tally()));
        }
    }
    let fails = |variant| count_runs(variant, |run| run.verdict() == ServiceVerdict::Fail) > 0;
    if found.is_empty() && fails(variant) && !fails(baseline) {
        found.push(("its verdict", tally()));
    }
    let stays_down =
        |variant| count_runs(variant, |run| run.summary.recovery_status == Some(RecoveryStatus::Never)) > 0;
    if stays_down(variant) && !stays_down(baseline) && !baseline.values(|run| run.summary.recovery_s).is_empty() {
        found.push(("recovery_s", "it never recovered, and the baseline did".into()));
    }
    found
}

/// Describes each measure in which the repeats of a variant are worse by an amount that is significant and matters.
fn significant_regressions(
    variant: &ServiceVariant,
    baseline: &ServiceVariant,
    tables: &[ComparisonTable],
    index: usize,
) -> Vec<(&'static str, String)> {
    let has_repeats = variant.runs.len() > 1 && baseline.runs.len() > 1;
    let describe = |measure: &GatedMeasure| {
        let ComparisonColumn { cells, .. } =
            tables.iter().flat_map(|table| &table.columns).find(|column| column.key == measure.key)?;
        let (value, base) = (cells[index].value?, cells[0].value?);
        let change = if measure.is_higher_better { base - value } else { value - base };
        let matters = change > measure.min_amount && change > measure.min_share * base;
        (has_repeats && matters && cells[index].is_significant())
            .then(|| (measure.key, format!("{} against {}", cells[index].shown, cells[0].shown)))
    };
    GATED_MEASURES.iter().filter_map(describe).collect()
}

fn large_regressions(variant: &ServiceVariant, baseline: &ServiceVariant) -> Vec<(&'static str, String)> {
    let has_same_faults = variant.runs.len() == baseline.runs.len()
        && variant.runs.iter().zip(&baseline.runs).all(|(one, other)| have_same_faults(one, other));
    let describe = |LargeRegression { measure, value, baseline }| {
        let format = if measure == "availability" { format_percent } else { format_number };
        (measure, format!("{} against {}", format(value), format(baseline)))
    };
    let (figures, baseline_figures) = (typical_figures(variant), typical_figures(baseline));
    find_large_regressions(&figures, &baseline_figures, has_same_faults).into_iter().map(describe).collect()
}

/// Whether two runs met the same faults at the same times. How long each lasted is part of what is compared.
fn have_same_faults(one: &ComparedServiceRunFigures, other: &ComparedServiceRunFigures) -> bool {
    let is_same = |(one, other): (&FaultFiringSummary, &FaultFiringSummary)| {
        one.kind == other.kind && (one.start_s - other.start_s).abs() <= SAME_START_S
    };
    one.report.common.seed == other.report.common.seed
        || one.faults.len() == other.faults.len() && one.faults.iter().zip(&other.faults).all(is_same)
}

/// Takes the median of each figure over a variant's finished runs, so that one disturbed run decides nothing.
fn typical_figures(variant: &ServiceVariant) -> TypicalRunFigures {
    let median = |figure: fn(&ComparedServiceRunFigures) -> Option<f64>| {
        let mut values = variant.values(|run| figure(run).filter(|_| run.report.verdict.is_finished()));
        values.sort_by(f64::total_cmp);
        Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
    };
    TypicalRunFigures {
        seconds: median(|run| Some(run.report.common.seconds)).unwrap_or(0.0),
        faults: median(|run| Some(run.summary.faults)).unwrap_or(0.0),
        faulty_s: median(|run| Some(seconds_under_faults(run))).unwrap_or(0.0),
        availability: median(|run| Some(run.summary.availability()?.value)),
        throughput: median(|run| run.summary.throughput.filter(|_| run.summary.operations > 0.0)),
        latencies_ms: [
            median(|run| run.summary.p50_ms),
            median(|run| run.summary.p90_ms),
            median(|run| run.summary.p99_ms),
        ],
        downtime_s: median(|run| run.summary.downtime_s),
        recovery_s: median(|run| run.summary.recovery_s.or(run.summary.recovery_min_s)),
    }
}

/// For how much of the measured time any fault was in force.
fn seconds_under_faults(run: &ComparedServiceRunFigures) -> f64 {
    let run_end_s = run.report.common.seconds;
    let mut total_s = 0.0;
    let mut covered_until_s = 0f64;
    for fault in &run.faults {
        let end_s = fault.end_s.unwrap_or(run_end_s).min(run_end_s);
        total_s += (end_s - fault.start_s.max(covered_until_s)).max(0.0);
        covered_until_s = covered_until_s.max(end_s);
    }
    total_s
}
