use super::CliExitStatus;
use anyhow::{Context, Result};
use clap::Args;

/// One shard of `inject --on`, as a scheduler starts it
#[derive(Args)]
pub struct ShardTaskArgs {
    /// In its job, from 0
    index: usize,
    /// What the job is to do, in pieces [default: stdin]
    assignment: Vec<String>,
}

impl ShardTaskArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let assignment = match self.assignment.concat() {
            given if given.is_empty() => std::io::read_to_string(std::io::stdin()).context("cannot read stdin")?,
            given => given,
        };
        Ok(if program::serve_task(&assignment, self.index)? {
            CliExitStatus::Success
        } else {
            CliExitStatus::Interrupted
        })
    }
}
