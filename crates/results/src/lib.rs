//! The results file: one SQLite database a run. Its views are public, and the tables under them are not.

#![forbid(unsafe_code)]

mod campaign;
mod file;
pub mod history;
mod naming;
mod older;
mod origin;
mod out;
mod query;
mod record;
mod schema;
pub mod service;
pub mod significance;
mod statistics;

pub use file::{DEFAULT_VARIANT, ResultsFile};
pub use naming::{DEFAULT_DIRECTORY, Series};
pub use out::Out;
pub use query::{Rehearsal, Row, Table, Value, to_json};
pub use record::{Campaign, Cost, Divergence, Injection, Outcome, Replayed, Route};
pub use statistics::faults_for_margin;
