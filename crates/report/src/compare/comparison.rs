//! Groups runs into the variants to compare, and tests their differences.

use super::figures::{
    ComparedVariant, ComparisonColumn, ComparisonGateFindings, ComparisonTable, ComparisonTablesAndNotes,
};
use super::services::ComparedServiceRunFigures;
use super::{campaign_gate, campaigns, service_gate, services};
use crate::verdict_text::{VariantTally, strip_repeat_suffix, tally_runs};
use anyhow::{Context, Result, ensure};
use digest::run::RunReport;
use results::{DEFAULT_VARIANT, ResultsFile, significance};

/// A side-by-side comparison of several runs or variants, with their significant differences from a baseline.
pub struct RunComparison {
    /// The names of the compared variants, starting with the baseline.
    pub(super) names: Vec<String>,
    /// The joint verdict on each variant of a service experiment. It is empty for campaigns.
    pub(crate) tallies: Vec<VariantTally>,
    gate_findings: ComparisonGateFindings,
    pub(super) sections: Vec<ComparisonTable>,
    pub(crate) notes: Vec<String>,
}

/// Groups each file's runs by variant, so that repeats share a row. `observe` gives the figures of one run. With
/// several files, a variant's name includes its file's path.
fn group_variants<'a, Run>(
    files: &mut [ResultsFile],
    runs_by_file: &'a [Vec<RunReport>],
    observe: impl Fn(&mut ResultsFile, &'a RunReport) -> Result<Run>,
) -> Result<Vec<ComparedVariant<Run>>> {
    let is_only_file = files.len() == 1;
    let mut all_variants = Vec::new();
    for (file, runs) in files.iter_mut().zip(runs_by_file) {
        let stem = |run: &'a RunReport| strip_repeat_suffix(&run.common.variant);
        let has_one_variant = runs.iter().all(|run| stem(run) == stem(&runs[0]));
        let mut variants = Vec::<ComparedVariant<Run>>::new();
        for run in runs {
            let name = match stem(run) {
                // The repeats of a single campaign have nothing to be compared with but each other.
                _ if is_only_file && has_one_variant && run.campaign().is_some() => run.common.variant.clone(),
                stem if is_only_file => stem.into(),
                DEFAULT_VARIANT => run.path.clone(),
                stem => format!("{}:{stem}", run.path),
            };
            let index = variants.iter().position(|variant| variant.name == name).unwrap_or(variants.len());
            if index == variants.len() {
                variants.push(ComparedVariant { name, runs: Vec::new(), has_unfinished_run: false });
            }
            variants[index].runs.push(observe(file, run)?);
            variants[index].has_unfinished_run |= !run.verdict.is_finished();
        }
        all_variants.extend(variants);
    }
    Ok(all_variants)
}

/// Applies `--only` and `--baseline`, and so puts the baseline first.
fn choose_variants<Run>(
    mut variants: Vec<ComparedVariant<Run>>,
    only: &[String],
    baseline: Option<&str>,
) -> Result<Vec<ComparedVariant<Run>>> {
    let known = variants.iter().map(|variant| &*variant.name).collect::<Vec<_>>().join(", ");
    let find = |variants: &[ComparedVariant<Run>], name: &str, option: &str| {
        let index = variants.iter().position(|variant| variant.name == name);
        index.with_context(|| {
            format!("{option}: there is no {name} to compare, or it is named twice; choose from {known}")
        })
    };
    if !only.is_empty() {
        let mut chosen = Vec::new();
        for name in only {
            let index = find(&variants, name, "--only")?;
            chosen.push(variants.remove(index));
        }
        variants = chosen;
    }
    if let Some(name) = baseline {
        let index = find(&variants, name, "--baseline")?;
        variants[..=index].rotate_right(1);
    }
    ensure!(
        variants.iter().map(|variant| variant.runs.len()).sum::<usize>() > 1,
        "there is just one run to compare; give another file, or one that has variants"
    );
    Ok(variants)
}

impl RunComparison {
    /// Compares the variants in these files. If `only` is not empty, it names the variants to keep, in order. The
    /// baseline is the first variant unless `baseline` names another.
    pub fn from_files(files: &mut [ResultsFile], only: &[String], baseline: Option<&str>) -> Result<Self> {
        let runs_by_file = files.iter_mut().map(RunReport::read_all_summaries).collect::<Result<Vec<_>>>()?;
        Self::from_runs(files, &runs_by_file, only, baseline)
    }

    /// Compares variants as [`from_files`](Self::from_files) does, for a caller that has already read each file's runs.
    pub(crate) fn from_runs(
        files: &mut [ResultsFile],
        runs_by_file: &[Vec<RunReport>],
        only: &[String],
        baseline: Option<&str>,
    ) -> Result<Self> {
        const MIXED_KINDS: &str =
            "a campaign and a service experiment have no measure in common; give files of one kind";
        let is_service = files.first().is_some_and(ResultsFile::is_service);
        ensure!(files.iter().all(|file| file.is_service() == is_service), MIXED_KINDS);
        if is_service {
            let variants = group_variants(files, runs_by_file, |file, run| {
                file.select_variant(&run.common.variant)?;
                ComparedServiceRunFigures::read(file, run, &run.service().context(MIXED_KINDS)?.summary)
            })?;
            let variants = choose_variants(variants, only, baseline)?;
            let tallies = variants
                .iter()
                .map(|variant| tally_runs(&variant.name, &Vec::from_iter(variant.runs.iter().map(|run| run.report))));
            Ok(Self {
                tallies: tallies.collect(),
                ..Self::new(&variants, services::compare(&variants), service_gate::gate)
            })
        } else {
            let variants =
                group_variants(files, runs_by_file, |_, run| Ok(&run.campaign().context(MIXED_KINDS)?.summary))?;
            let variants = choose_variants(variants, only, baseline)?;
            Ok(Self::new(&variants, campaigns::compare(&variants), campaign_gate::gate))
        }
    }

    fn new<Run>(
        variants: &[ComparedVariant<Run>],
        ComparisonTablesAndNotes { mut sections, notes }: ComparisonTablesAndNotes,
        gate: fn(&[ComparedVariant<Run>], &[ComparisonTable]) -> ComparisonGateFindings,
    ) -> Self {
        apply_holm_correction(&mut sections);
        Self {
            names: variants.iter().map(|variant| variant.name.clone()).collect(),
            tallies: Vec::new(),
            gate_findings: gate(variants, &sections),
            sections,
            notes,
        }
    }

    /// Returns what keeps the comparison from passing the regression gate.
    pub fn gate_findings(&self) -> &ComparisonGateFindings {
        &self.gate_findings
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = &ComparisonColumn> {
        self.sections.iter().flat_map(|section| &section.columns)
    }

    /// Returns the measures in which the variant with this index differs significantly from the baseline.
    pub(super) fn significant_differences(&self, variant: usize) -> impl Iterator<Item = &ComparisonColumn> {
        self.columns().filter(move |column| column.cells[variant].is_significant())
    }
}

/// Corrects all p-values for multiple testing. The baseline's own cells are not tests, and lose their p-values.
fn apply_holm_correction(sections: &mut [ComparisonTable]) {
    let mut p_values = Vec::new();
    for column in sections.iter_mut().flat_map(|section| &mut section.columns) {
        column.cells[0].p_value = None;
        p_values.extend(column.cells.iter_mut().filter_map(|cell| cell.p_value.as_mut()));
    }
    let uncorrected: Vec<f64> = p_values.iter().map(|p_value| **p_value).collect();
    for (p_value, corrected) in p_values.into_iter().zip(significance::holm_correction(&uncorrected)) {
        *p_value = corrected;
    }
}
