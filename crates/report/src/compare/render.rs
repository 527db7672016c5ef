//! Lays a comparison out as text for a terminal, as tables for the reports, and as JSON.

use super::comparison::RunComparison;
use super::figures::{ComparisonColumn, ComparisonTable, ComparisonTableCaption};
use crate::report_tables::{ReportTable, TableCell};
use crate::text_table::titled_table;
use crate::verdict_text::VariantTally;
use humanize::escape_control;
use serde_json::{Map, Value as Json, json};

const SAFETY_TITLE: &str = "Safety";

impl RunComparison {
    fn sections_with_figures(&self) -> impl Iterator<Item = &ComparisonTable> {
        self.sections.iter().filter(|section| !section.columns.is_empty())
    }

    /// Makes a row for each variant: its name, and then what `cell` gives for each column and the variant's index.
    fn rows<C: From<String>>(
        &self,
        section: &ComparisonTable,
        cell: impl Fn(&ComparisonColumn, usize) -> C,
    ) -> Vec<Vec<C>> {
        let row = |(variant, name): (usize, &String)| {
            let mut cells = vec![escape_control(name).into()];
            cells.extend(section.columns.iter().map(|column| cell(column, variant)));
            cells
        };
        self.names.iter().enumerate().map(row).collect()
    }

    /// Lists the measures in which one variant is significantly lower or higher than the baseline.
    fn describe_differences(&self, variant: usize) -> String {
        let mut lists = Vec::new();
        for (direction, is_higher) in [("lower", false), ("higher", true)] {
            let columns = self.significant_differences(variant).filter(|column| column.is_higher(variant) == is_higher);
            let headings: Vec<_> = columns.map(ComparisonColumn::heading).collect();
            if !headings.is_empty() {
                lists.push(format!("{direction}: {}", headings.join(", ")));
            }
        }
        if !lists.is_empty() {
            lists.join("; ")
        } else if self.columns().any(|column| column.cells[variant].p_value.is_some()) {
            "none".into()
        } else {
            "nothing could be tested".into()
        }
    }

    /// Returns the title and the rows of the table of significant differences, unless there is only the baseline.
    fn difference_summary(&self) -> Option<(String, Vec<Vec<String>>)> {
        let row = |variant: usize| vec![escape_control(&self.names[variant]), self.describe_differences(variant)];
        let title = format!("Significant differences from {}, at 95% for all together", escape_control(&self.names[0]));
        (self.names.len() > 1).then(|| (title, (1..self.names.len()).map(row).collect()))
    }

    /// Makes a row for each variant of a service experiment, with its verdict and its safety violations.
    fn safety_rows(&self) -> Vec<Vec<String>> {
        let row =
            |tally: &VariantTally| vec![escape_control(&tally.name), tally.verdict.name().into(), tally.text.clone()];
        self.tallies.iter().map(row).collect()
    }

    /// Returns the comparison's tables, with an arrow on each figure that is significantly above or below the
    /// baseline's.
    pub(crate) fn report_tables(&self) -> Vec<(ComparisonTableCaption, ReportTable)> {
        let marked_cell = |column: &ComparisonColumn, variant: usize| {
            let cell = &column.cells[variant];
            let arrow = if column.is_higher(variant) { '▲' } else { '▼' };
            TableCell { mark: cell.is_significant().then_some(arrow), ..cell.shown.clone() }
        };
        let mut tables = Vec::new();
        if !self.tallies.is_empty() {
            let table = ReportTable::new(&["run", "verdict", "safety"], self.safety_rows());
            tables.push((ComparisonTableCaption::Heading(SAFETY_TITLE.into()), table));
        }
        for section in self.sections_with_figures() {
            let table = ReportTable { header: header("run", section), rows: self.rows(section, marked_cell) };
            tables.push((section.caption.clone(), table));
        }
        if let Some((title, rows)) = self.difference_summary() {
            tables.push((
                ComparisonTableCaption::Heading(title),
                ReportTable::new(&["run", "▲ higher or ▼ lower"], rows),
            ));
        }
        tables
    }

    /// Renders the comparison for a terminal.
    pub fn text(&self) -> String {
        let mut text = titled_table(SAFETY_TITLE, self.safety_rows(), |_| false);
        if !text.is_empty() {
            text += "\n";
        }
        for section in self.sections_with_figures() {
            let mut rows = vec![header("", section)];
            rows.extend(self.rows(section, |column, variant| column.cells[variant].shown.to_string()));
            text += &titled_table(section.caption.text(), rows, |column| column > 0);
            text += "\n";
        }
        if let Some((title, rows)) = self.difference_summary() {
            text += &titled_table(&title, rows, |_| false);
        }
        for note in &self.notes {
            text += &format!("Note: {}\n", escape_control(note));
        }
        text
    }

    pub fn json(&self) -> Json {
        let mut runs = Vec::new();
        let mut significant = Vec::new();
        for (variant, name) in self.names.iter().enumerate() {
            let mut figures = Map::from_iter([("name".into(), json!(name))]);
            if let Some(tally) = self.tallies.get(variant) {
                figures.extend([("verdict".into(), json!(tally.verdict.name())), ("safety".into(), json!(tally.text))]);
            }
            for ComparisonColumn { key, cells } in self.columns() {
                figures.insert(key.clone(), json!(cells[variant].value));
                if let Some([low, high]) = cells[variant].interval {
                    figures.insert(format!("{key}_low"), json!(low));
                    figures.insert(format!("{key}_high"), json!(high));
                }
            }
            runs.push(figures);
            for ComparisonColumn { key, cells } in self.significant_differences(variant) {
                significant.push(json!({
                    "name": name,
                    "measure": key,
                    "value": cells[variant].value,
                    "baseline": cells[0].value,
                    "p": cells[variant].p_value,
                }));
            }
        }
        json!({"baseline": self.names[0], "runs": runs, "significant": significant, "notes": self.notes})
    }
}

fn header(first_heading: &str, section: &ComparisonTable) -> Vec<String> {
    [first_heading.to_owned()].into_iter().chain(section.columns.iter().map(ComparisonColumn::heading)).collect()
}
