//! The results file: one SQLite database a run. Its views are public, and the tables under them are not.

#![forbid(unsafe_code)]

mod file;
pub mod history;
mod query;
mod record;
mod schema;
mod statistics;

pub use file::ResultsFile;
pub use query::{Table, Value, check_expectation};
pub use record::{Campaign, Divergence, Injection, Outcome, Replayed, Route};
pub use statistics::faults_for_margin;
