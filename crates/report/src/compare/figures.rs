//! The variants that are compared, and the cells, columns and tables that hold their figures.

use crate::report_tables::TableCell;
use digest::estimate::EstimateWithInterval;
use humanize::{escape_control, format_percent};
use results::significance::{self, Proportion};

const SIGNIFICANCE_LEVEL: f64 = 0.05;

/// One row of a comparison: a variant from one results file, with the figures of each of its repeated runs.
pub struct ComparedVariant<Run> {
    pub name: String,
    pub runs: Vec<Run>,
    pub has_unfinished_run: bool,
}

impl<Run> ComparedVariant<Run> {
    /// Returns a figure of each run that has it.
    pub fn values(&self, figure: impl Fn(&Run) -> Option<f64>) -> Vec<f64> {
        self.runs.iter().filter_map(figure).collect()
    }

    /// Adds up a count over the runs.
    pub fn total(&self, count: impl Fn(&Run) -> f64) -> f64 {
        self.runs.iter().map(count).sum()
    }

    /// Returns the mean of a figure over the runs, or `None` if any run lacks the figure.
    pub fn mean(&self, figure: impl Fn(&Run) -> Option<f64>) -> Option<f64> {
        let values = self.values(figure);
        significance::mean(&values).filter(|_| values.len() == self.runs.len())
    }
}

/// The value of one measure for one variant in a comparison.
#[derive(Default)]
pub struct ComparisonCell {
    pub value: Option<f64>,
    /// The low and the high end of the value's 95% confidence interval.
    pub interval: Option<[f64; 2]>,
    pub shown: TableCell,
    /// The p-value of the difference from the baseline, or `None` if that cannot be tested.
    pub p_value: Option<f64>,
}

impl ComparisonCell {
    pub fn is_significant(&self) -> bool {
        self.p_value.is_some_and(|p_value| p_value < SIGNIFICANCE_LEVEL)
    }

    /// Makes a cell that has neither an interval nor a test. A missing value is shown as a dash.
    pub fn plain(value: Option<f64>, format: impl Fn(f64) -> String) -> Self {
        Self { value, shown: value.map_or("-".into(), format).into(), ..Self::default() }
    }

    pub fn with_interval(
        estimate: Option<EstimateWithInterval>,
        format: impl Fn(f64) -> String,
        p_value: Option<f64>,
    ) -> Self {
        let Some(estimate) = estimate else { return Self::plain(None, format) };
        Self {
            value: Some(estimate.value),
            interval: Some([estimate.low, estimate.high]),
            shown: TableCell::with_interval(estimate, format),
            p_value,
        }
    }

    /// Makes the cell for a share, which is tested against the baseline's with Fisher's exact test.
    pub fn from_proportion(proportion: Proportion, baseline: Proportion) -> Self {
        let p_value = (baseline.total > 0.0).then(|| significance::fisher_exact_test(proportion, baseline));
        Self::with_interval(EstimateWithInterval::of_proportion(proportion), format_percent, p_value)
    }
}

/// One measure in a comparison, with a cell for each variant. The first cell is the baseline's.
pub struct ComparisonColumn {
    /// The measure's name, as the JSON output has it.
    pub key: String,
    pub cells: Vec<ComparisonCell>,
}

impl ComparisonColumn {
    pub fn new<Run>(
        key: &str,
        variants: &[ComparedVariant<Run>],
        cell: impl Fn(&ComparedVariant<Run>) -> ComparisonCell,
    ) -> Self {
        Self { key: key.into(), cells: variants.iter().map(cell).collect() }
    }

    pub fn heading(&self) -> String {
        escape_control(&self.key.replace('_', " "))
    }

    /// Returns whether the variant with this index has a higher value than the baseline.
    pub fn is_higher(&self, variant: usize) -> bool {
        self.cells[variant].value > self.cells[0].value
    }
}

/// The text above one table of a comparison.
#[derive(Clone)]
pub enum ComparisonTableCaption {
    Heading(String),
    /// Whole sentences that explain the table. A terminal breaks them at their line breaks.
    Explanation(&'static str),
}

impl ComparisonTableCaption {
    pub fn text(&self) -> &str {
        match self {
            Self::Heading(heading) => heading,
            Self::Explanation(sentences) => sentences,
        }
    }

    pub fn on_one_line(&self) -> String {
        self.text().replace('\n', " ")
    }
}

/// One table of a comparison, which holds related measures.
pub struct ComparisonTable {
    pub caption: ComparisonTableCaption,
    pub columns: Vec<ComparisonColumn>,
}

/// What keeps a comparison from passing `faultload compare --gate`, as sentences for the user.
#[derive(Default)]
pub struct ComparisonGateFindings {
    /// The ways in which a run is worse than the baseline.
    pub regressions: Vec<String>,
    /// The reasons why a regression could have gone unseen.
    pub inconclusive: Vec<String>,
}

/// The tables of a comparison, and the notes on how to read them.
pub struct ComparisonTablesAndNotes {
    pub sections: Vec<ComparisonTable>,
    pub notes: Vec<String>,
}
