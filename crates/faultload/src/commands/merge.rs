use super::inject::{summarize_campaign, validate_expectations};
use super::{CliExitStatus, print_json};
use anyhow::Result;
use clap::Args;
use std::path::PathBuf;

/// Joins the shards of a campaign
#[derive(Args)]
pub struct MergeShardsArgs {
    /// One for each shard, in any order
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The results file of the whole campaign
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    overwrite: bool,
    /// A condition on the summary, such as "silent = 0"; exit 1 unless it holds; repeatable
    #[arg(long, value_name = "SQL")]
    expect: Vec<String>,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

impl MergeShardsArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        validate_expectations(&self.expect)?;
        let file = program::merge(&self.files, &self.out, self.overwrite)?;
        let (status, summary) = summarize_campaign(&file, &self.expect, !self.json, true)?;
        if self.json { print_json(&summary).map(|()| status) } else { Ok(status) }
    }
}
