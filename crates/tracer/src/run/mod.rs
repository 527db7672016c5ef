//! Exact mode: one run of a program with all its threads and processes, from its start or its fork to its end.
//!
//! The translator counts the run's instructions, so a run can be stopped at exactly the same point every time. The
//! virtual kernel makes everything else repeat. [`ExactModeRun`] holds the state, and each file here adds one aspect of
//! its behaviour.

mod advance;
mod awaited;
mod contexts;
mod convergence;
mod delegation;
mod descriptors;
mod fault;
mod files;
mod fork;
mod image;
mod kernel_objects;
mod launch;
mod processes;
mod scheduling;
mod shared_memory;
mod signals;
mod state;
mod stops;
mod thread_order;
mod usage;

pub use crate::termination::{HangReason, MemoryFaultSignals, ProgramTermination};
pub use awaited::AwaitedResource;
pub use contexts::{InspectedThread, SavedThreadContext};
pub use convergence::MemoryDiff;
pub use files::SandboxedRunFiles;
pub use fork::UnforkableError;
pub use image::make_image_deterministic;
pub use launch::MAX_THREADS;
pub use launch::ProgramLauncher;
pub use scheduler::{SchedulingPolicy, TaskId};
pub use state::{ExactModeRun, ExactRunStopReason};
pub use thread_order::{StoppedThreadContext, ThreadOrderChoice, ThreadOrderHook, ThreadStopReason};
pub use usage::ExactRunResourceUsage;
