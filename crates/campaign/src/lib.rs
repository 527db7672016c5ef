//! Fault injection campaigns on one unmodified program.
//!
//! The [`coordinator`] stays outside, hands out faults and stores rows. Each [`worker`] lives in a sandbox, where it
//! makes [`run`]s of the program on a repeatable [`kernel`], strikes them by a fault of the [`models`], and gives a
//! [`verdict`].

#![forbid(unsafe_code)]

mod coordinator;
mod kernel;
mod models;
mod objects;
mod run;
mod spec;
mod text;
mod verdict;
mod worker;

pub use coordinator::{Finding, Job, Prepared, Replay, diagnose, find_input};
pub use models::ModelName;
pub use spec::{Judging, Spec};
pub use text::Text;
pub use worker::{WORKER_COMMAND, serve};
