//! The hidden commands with which a cluster scheduler runs one shard of a campaign or of a search.

use super::CliExitStatus;
use anyhow::{Context, Result};
use campaign::TaskCompletion;
use clap::Args;
use program::ProgramCampaignBackend;

/// Runs one shard of `inject --on` or `search --on`, as a task that a cluster scheduler has started
#[derive(Args)]
pub struct ShardTaskArgs {
    /// The task's index in its job, counting from 0
    index: usize,
    /// The job's assignment as JSON, which may be split into several arguments [default: stdin]
    assignment: Vec<String>,
}

impl ShardTaskArgs {
    fn read_assignment(&self) -> Result<String> {
        match self.assignment.concat() {
            given if given.is_empty() => std::io::read_to_string(std::io::stdin()).context("cannot read stdin"),
            given => Ok(given),
        }
    }

    pub fn run_search(self) -> Result<CliExitStatus> {
        let has_finished = search::serve_task(&self.read_assignment()?, self.index)?;
        Ok(if has_finished { CliExitStatus::Success } else { CliExitStatus::Interrupted })
    }

    pub fn run_campaign(self) -> Result<CliExitStatus> {
        let assignment = self.read_assignment()?;
        Ok(match campaign::serve_task::<ProgramCampaignBackend>(&assignment, self.index)? {
            TaskCompletion::Finished => CliExitStatus::Success,
            TaskCompletion::Interrupted => CliExitStatus::Interrupted,
        })
    }
}
