//! Experiments on distributed services.
//!
//! An experiment [`file`] gives a [`layout`] of [`host`]s on an emulated [`network`]. The [`director`] starts the nodes,
//! runs the [`workload`], reads the [`sensors`] and fires the [`faults`]. All of it lives in namespaces under one
//! [`supervisor`], so the kernel removes it when the tool ends.

#![forbid(unsafe_code)]

mod control;
mod doctor;
mod faults;
mod file;
mod guard;
pub mod remote;
mod requirements;
mod runner;
mod sensors;
mod supervisor;

pub use control::ControlListener;
pub use doctor::diagnose;
pub use file::{ExperimentFile, ExperimentVariant, MAX_FILE_MIB, schema};
pub use runner::{RunConfig, RunProgress};
pub use supervisor::{check_host_requirements, create_results, run};
