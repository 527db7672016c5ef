//! Experiments on distributed services.
//!
//! An experiment [`file`] gives a [`layout`] of [`host`]s on an emulated [`network`]. The [`director`] starts the nodes,
//! runs the [`workload`], reads the [`sensors`] and fires the [`faults`]. All of it lives in namespaces under one
//! [`supervisor`], so the kernel removes it when the tool ends.

#![forbid(unsafe_code)]

mod control;
mod director;
mod disk;
mod doctor;
mod faults;
mod file;
mod guard;
mod host;
mod layout;
mod network;
pub mod remote;
mod sensors;
mod supervisor;
mod workload;

pub use control::Door;
pub use director::{Progress, Script};
pub use doctor::diagnose;
pub use file::values::{Texts, Time};
pub use file::{ExperimentFile, MOST_MIB, Variant, schema};
pub use host::existing::{Leftover, clean, first_experiment};
pub use supervisor::{check_means, create_results, run};
