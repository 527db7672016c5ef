//! The results file: one SQLite database for each run, with its migrations, typed queries, statistics and the verdict.
//!
//! The file's views are public, and the tables under them are private to this crate. A run only records what happened,
//! and [`ResultsFile::verdict`] judges it afterwards from the file alone.

#![forbid(unsafe_code)]

mod campaign;
mod condition;
mod destination;
mod file;
mod json;
mod lock;
mod migration;
mod provenance;
mod query;
mod record;
mod rows;
mod schema;
mod series;
pub mod service;
pub mod significance;
mod sqlite;
mod statistics;
#[cfg(test)]
mod tests;
mod verdict;

pub use destination::ResultsDestination;
pub use file::{DEFAULT_VARIANT, ResultsFile};
pub use query::{QueryResult, SqlValidator, UnknownSqlNameError, Value, to_json};
pub use record::campaign::{
    CampaignMetadata, FaultedRunStrategy, FindingSeverity, GoldenRunCost, GoldenRunDivergence, InjectionOutcome,
    InjectionRecord, MemoryRegionKind, RecordedFaultModelKind, ReplayResult,
};
pub use record::crash::{CallPersistence, CrashStateCall, FILE_SYSTEM_NAMES};
pub use record::interleaving::{InterleavingStep, InterleavingStepRole, ShrunkInterleaving};
pub use rows::{HexAddress, SqlRowReader};
pub use series::{DEFAULT_DIRECTORY, NumberedResultsFiles};
pub use statistics::faults_for_margin;
pub use verdict::{
    CheckedExpectation, InconclusiveReason, RunFailureReason, ServiceVerdict, ServiceVerdictDetails, Verdict,
    VerdictStatus,
};
