//! The typed model of a results file, from which the terminal summaries and every report format are made.
//!
//! Each row is read into a struct, so a misspelt or mistyped column is an error. A [`run::RunReport`] holds what is
//! quick to read about one run. The details, which take a pass over all of the run's injections or operations, are
//! read only for the formats that show them. Unless its documentation says otherwise, a function here reads the
//! variant that is selected in the file.

#![forbid(unsafe_code)]

pub mod borderlines;
pub mod campaign;
pub mod code_sites;
pub mod crash_states;
pub mod estimate;
pub mod findings;
pub mod injection_row;
mod invocation;
pub mod mechanisms;
pub mod name_map;
pub mod outcome_counts;
pub mod outcome_maps;
pub mod rows;
pub mod run;
pub mod service;
pub mod service_rows;
pub mod sources;
pub mod statistics;
pub mod summary;
pub mod timeline;
pub mod workloads;
