//! The hidden `task` command, with which a cluster scheduler runs one shard of a campaign.

use super::CliExitStatus;
use anyhow::{Context, Result};
use campaign::TaskCompletion;
use clap::Args;
use program::ProgramCampaignBackend;

/// Runs one shard of `inject --on`, as a task that a cluster scheduler has started
#[derive(Args)]
pub struct ShardTaskArgs {
    /// The task's index in its job, counting from 0
    index: usize,
    /// The job's assignment as JSON, which may be split into several arguments [default: stdin]
    assignment: Vec<String>,
}

impl ShardTaskArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let assignment = match self.assignment.concat() {
            given if given.is_empty() => std::io::read_to_string(std::io::stdin()).context("cannot read stdin")?,
            given => given,
        };
        Ok(match campaign::serve_task::<ProgramCampaignBackend>(&assignment, self.index)? {
            TaskCompletion::Finished => CliExitStatus::Success,
            TaskCompletion::Interrupted => CliExitStatus::Interrupted,
        })
    }
}
