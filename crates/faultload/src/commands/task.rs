use super::Status;
use anyhow::{Context, Result};
use clap::Args;

/// One shard of `inject --on`, as a scheduler starts it
#[derive(Args)]
pub struct Task {
    /// In its job, from 0
    index: usize,
    /// What the job is to do, in pieces [default: stdin]
    assignment: Vec<String>,
}

impl Task {
    pub fn run(self) -> Result<Status> {
        let assignment = match self.assignment.concat() {
            given if given.is_empty() => std::io::read_to_string(std::io::stdin()).context("cannot read stdin")?,
            given => given,
        };
        Ok(if campaign::serve_task(&assignment, self.index)? { Status::Held } else { Status::Interrupted })
    }
}
