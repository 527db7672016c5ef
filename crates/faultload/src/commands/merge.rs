//! The `merge` command, which joins the results files of a campaign's shards.

use super::baseline::{BaselineArgs, FindingBaselines};
use super::conclusion::{CliExitStatus, conclude_campaign};
use super::inject::validate_expectations;
use super::output::print_json;
use anyhow::Result;
use clap::Args;
use machine::MachineManifest;
use program::ProgramCampaignManifest;
use results::ResultsFile;
use std::path::{Path, PathBuf};

/// Joins the shards of a campaign
#[derive(Args)]
pub struct MergeShardsArgs {
    /// The results file of each shard, in any order
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The results file of the whole campaign
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Replace the results file if it exists
    #[arg(long)]
    overwrite: bool,
    /// A condition on the summary, such as "silent = 0"; exit 1 unless it holds; repeatable
    #[arg(long, value_name = "SQL")]
    expect: Vec<String>,
    #[command(flatten)]
    baseline: BaselineArgs,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

/// Returns whether a results file holds a campaign on a whole machine. If it cannot be read, the merge reports why.
fn holds_machine_campaign(path: &Path) -> bool {
    let Ok(mut file) = ResultsFile::open(path) else { return false };
    let Some(variant) = file.variants().ok().and_then(|variants| variants.into_iter().next()) else { return false };
    file.select_variant(&variant).is_ok() && machine::is_machine_campaign(&file)
}

impl MergeShardsArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        validate_expectations(&self.expect)?;
        let mut baselines = FindingBaselines::default();
        baselines.open(&self.baseline, false)?;
        let file = if self.files.first().is_some_and(|path| holds_machine_campaign(path)) {
            campaign::merge::<MachineManifest>(&self.files, &self.out, self.overwrite)?
        } else {
            campaign::merge::<ProgramCampaignManifest>(&self.files, &self.out, self.overwrite)?
        };
        let checked = baselines.check(&self.baseline, &file)?;
        let (status, summary) = conclude_campaign(&file, &self.expect, &checked, !self.json)?;
        if status.has_all_results() {
            baselines.finish()?;
        }
        if self.json {
            print_json(&summary)?;
        }
        Ok(status)
    }
}
