//! The `inject` command, and the parts of it that `run` and `merge` share.

mod options;
pub mod progress;
pub mod remote;
pub mod table;
mod values;

pub use options::ProgramCampaignArgs;

use super::baseline::FindingBaselines;
use super::conclusion::{CliExitStatus, conclude_campaign};
use super::output::print_json;
use super::provenance;
use anyhow::{Context, Result};
use campaign::{CampaignRunConfig, CampaignShard};
use clap::Args;
use remote::{ClusterCampaignArgs, ClusterSchedulerKind};
use results::{DEFAULT_VARIANT, SqlValidator};
use std::path::PathBuf;

/// Injects faults into one unmodified program, and reports how it fails
#[derive(Args)]
pub struct InjectArgs {
    #[command(flatten)]
    options: ProgramCampaignArgs,

    /// A condition on the summary, such as "silent = 0"; exit 1 unless it holds; repeatable
    #[arg(long, value_name = "SQL", help_heading = "Results")]
    expect: Vec<String>,
    /// The results file; the same campaign is resumed if it is there [default: a new one in faultload-results/]
    #[arg(long, value_name = "FILE", help_heading = "Results")]
    out: Option<PathBuf>,
    /// Replace the results file if it exists
    #[arg(long, help_heading = "Results")]
    overwrite: bool,
    /// Print the summary as JSON
    #[arg(long, help_heading = "Results")]
    json: bool,

    /// Inject only shard I of N of the faults; `merge` joins the shards
    #[arg(long, value_name = "I/N", help_heading = "Clusters")]
    shard: Option<CampaignShard>,
    #[command(flatten)]
    remote: ClusterCampaignArgs,
}

impl InjectArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        validate_expectations(&self.expect)?;
        let (baseline, is_shard) = (self.options.baseline_args(), self.shard.is_some());
        let mut baselines = FindingBaselines::default();
        baselines.open(&baseline, is_shard)?;
        let backend = match self.remote.on {
            Some(ClusterSchedulerKind::Kubernetes) => self.options.into_image_backend()?,
            Some(ClusterSchedulerKind::Slurm) | None => self.options.into_backend()?.with_inherited_stdin()?,
        };
        let job = CampaignRunConfig {
            backend,
            shard: self.shard,
            out: self.out,
            overwrite: self.overwrite,
            appends_variant: false,
            variant: DEFAULT_VARIANT.into(),
        };
        let file = if let Some(scheduler) = self.remote.on {
            let facts = provenance::invocation_facts();
            let Some(file) = self.remote.run(scheduler, job)? else { return Ok(CliExitStatus::Interrupted) };
            file.record_facts(file.variant(), &facts)?;
            file
        } else {
            progress::run_with_progress(&job, progress::GOLDEN_RUN_MESSAGE, &provenance::collect_facts(None))?
        };
        let checked = baselines.check(&baseline, &file)?;
        let (status, summary) = conclude_campaign(&file, &self.expect, &checked, !self.json)?;
        if status.has_all_results() && !is_shard {
            baselines.finish()?;
        }
        if self.json {
            print_json(&summary)?;
        }
        Ok(status)
    }
}

/// Checks the SQL of each `--expect` condition, so that a mistake shows before any work is done.
pub fn validate_expectations(conditions: &[String]) -> Result<()> {
    for condition in conditions {
        let invalid = || format!("--expect {condition:?} is not a condition on summary, such as \"silent = 0\"");
        SqlValidator::for_campaign()?.validate_expectation(condition).with_context(invalid)?;
    }
    Ok(())
}
