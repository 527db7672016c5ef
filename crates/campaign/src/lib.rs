//! Fault injection campaigns on one unmodified program.
//!
//! The [`coordinator`] stays outside, hands out faults and stores rows. Each [`worker`] lives in a sandbox, where it
//! makes [`run`]s of the program on a repeatable [`kernel`] (or, in timed mode, a [`crowd`] of processes), strikes
//! them by a fault of the [`models`] as the [`plan`] orders, and gives a [`verdict`].

#![forbid(unsafe_code)]

mod coordinator;
mod crowd;
mod globs;
mod kernel;
pub mod live;
mod models;
mod objects;
mod plan;
mod run;
mod shard;
mod spec;
mod stacks;
mod text;
mod verdict;
mod worker;

pub use coordinator::{Collector, Finding, Job, Prepared, debug, diagnose, find_input, merge, replay, serve_task};
pub use globs::Globs;
pub use kernel::Level;
pub use models::{ModelName, Pin, Resource, read_fault_list};
pub use shard::{MOST_SHARDS, Shard, spans};
pub use spec::{BitOptions, CallOptions, Judging, Persistence, Spec};
pub use text::Text;
pub use worker::{WORKER_COMMAND, serve};
