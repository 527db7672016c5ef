//! Runs or variants side by side, with the differences from a baseline that are more than chance.

mod campaigns;
mod services;

use crate::digest::NamedRow;
use crate::humanize::{escape_control, format_number, format_percent};
use crate::report_tables::ReportTable;
use crate::tables::align_columns;
use anyhow::{Context, Result, ensure};
use results::significance::{self, Proportion};
use results::{DEFAULT_VARIANT, ResultsFile};
use serde_json::{Map, Value as Json, json};

const SIGNIFICANCE_LEVEL: f64 = 0.05;

/// A variant of one file, with the figures of each of its runs.
struct ComparedVariant {
    name: String,
    runs: Vec<Map<String, Json>>,
}

impl ComparedVariant {
    fn values(&self, column: &str) -> Vec<f64> {
        self.runs.iter().filter_map(|run| run.get(column)?.as_f64()).collect()
    }

    fn is_unfinished(&self) -> bool {
        self.values("finished").contains(&0.0)
            || (self.mean("planned").is_some() && self.total("faults") < self.total("planned"))
    }

    fn total(&self, column: &str) -> f64 {
        self.values(column).iter().fold(0.0, |sum, value| sum + value)
    }

    /// Unknown if any run lacks it: a recovery that never came is not to be left out.
    fn mean(&self, column: &str) -> Option<f64> {
        significance::mean(&self.values(column)).filter(|_| self.values(column).len() == self.runs.len())
    }
}

/// One figure of one subject.
#[derive(Default)]
struct ComparisonCell {
    value: Option<f64>,
    interval: Option<[f64; 2]>,
    text: String,
    /// That it is the baseline's but for chance, if that can be tested.
    p_value: Option<f64>,
}

impl ComparisonCell {
    fn is_significant(&self) -> bool {
        self.p_value.is_some_and(|p| p < SIGNIFICANCE_LEVEL)
    }

    fn plain(value: Option<f64>, show: impl Fn(f64) -> String) -> Self {
        Self { value, text: value.map_or("-".into(), show), ..Self::default() }
    }

    fn with_interval(estimate: Option<[f64; 3]>, show: impl Fn(f64) -> String, p: Option<f64>) -> Self {
        let Some([value, low, high]) = estimate else { return Self::plain(None, show) };
        let text =
            format!("{} ({} to {})", show(value), show(low).trim_end_matches('%'), show(high).trim_end_matches('%'));
        Self { value: Some(value), interval: Some([low, high]), text, p_value: p }
    }

    fn from_proportion(own: Proportion, baseline: Proportion) -> Self {
        let p = (baseline.total > 0.0).then(|| significance::fisher_exact_test(own, baseline));
        Self::with_interval(own.estimate(), format_percent, p)
    }
}

/// A measure, with a cell for each subject.
struct ComparisonColumn {
    key: String,
    cells: Vec<ComparisonCell>,
}

impl ComparisonColumn {
    fn heading(&self) -> String {
        escape_control(&self.key.replace('_', " "))
    }

    fn new(key: &str, subjects: &[ComparedVariant], cell: impl Fn(&ComparedVariant) -> ComparisonCell) -> Self {
        Self { key: key.into(), cells: subjects.iter().map(cell).collect() }
    }
}

struct ComparisonSection {
    title: String,
    columns: Vec<ComparisonColumn>,
}

pub struct RunComparison {
    /// The first is the baseline.
    names: Vec<String>,
    unfinished: Vec<String>,
    sections: Vec<ComparisonSection>,
    notes: Vec<String>,
}

/// Without the `#2` of a repeat.
fn strip_repeat_suffix(variant: &str) -> &str {
    variant.rsplit_once('#').filter(|(_, round)| round.parse::<u32>().is_ok()).map_or(variant, |(stem, _)| stem)
}

/// Those of one file, whose name they bear if there are others.
fn load_variants(file: &mut ResultsFile, summaries: Vec<NamedRow>, is_alone: bool) -> Result<Vec<ComparedVariant>> {
    let variants: Vec<_> = summaries.iter().map(|summary| summary.text("variant").to_owned()).collect();
    let mut subjects = Vec::<ComparedVariant>::new();
    let has_several = variants.iter().any(|variant| strip_repeat_suffix(variant) != strip_repeat_suffix(&variants[0]));
    for (variant, NamedRow(mut run)) in variants.iter().zip(summaries) {
        file.select_variant(variant)?;
        if file.is_service() {
            run.extend(services::sensor_and_measure_columns(file)?);
        }
        let path = file.path().display();
        let name = match strip_repeat_suffix(variant) {
            // Repeats of one campaign can only be compared with each other.
            _ if is_alone && !has_several && !file.is_service() => variant.clone(),
            stem if is_alone => stem.into(),
            DEFAULT_VARIANT => path.to_string(),
            stem => format!("{path}:{stem}"),
        };
        match subjects.iter_mut().find(|subject| subject.name == name) {
            Some(subject) => subject.runs.push(run),
            None => subjects.push(ComparedVariant { name, runs: vec![run] }),
        }
    }
    Ok(subjects)
}

impl RunComparison {
    /// `only` keeps those subjects, in that order. The baseline is the first unless one is named.
    pub fn from_files(files: &mut [ResultsFile], only: &[String], baseline: Option<&str>) -> Result<Self> {
        let summaries = files.iter().map(NamedRow::summaries).collect::<Result<_>>()?;
        Self::from_summaries(files, summaries, only, baseline)
    }

    /// For a caller that has read each file's `summaries` already.
    pub(crate) fn from_summaries(
        files: &mut [ResultsFile],
        summaries: Vec<Vec<NamedRow>>,
        only: &[String],
        baseline: Option<&str>,
    ) -> Result<Self> {
        let (is_alone, is_service) = (files.len() == 1, files.first().is_some_and(ResultsFile::is_service));
        ensure!(
            files.iter().all(|file| file.is_service() == is_service),
            "a campaign and a service experiment have no measure in common; give files of one kind"
        );
        let mut subjects = Vec::new();
        for (file, summaries) in files.iter_mut().zip(summaries) {
            subjects.extend(load_variants(file, summaries, is_alone)?);
        }
        let known = subjects.iter().map(|subject| &*subject.name).collect::<Vec<_>>().join(", ");
        let find = |subjects: &[ComparedVariant], name: &str, option: &str| {
            let found = subjects.iter().position(|subject| subject.name == name);
            found.with_context(|| {
                format!("{option}: there is no {name} to compare, or it is named twice; choose from {known}")
            })
        };
        if !only.is_empty() {
            let chosen = only.iter().map(|name| Ok(subjects.remove(find(&subjects, name, "--only")?)));
            subjects = chosen.collect::<Result<_>>()?;
        }
        if let Some(name) = baseline {
            let place = find(&subjects, name, "--baseline")?;
            subjects[..=place].rotate_right(1);
        }
        ensure!(
            subjects.iter().map(|subject| subject.runs.len()).sum::<usize>() > 1,
            "there is just one run to compare; give another file, or one that has variants"
        );
        let (sections, notes) = if is_service { services::compare(&subjects) } else { campaigns::compare(&subjects) };
        let unfinished = subjects.iter().filter(|it| it.is_unfinished()).map(|it| it.name.clone()).collect();
        let mut comparison =
            Self { names: subjects.into_iter().map(|subject| subject.name).collect(), unfinished, sections, notes };
        comparison.apply_holm_correction();
        Ok(comparison)
    }

    fn apply_holm_correction(&mut self) {
        let mut tested = Vec::new();
        for column in self.sections.iter_mut().flat_map(|section| &mut section.columns) {
            column.cells[0].p_value = None;
            tested.extend(column.cells.iter_mut().filter_map(|cell| cell.p_value.as_mut()));
        }
        let corrected = significance::holm_correction(&tested.iter().map(|p| **p).collect::<Vec<_>>());
        tested.into_iter().zip(corrected).for_each(|(p, corrected)| *p = corrected);
    }

    fn columns(&self) -> impl Iterator<Item = &ComparisonColumn> {
        self.sections.iter().flat_map(|section| &section.columns)
    }

    /// The measures in which a subject differs significantly, each with whether it is higher than the baseline's.
    fn significant_differences(&self, subject: usize) -> impl Iterator<Item = (&ComparisonColumn, bool)> {
        let is_significant = move |column: &&ComparisonColumn| column.cells[subject].is_significant();
        self.columns()
            .filter(is_significant)
            .map(move |column| (column, column.cells[subject].value > column.cells[0].value))
    }

    /// Each way in which a subject is significantly worse than the baseline, or breaks a promise that the baseline keeps.
    /// An unfinished run shows neither, and so counts too.
    pub fn regressions(&self) -> Vec<String> {
        const GOOD: [&str; 3] = ["availability", "throughput", "correct"];
        const BAD: [&str; 12] = [
            "weighted_violations",
            "wrong",
            "p50_ms",
            "p99_ms",
            "downtime_s",
            "recovery_s",
            "lost_writes",
            "violations",
            "silent",
            "leaked",
            "damaged",
            "hang",
        ];
        let mut found =
            Vec::from_iter(self.unfinished.iter().map(|name| format!("{} is unfinished", escape_control(name))));
        for subject in 1..self.names.len() {
            let is_worse = |(column, is_higher): &(&ComparisonColumn, bool)| {
                if *is_higher { &BAD[..] } else { &GOOD }.contains(&&*column.key)
            };
            // Once is enough for these.
            let is_broken = |ComparisonColumn { key, cells }: &&ComparisonColumn| match (
                &**key,
                cells[0].value,
                cells[subject].value,
            ) {
                ("lost_writes" | "violations", Some(0.0), own) => own != Some(0.0),
                ("linearizable", Some(1.0), own) => own != Some(1.0),
                ("recovery_s", Some(_), own) => own.is_none(),
                _ => false,
            };
            let worse = self
                .significant_differences(subject)
                .filter(is_worse)
                .map(|(column, _)| column)
                .filter(|it| !is_broken(it));
            for ComparisonColumn { key, cells } in worse.chain(self.columns().filter(is_broken)) {
                found.push(format!(
                    "{} is worse in {key}: {} against {}",
                    escape_control(&self.names[subject]),
                    cells[subject].text,
                    cells[0].text
                ));
            }
        }
        found
    }

    /// Each section's title and rows, the first of which is the header. `show` gets a cell and the baseline's.
    fn tables(&self, show: impl Fn(&ComparisonCell, &ComparisonCell) -> String) -> Vec<(&str, Vec<Vec<String>>)> {
        let rows = |columns: &[ComparisonColumn]| {
            let header = [String::new()].into_iter().chain(columns.iter().map(ComparisonColumn::heading)).collect();
            let row = |(subject, name): (usize, &String)| {
                let cells = columns.iter().map(|ComparisonColumn { cells, .. }| show(&cells[subject], &cells[0]));
                [escape_control(name)].into_iter().chain(cells).collect()
            };
            [header].into_iter().chain(self.names.iter().enumerate().map(row)).collect()
        };
        let filled = self.sections.iter().filter(|section| !section.columns.is_empty());
        filled.map(|ComparisonSection { title, columns }| (&**title, rows(columns))).collect()
    }

    /// A title, and for each subject but the baseline how it differs.
    fn difference_summary(&self) -> Option<(String, Vec<Vec<String>>)> {
        let verdict = |subject: usize| {
            let list = |word: &str, wanted: bool| {
                let found = self.significant_differences(subject).filter(|&(_, is_higher)| is_higher == wanted);
                let keys: Vec<_> = found.map(|(column, _)| column.heading()).collect();
                (!keys.is_empty()).then(|| format!("{word}: {}", keys.join(", ")))
            };
            let found: Vec<_> = [list("lower", false), list("higher", true)].into_iter().flatten().collect();
            let is_tested = self.columns().any(|column| column.cells[subject].p_value.is_some());
            let otherwise = if is_tested { "none" } else { "nothing could be tested" };
            vec![
                escape_control(&self.names[subject]),
                if found.is_empty() { otherwise.into() } else { found.join("; ") },
            ]
        };
        let title = format!("Significant differences from {}, at 95% for all together", escape_control(&self.names[0]));
        (self.names.len() > 1).then(|| (title, (1..self.names.len()).map(verdict).collect()))
    }

    /// With an arrow on each figure that is significantly above or below the baseline's.
    pub(crate) fn report_tables(&self) -> Vec<(String, ReportTable)> {
        let show = |cell: &ComparisonCell, baseline: &ComparisonCell| match cell.is_significant() {
            true => format!("{} {}", cell.text, if cell.value > baseline.value { '▲' } else { '▼' }),
            false => cell.text.clone(),
        };
        let sheet = |(title, mut rows): (&str, Vec<Vec<String>>)| {
            rows[0][0] = "run".into();
            (title.replace('\n', " "), ReportTable { header: rows.remove(0), rows })
        };
        let verdicts = self
            .difference_summary()
            .map(|(title, rows)| (title, ReportTable::new(&["run", "▲ higher or ▼ lower"], rows)));
        self.tables(show).into_iter().map(sheet).chain(verdicts).collect()
    }

    pub(crate) fn notes(&self) -> &[String] {
        &self.notes
    }

    pub fn text(&self) -> String {
        let table = |title: &str, mut rows: Vec<Vec<String>>, has_figures: bool| {
            rows.iter_mut().for_each(|row| row[0].insert_str(0, "  "));
            format!("{title}\n{}", align_columns(&rows, |column| has_figures && column > 0))
        };
        let tables =
            self.tables(|cell, _| cell.text.clone()).into_iter().map(|(title, rows)| table(title, rows, true) + "\n");
        let verdicts = self.difference_summary().map(|(title, rows)| table(&title, rows, false));
        tables
            .chain(verdicts)
            .chain(self.notes.iter().map(|note| format!("Note: {}\n", escape_control(note))))
            .collect()
    }

    pub fn json(&self) -> Json {
        let run = |(subject, name): (usize, &String)| {
            let mut figures = Map::from_iter([("name".into(), json!(name))]);
            for ComparisonColumn { key, cells } in self.columns() {
                figures.insert(key.clone(), json!(cells[subject].value));
                for (end, value) in ["low", "high"].into_iter().zip(cells[subject].interval.into_iter().flatten()) {
                    figures.insert(format!("{key}_{end}"), json!(value));
                }
            }
            figures
        };
        let differences = (1..self.names.len()).flat_map(|subject| {
            self.significant_differences(subject).map(move |(ComparisonColumn { key, cells }, _)| {
                let (own, name) = (&cells[subject], &self.names[subject]);
                json!({"name": name, "measure": key, "value": own.value, "baseline": cells[0].value, "p": own.p_value})
            })
        });
        json!({
            "baseline": self.names[0],
            "runs": self.names.iter().enumerate().map(run).collect::<Vec<_>>(),
            "significant": differences.collect::<Vec<_>>(),
            "notes": self.notes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_after_the_sign_is_a_repeat() {
        assert_eq!(["a#2", "c#", "a#b"].map(strip_repeat_suffix), ["a", "c#", "a#b"]);
    }
}
