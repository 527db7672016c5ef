//! Presents results files to people and to other programs. It never changes a results file.
//!
//! The `digest` crate reads a file's views into typed structs. The terminal summaries, the HTML, Markdown, JUnit and
//! JSON reports and the comparison of runs only lay that model out. Whether a run passed is always decided by
//! [`results::ResultsFile::verdict`].

#![forbid(unsafe_code)]

mod compare;
mod export;
mod format;
mod headline;
pub mod html;
mod jepsen_history;
mod json;
mod junit;
mod markdown;
mod report_tables;
mod results_report;
mod save;
mod terminal;
mod text_table;
mod verdict_text;

pub use compare::{ComparisonGateFindings, RunComparison};
pub use digest::service_rows::HistoryAnomalyRow;
pub use export::{QueryOutputBuilder, to_text};
pub use format::ReportFormat;
pub use humanize::{escape_control, pluralize};
pub use jepsen_history::jepsen_history;
pub use json::summary_json;
pub use report_tables::ReportTable;
pub use report_tables::anomalies::anomaly_paragraphs;
pub use results::to_json;
pub use results_report::{ReportOptions, ResultsReport};
pub use save::{write_atomically, write_to_stdout};
pub use terminal::{ServiceVerdictText, describe_injection, joint_verdict_text, service_verdict_text, summary_text};
pub use text_table::{to_cell, to_csv};
pub use verdict_text::plain_clause;
