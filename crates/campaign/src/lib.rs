//! Fault injection campaigns on one unmodified program.
//!
//! The [`coordinator`] stays outside, hands out faults and stores rows. Each [`worker`] lives in a sandbox, where it
//! makes [`run`]s of the program on a repeatable [`kernel`] (or, in timed mode, a [`crowd`] of processes), strikes
//! them by a fault of the [`models`] as the [`plan`] orders, and gives a [`verdict`].

#![forbid(unsafe_code)]

mod backtrace;
mod coordinator;
mod globs;
mod kernel;
pub mod live;
mod models;
mod objects;
mod os_text;
mod outcome;
mod plan;
mod run;
mod shard;
mod spec;
mod timed;
mod worker;

pub use coordinator::{
    CampaignJob, DoctorFinding, PreparedCampaign, ShardCollector, debug, diagnose, find_input, merge, replay,
    serve_task,
};
pub use globs::PathGlobs;
pub use kernel::CpuLevel;
pub use models::{BusPin, FaultModelName, ResourceLimitKind, read_fault_list};
pub use os_text::SerializableOsString;
pub use shard::{CampaignShard, MAX_SHARDS, format_ranges};
pub use spec::{BitFaultOptions, CallFaultOptions, CampaignSpec, FaultPersistence, OutputComparisonOptions};
pub use worker::{WORKER_COMMAND, serve};
