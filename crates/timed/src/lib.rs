//! Timed mode: a program with any number of processes and threads, running natively from start to end.
//!
//! No instructions are counted and the real kernel schedules the threads, so a run does not repeat exactly. A fault is
//! placed by the time since the start, or by the system call that it hits.

#![forbid(unsafe_code)]

mod budget;
mod readiness;
mod server;
mod state;
mod state_query;
mod stops;
mod syscalls;
mod usage;

pub use budget::{TimedModeHangLimits, TimedRunResourceUsage};
pub use state::TimedModeRun;
