//! The measures by which service experiments are compared. With repeats, each run is one observation.

use super::figures::{
    ComparedVariant, ComparisonCell, ComparisonColumn, ComparisonTable, ComparisonTableCaption,
    ComparisonTablesAndNotes,
};
use anyhow::Result;
use digest::estimate::EstimateWithInterval;
use digest::run::RunReport;
use digest::service_rows::{FaultFiringSummary, SensorSummary, UserMeasureRow};
use digest::summary::ServiceRunSummary;
use humanize::{format_count, format_number, format_percent};
use results::service::{BUILT_IN_SENSORS, RecoveryStatus, SafetyMeasure};
use results::significance::{self, Proportion};
use results::{ResultsFile, ServiceVerdict};
use std::collections::{BTreeMap, BTreeSet};

/// Figures by the names of their columns in the comparison.
type NamedFigures = BTreeMap<String, f64>;
/// A variant of a service experiment, with an observation for each of its repeats.
pub type ServiceVariant<'a> = ComparedVariant<ComparedServiceRunFigures<'a>>;

/// The figures of one run of a service experiment that a comparison uses.
pub struct ComparedServiceRunFigures<'a> {
    pub report: &'a RunReport,
    pub summary: &'a ServiceRunSummary,
    /// The faults that were applied, without repairs, in order of their start.
    pub faults: Vec<FaultFiringSummary>,
    /// The mean processor use of all nodes together.
    cpu_cores: Option<f64>,
    /// The mean memory use of all nodes together.
    memory_bytes: Option<f64>,
    /// The user's measures that are numbers.
    measures: NamedFigures,
    /// The mean and the maximum of each of the user's sensors.
    sensors: NamedFigures,
}

impl<'a> ComparedServiceRunFigures<'a> {
    /// Adds the faults, measures and sensors of the file's selected variant to that variant's summary.
    pub fn read(file: &ResultsFile, report: &'a RunReport, summary: &'a ServiceRunSummary) -> Result<Self> {
        let finite = |value: Option<f64>| value.filter(|value| value.is_finite());
        let mut faults = FaultFiringSummary::read_all(file)?;
        faults.retain(|firing| firing.applied && !firing.corrective);
        faults.sort_by(|one, other| one.start_s.total_cmp(&other.start_s));
        let mut observation = Self {
            report,
            summary,
            faults,
            cpu_cores: None,
            memory_bytes: None,
            measures: BTreeMap::new(),
            sensors: BTreeMap::new(),
        };
        for UserMeasureRow { name, number, .. } in UserMeasureRow::read_all(file)? {
            observation.measures.extend(finite(number).map(|number| (name, number)));
        }
        for SensorSummary { sensor, total, mean, most } in SensorSummary::read_all(file)? {
            match &*sensor {
                "cpu" => observation.cpu_cores = finite(total),
                "memory" => observation.memory_bytes = finite(total),
                name if BUILT_IN_SENSORS.contains(&name) => {}
                name => {
                    observation.sensors.extend(finite(mean).map(|mean| (format!("{name}_mean"), mean)));
                    observation.sensors.extend(finite(most).map(|most| (format!("{name}_most"), most)));
                }
            }
        }
        Ok(observation)
    }

    pub fn verdict(&self) -> ServiceVerdict {
        self.report.verdict.service_verdict()
    }
}

/// Whether a figure is a share from 0 to 1 or any other number, which decides its format and bounds its interval.
#[derive(Clone, Copy, PartialEq)]
enum ComparedValueKind {
    Share,
    Number,
}

/// Makes the column for the mean of a figure over those of each variant's runs that have it, tested with Welch's
/// t-test. A cell says so if that is not all of them.
fn mean_column(
    key: &str,
    variants: &[ServiceVariant],
    kind: ComparedValueKind,
    figure: impl Fn(&ComparedServiceRunFigures) -> Option<f64>,
) -> ComparisonColumn {
    let baseline = &variants[0];
    let format = if kind == ComparedValueKind::Share { format_percent } else { format_number };
    ComparisonColumn::new(key, variants, |variant| {
        let values = variant.values(&figure);
        let mean = significance::mean(&values);
        let p_value = significance::welch_t_test(&values, &baseline.values(&figure));
        let estimate = significance::estimate_mean(&values).map(EstimateWithInterval::from);
        let mut cell = match estimate.filter(|estimate| estimate.low < estimate.high) {
            Some(mut estimate) => {
                if kind == ComparedValueKind::Share {
                    estimate.high = estimate.high.min(1.0);
                }
                if values.iter().all(|&value| value >= 0.0) {
                    estimate.low = estimate.low.max(0.0);
                }
                ComparisonCell::with_interval(Some(estimate), format, p_value)
            }
            None => ComparisonCell { p_value, ..ComparisonCell::plain(mean, format) },
        };
        if (1..variant.runs.len()).contains(&values.len()) {
            let coverage = format!("{} of {} runs", values.len(), variant.runs.len());
            let parts = Vec::from_iter(cell.shown.annotation.take().into_iter().chain([coverage]));
            cell.shown.annotation = Some(parts.join("; "));
        }
        cell
    })
}

fn has_repeats(variants: &[ServiceVariant]) -> bool {
    variants.iter().all(|variant| variant.runs.len() > 1)
}

/// Makes the column for a share of the operations. Without repeats, each operation counts as an observation.
fn share_column(key: &str, variants: &[ServiceVariant], count: fn(&ServiceRunSummary) -> f64) -> ComparisonColumn {
    if has_repeats(variants) {
        return mean_column(key, variants, ComparedValueKind::Share, |run| {
            (run.summary.operations > 0.0).then(|| count(run.summary) / run.summary.operations)
        });
    }
    let share = |variant: &ServiceVariant| Proportion {
        hits: variant.total(|run| count(run.summary)),
        total: variant.total(|run| run.summary.operations),
    };
    ComparisonColumn::new(key, variants, |variant| ComparisonCell::from_proportion(share(variant), share(&variants[0])))
}

/// Makes a column for each of the user's figures that any run has, in the order of their names.
fn user_columns(
    variants: &[ServiceVariant],
    figures: for<'a> fn(&'a ComparedServiceRunFigures) -> &'a NamedFigures,
) -> Vec<ComparisonColumn> {
    let runs = variants.iter().flat_map(|variant| &variant.runs);
    let names: BTreeSet<_> = runs.flat_map(|run| figures(run).keys()).collect();
    let column =
        |name: &String| mean_column(name, variants, ComparedValueKind::Number, |run| figures(run).get(name).copied());
    names.into_iter().map(column).collect()
}

/// Computes the tables that compare service experiments. The first variant is the baseline.
pub fn compare(variants: &[ServiceVariant]) -> ComparisonTablesAndNotes {
    let number = |key: &str, figure: fn(&ComparedServiceRunFigures) -> Option<f64>| {
        mean_column(key, variants, ComparedValueKind::Number, figure)
    };
    let operation_count = |variant: &ServiceVariant| {
        let operations = variant.total(|run| run.summary.operations);
        ComparisonCell::plain((operations > 0.0).then_some(operations), format_count)
    };
    let operations = vec![
        ComparisonColumn::new("operations", variants, operation_count),
        share_column("availability", variants, |summary| summary.ok),
        share_column("wrong", variants, |summary| summary.wrong),
        number("throughput", |run| run.summary.throughput.filter(|_| run.summary.operations > 0.0)),
        number("p50_ms", |run| run.summary.p50_ms),
        number("p99_ms", |run| run.summary.p99_ms),
    ];
    let mut faults_and_cost = vec![
        number("faults", |run| (!run.report.could_not_start()).then_some(run.summary.faults)),
        number("downtime_s", |run| run.summary.downtime_s),
        number("recovery_s", |run| run.summary.recovery_s),
        number("lost_writes", |run| run.summary.lost_writes),
        number("violations", |run| run.summary.violations),
        number("linearizable", |run| run.summary.linearizable.map(f64::from)),
    ];
    // The other safety measures are nearly always zero, and get a column only when they are not.
    for measure in SafetyMeasure::ALL {
        let has_column = operations.iter().chain(&faults_and_cost).any(|column| column.key == measure.name());
        if !has_column && variants.iter().flat_map(|variant| &variant.runs).any(|run| run.report.has_violated(measure))
        {
            let figure = |run: &ComparedServiceRunFigures| run.report.summary_columns.get(measure.name())?.as_f64();
            faults_and_cost.push(mean_column(measure.name(), variants, ComparedValueKind::Number, figure));
        }
    }
    faults_and_cost.extend([number("cpu_cores", |run| run.cpu_cores), number("memory_bytes", |run| run.memory_bytes)]);
    let of_runs = if has_repeats(variants) { ", as means of the runs with their 95% intervals" } else { "" };
    let section = |title: &str, mut columns: Vec<ComparisonColumn>| {
        columns.retain(|column| column.cells.iter().any(|cell| cell.value.is_some()));
        ComparisonTable { caption: ComparisonTableCaption::Heading(format!("{title}{of_runs}")), columns }
    };
    let sections = vec![
        section("Operations", operations),
        section("Faults and cost", faults_and_cost),
        section("Measures", user_columns(variants, |run| &run.measures)),
        section("Sensors", user_columns(variants, |run| &run.sensors)),
    ];
    ComparisonTablesAndNotes { sections, notes: notes(variants) }
}

fn notes(variants: &[ServiceVariant]) -> Vec<String> {
    let mut notes = Vec::new();
    if !has_repeats(variants) {
        notes.push(
            "Of single runs only the shares are tested, as if operations were independent; --repeat 3 tests every \
             measure between runs."
                .into(),
        );
    }
    for variant in variants {
        if variant.runs.iter().any(|run| !run.report.verdict.is_finished() && !run.report.could_not_start()) {
            notes.push(format!("{} has a run that is unfinished.", variant.name));
        }
        for (status, words) in [
            (RecoveryStatus::Never, "it never recovered"),
            (RecoveryStatus::NotObserved, "the recovery was not observed"),
        ] {
            let count = variant.runs.iter().filter(|run| run.summary.recovery_status == Some(status)).count();
            match (count, variant.runs.len()) {
                (0, _) => {}
                (_, 1) => notes.push(format!("In {}, {words}.", variant.name)),
                (_, all) => notes.push(format!("In {count} of the {all} runs of {}, {words}.", variant.name)),
            }
        }
    }
    notes
}
