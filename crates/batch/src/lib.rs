//! Runs the shards of a campaign or a search as the tasks of a batch job on Slurm or Kubernetes. Results come back in the tasks' logs.
//!
//! Jobs are named after their campaign, and no other state is kept about them. A command that is run again therefore
//! finds the tasks that are still running, and the logs of those that have ended.

#![forbid(unsafe_code)]

mod client;
mod job;
mod kubernetes;
mod monitor;
mod scheduler;
mod slurm;

pub use campaign::{BatchTaskLogLineKind, FaultsDoneAndPlanned};
pub use job::{BatchJob, TASK_COMMAND};
pub use kubernetes::KubernetesScheduler;
pub use monitor::{BatchProgress, run};
pub use scheduler::ClusterScheduler;
pub use slurm::SlurmScheduler;
