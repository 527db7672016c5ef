//! The results file: one SQLite database a run. Its views are public, and the tables under them are not.

#![forbid(unsafe_code)]

mod campaign;
mod compat;
mod destination;
mod file;
mod provenance;
mod query;
mod record;
mod schema;
mod series;
pub mod service;
pub mod significance;
mod statistics;

pub use destination::ResultsDestination;
pub use file::{DEFAULT_VARIANT, ResultsFile};
pub use query::{QueryResult, QueryRow, SqlValidator, Value, to_json};
pub use record::{
    CampaignMetadata, ExecutionRoute, GoldenRunCost, GoldenRunDivergence, InjectionOutcome, InjectionRecord,
    ReplayResult,
};
pub use series::{DEFAULT_DIRECTORY, ResultsFileSeries};
pub use statistics::faults_for_margin;
