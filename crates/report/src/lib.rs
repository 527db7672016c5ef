//! Shows results to people and to other programs. It only reads them.

#![forbid(unsafe_code)]

mod borderlines;
mod compare;
mod coverage;
mod digest;
mod export;
mod findings;
mod format;
pub mod html;
mod humanize;
mod injection;
mod json;
mod junit;
mod markdown;
mod report_tables;
mod save;
mod service;
mod summary;
mod tables;

pub use compare::RunComparison;
pub use digest::{ReportOptions, ReportStatus, ResultsReport};
pub use export::{QueryExport, to_text};
pub use format::ReportFormat;
pub use humanize::{escape_control, pluralize};
pub use injection::describe_injection;
pub use results::to_json;
pub use save::{write_atomically, write_to_stdout};
pub use service::service_text;
pub use summary::{summary_json, summary_text};
pub use tables::{to_cell, to_csv};
