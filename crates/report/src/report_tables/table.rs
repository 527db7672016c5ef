//! A table in a form that can be rendered as HTML or as Markdown.

use digest::estimate::EstimateWithInterval;
use humanize::{format_percent, sanitize_line};
use std::fmt;

/// The length of the longest word that a figure may have in it.
const MAX_UNIT_BYTES: usize = 5;
/// What a column of figures may have in the place of one.
const WORDS_FOR_NO_FIGURE: [&str; 3] = ["", "never", "not observed"];

/// A table of a report, in a form that can be rendered as HTML or as Markdown.
pub struct ReportTable {
    pub header: Vec<String>,
    pub rows: Vec<Vec<TableCell>>,
}

/// One cell of a report's table. As plain text it reads `text (annotation) mark`.
#[derive(Clone, Default)]
pub struct TableCell {
    pub text: String,
    /// A detail of the figure in `text`, such as its confidence interval. HTML shows it in small type underneath.
    pub annotation: Option<String>,
    /// A sign after the figure, such as the arrow that marks a significant difference.
    pub mark: Option<char>,
}

impl TableCell {
    /// Makes a cell that shows a value with its interval. `format` may add a percent sign, which only the value keeps.
    pub fn with_interval(estimate: EstimateWithInterval, format: impl Fn(f64) -> String) -> Self {
        let bare = |end: f64| format(end).trim_end_matches('%').to_owned();
        let interval = format!("{} to {}", bare(estimate.low), bare(estimate.high));
        Self { text: format(estimate.value), annotation: Some(interval), mark: None }
    }
}

impl From<String> for TableCell {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl fmt::Display for TableCell {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(&self.text)?;
        if let Some(annotation) = &self.annotation {
            write!(output, " ({annotation})")?;
        }
        if let Some(mark) = self.mark {
            write!(output, " {mark}")?;
        }
        Ok(())
    }
}

/// Formats the confidence interval of a share, as in `12.3 to 14.5%`.
pub fn format_interval(share: EstimateWithInterval) -> String {
    format!("{} to {}", format_percent(share.low).trim_end_matches('%'), format_percent(share.high))
}

impl ReportTable {
    /// Makes a table whose text is on single lines, of bounded length and free of control codes.
    pub fn new<C: Into<TableCell>>(header: &[&str], rows: impl IntoIterator<Item = Vec<C>>) -> Self {
        let sanitized = |cell: C| {
            let cell: TableCell = cell.into();
            TableCell { text: sanitize_line(&cell.text, 300), ..cell }
        };
        Self {
            header: header.iter().map(|name| sanitize_line(name, 80)).collect(),
            rows: rows.into_iter().map(|row| row.into_iter().map(sanitized).collect()).collect(),
        }
    }

    /// Returns whether all cells of a column look like figures, which are aligned to the right. The first column names
    /// the rows, and never counts as figures.
    pub fn is_numeric(&self, column: usize) -> bool {
        let is_figure = |TableCell { text, .. }: &TableCell| {
            // A long word, as in "1 process killed", shows prose. Figures have only short ones, such as units.
            let is_prose = text.split(|letter: char| !letter.is_alphabetic()).any(|word| word.len() > MAX_UNIT_BYTES);
            WORDS_FOR_NO_FIGURE.contains(&text.as_str())
                || !is_prose && text.starts_with(|first: char| first.is_ascii_digit() || first == '-')
        };
        column > 0 && self.rows.iter().filter_map(|row| row.get(column)).all(is_figure)
    }
}
