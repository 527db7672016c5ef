//! The life of a run's nodes: set-up, start, readiness, exit and restart.

pub mod disk_operations;
pub mod external;
mod handle;
mod log_cap;
mod log_readers;
mod log_tail;
mod readiness;
pub mod restart_check;
pub mod samples;
mod set;
mod user_commands;

pub use handle::{NodeHandle, NodeLifecycleState};
pub use set::{NodeExitBeforeAnyFault, RunNodeHandles};
pub use user_commands::HostUserCommands;
