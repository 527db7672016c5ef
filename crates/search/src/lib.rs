//! Searches for schedules of faults that break a service, and shrinks those that it finds.
//!
//! A search is a series of ordinary experiments. The modules form layers, each of which uses only earlier ones:
//!
//! - `schedule` is the data: the faults to choose from, a schedule of them, and the space of permitted schedules.
//! - `planning` decides which schedule to run next from the outcomes so far. It does no I/O, so a search is resumed by
//!   replaying its journal.
//! - `trial` turns a schedule into an experiment file, runs such files side by side, and reads their outcomes.
//! - `summary` says what a search has found and covered, and `store` keeps that in a directory with the journal.
//! - `local` and `cluster` drive a search on this machine, or as the tasks of a batch job.

#![forbid(unsafe_code)]

mod cluster;
mod local;
mod planning;
mod schedule;
mod setup;
mod store;
mod summary;
mod trial;

pub use cluster::{ClusterSearch, TASK_COMMAND, serve_task};
pub use local::{SearchObserver, run_locally};
pub use planning::Strategy;
pub use setup::{SearchOptions, SearchSetup, validate_table};
pub use store::unused_directory;
pub use summary::{FailureSummary, SearchStatus, SearchSummary, SearchVerdict};
