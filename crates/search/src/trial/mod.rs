//! Carries out a search's runs, each as an ordinary experiment in a process of its own.

mod log_patterns;
mod pacing;
mod pool;
mod probe;
mod reading;
mod template;

pub use pacing::RunPacer;
pub use pool::{FinishedRun, RunPool};
pub use probe::probe_space;
pub use template::{ExperimentTemplate, RenderOptions};
