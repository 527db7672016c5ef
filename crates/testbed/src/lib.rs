//! Experiments on distributed services.
//!
//! An experiment [`file`] gives a [`layout`] of [`host`]s on an emulated [`network`]. The [`director`] starts the nodes,
//! runs the [`workload`], reads the [`sensors`] and fires the [`faults`]. All of it lives in namespaces under one
//! [`supervisor`], so the kernel removes it when the tool ends.

#![forbid(unsafe_code)]

mod control;
mod disk;
mod doctor;
mod faults;
mod file;
mod guard;
mod host;
mod layout;
mod network;
pub mod remote;
mod runner;
mod sensors;
mod supervisor;
mod workload;

pub use control::ControlListener;
pub use doctor::diagnose;
pub use file::values::{ConfigDuration, StringList};
pub use file::{ExperimentFile, ExperimentVariant, MAX_FILE_MIB, schema};
pub use host::external::{UndoOutcome, clean, scaffold_experiment};
pub use runner::{RunConfig, RunProgress};
pub use supervisor::{check_host_requirements, create_results, run};
