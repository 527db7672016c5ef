//! Runs fault injection experiments on distributed services.
//!
//! An [`ExperimentFile`] is read and checked as a whole, and gives one or more variants. For each run of a variant,
//! the supervisor forks a sandboxed process with a host for each node. In that process the runner starts the nodes,
//! the workload and the sensors, and the scheduler fires the faults. Everything lives in that process's namespaces, so
//! the kernel removes it however the run ends.
//!
//! The modules form layers, each of which uses only earlier ones: `file`; `run`, the state that all tasks share;
//! `nodes`; `sensors`, `guard` and `wire`; `controller`; `injection`; `control`, `agent` and `workload_phases`;
//! `runner`; `supervisor`.

#![forbid(unsafe_code)]

mod agent;
mod control;
mod controller;
mod doctor;
mod file;
mod guard;
mod injection;
mod nodes;
pub mod remote;
mod requirements;
mod run;
mod runner;
mod sensors;
mod supervisor;
mod trigger_placement;
mod wire;
mod workload_impact;
mod workload_phases;

pub use control::ControlApiListener;
pub use doctor::diagnose;
pub use file::{
    ExperimentFile, ExperimentPurpose, ExperimentVariant, MAX_FILE_MIB, NodeGroupOutline, ServiceOutline,
    fault_kind_names, schema,
};
pub use requirements::check_host_requirements;
pub use runner::{ServiceRunConfig, ServiceRunProgress};
pub use supervisor::{create_results, register_run, run};
