//! The interface that each cluster scheduler implements.

use crate::job::BatchJob;
use anyhow::Result;
use campaign::format_ranges;
use std::collections::BTreeSet;

/// A function that serialises the assignment of a job whose tasks, in order, run the shards with the given numbers.
pub type AssignmentBuilder<'a> = &'a dyn Fn(&[u64]) -> Result<String>;

/// A function that receives one line of a task's log, together with the number of the task's shard.
pub type LogLineHandler<'a> = &'a mut dyn FnMut(u64, &str) -> Result<()>;

/// A cluster scheduler, such as Slurm or Kubernetes, that runs the shards of one campaign as tasks.
pub trait ClusterScheduler {
    /// Submits a task for each of the numbered shards, and returns a line that tells the user so.
    fn submit(&mut self, shards: &[u64], assignment: AssignmentBuilder) -> Result<String>;

    /// Asks the scheduler for the state of the campaign's tasks.
    fn poll(&mut self) -> Result<BatchJobStatus>;

    /// Passes on the lines that are new in the tasks' logs. A task that had ended at the last poll is read to its end.
    fn read_logs(&mut self, on_line: LogLineHandler) -> Result<()>;

    /// Cancels all the campaign's tasks, and removes what they leave behind.
    fn cancel(&mut self) -> Result<()>;
}

/// The state of a campaign's tasks, as a cluster scheduler reports it.
#[derive(Default)]
pub struct BatchJobStatus {
    /// The numbers of the shards that have a task waiting or running.
    pub(crate) active_shards: BTreeSet<u64>,
    /// The number of tasks that are running.
    pub(crate) running: usize,
    /// The reason why no task will ever be able to run, if there is one.
    pub(crate) fatal_error: Option<String>,
}

/// Names shards for a message, as in `shards 1,3-5`.
pub fn format_shards(shards: &[u64]) -> String {
    format!("shard{} {}", if shards.len() == 1 { "" } else { "s" }, format_ranges(shards))
}

/// Returns the name of a campaign's jobs. `image` is the container image, or empty if the tasks use none.
pub fn job_name(job: &impl BatchJob, image: &str) -> String {
    format!("faultload-{}", job.id(image))
}
