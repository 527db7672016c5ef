//! The workloads of a service experiment: clients that send operations at a fixed rate and record each result.
//!
//! The load is an open loop, so operations are sent when they are due, whether or not earlier ones were answered. Each
//! workload runs on a thread of its own, in the network namespace of the workload's host.
//!
//! Each kind of workload is one file in `kinds`, with its keys and a driver for its protocol. The `generator` does the
//! rest for all of them: pacing, connection pools, timeouts and recording. The kinds `postgres` and `mysql` share the
//! driver in `sql`.

#![forbid(unsafe_code)]

mod check_keys;
mod common_keys;
mod config;
mod control;
mod driver;
mod generator;
mod kind;
mod kinds;
mod parameters;
mod sql;
mod thread;

pub use common_keys::CommonWorkloadKeys;
pub use config::WorkloadConfig;
pub use control::{RateFaultAdjustment, SettlingProgress, WorkloadControl};
pub use generator::{FinalPhaseRequest, NodeDownCause, NodeEndState, WorkloadStepRequest};
pub use thread::{WorkloadHandle, WorkloadStartContext};
