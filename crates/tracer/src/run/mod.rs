//! Exact mode: one single-threaded process, from its start or its fork to its end.
//!
//! The translator counts the process's instructions, so a run can be stopped at exactly the same point every time. The
//! virtual kernel makes everything else repeat. [`ExactModeRun`] holds the state, and each file here adds one aspect of
//! its behaviour.

mod advance;
mod convergence;
mod fault;
mod files;
mod fork;
mod image;
mod launch;
mod signals;
mod state;
mod stops;

pub use crate::termination::{HangReason, MemoryFaultSignals, ProgramTermination};
pub use convergence::MemoryDiff;
pub use files::SandboxedRunFiles;
pub use fork::UnforkableError;
pub use image::make_image_deterministic;
pub use launch::ProgramLauncher;
pub use state::{ExactModeRun, ExactRunStopReason};
