mod options;
mod remote;

use super::{CliExitStatus, check_expectations, print, print_error, print_json, provenance};
use anyhow::{Context, Result};
use campaign::CampaignShard;
use clap::Args;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
pub use options::CampaignArgs;
use program::{CampaignJob, PreparedCampaign};
use remote::{ClusterArgs, ClusterSchedulerKind};
use results::{DEFAULT_VARIANT, ResultsFile, SqlValidator};
use std::path::PathBuf;
use std::time::Duration;

/// Injects faults into one unmodified program, and reports how it fails
#[derive(Args)]
pub struct InjectArgs {
    #[command(flatten)]
    options: CampaignArgs,
    /// How many workers [default: one for each core]
    #[arg(short = 'j', value_name = "N")]
    workers: Option<usize>,

    /// A condition on the summary, such as "silent = 0"; exit 1 unless it holds; repeatable
    #[arg(long, value_name = "SQL", help_heading = "Results")]
    expect: Vec<String>,
    /// The results file; the same campaign resumes there [default: a new one in faultload-results/]
    #[arg(long, value_name = "FILE", help_heading = "Results")]
    out: Option<PathBuf>,
    /// Replace the results file if it exists
    #[arg(long, help_heading = "Results")]
    overwrite: bool,
    /// Print the summary as JSON
    #[arg(long, help_heading = "Results")]
    json: bool,

    /// Just part I of N of the faults, for `merge`
    #[arg(long, value_name = "I/N", help_heading = "Clusters")]
    shard: Option<CampaignShard>,
    #[command(flatten)]
    remote: ClusterArgs,
}

impl InjectArgs {
    pub fn run(mut self) -> Result<CliExitStatus> {
        validate_expectations(&self.expect)?;
        let is_in_image = self.remote.on == Some(ClusterSchedulerKind::Kubernetes);
        let job = CampaignJob {
            spec: if is_in_image { self.options.to_image_spec() } else { self.options.to_spec() }?,
            shard: self.shard,
            out: self.out,
            overwrite: self.overwrite,
            appends_variant: false,
            workers: self.workers,
            golden_timeout: self.options.golden_timeout(),
            variant: DEFAULT_VARIANT.into(),
        };
        let file = if self.remote.on.is_some() {
            let facts = provenance::invocation_facts();
            let Some(file) = self.remote.run(job)? else { return Ok(CliExitStatus::Interrupted) };
            file.record_facts(file.variant(), &facts).map(|()| file)
        } else {
            run_with_progress(job, &provenance::collect_facts(None))
        }?;
        let (status, summary) = summarize_campaign(&file, &self.expect, !self.json, self.shard.is_none())?;
        if self.json { print_json(&summary).map(|()| status) } else { Ok(status) }
    }
}

pub fn validate_expectations(conditions: &[String]) -> Result<()> {
    conditions.iter().try_for_each(|condition| {
        let invalid = || format!("--expect {condition:?} is not a condition on summary, such as \"silent = 0\"");
        SqlValidator::for_campaign()?.validate_expectation(condition).map(drop).with_context(invalid)
    })
}

/// Runs a campaign, and [concludes](conclude) it.
pub fn run_campaign(
    job: CampaignJob,
    source: &experiment::ExperimentFile,
    conditions: &[String],
    should_print: bool,
) -> Result<(CliExitStatus, serde_json::Value)> {
    summarize_campaign(
        &run_with_progress(job, &provenance::collect_facts(Some(source)))?,
        conditions,
        should_print,
        true,
    )
}

/// Gives a campaign's summary as JSON. With `prints` it also shows that to a person. A shard may have injected
/// nothing, but not a campaign that `is_whole`.
pub fn summarize_campaign(
    file: &ResultsFile,
    conditions: &[String],
    should_print: bool,
    is_whole: bool,
) -> Result<(CliExitStatus, serde_json::Value)> {
    let mut summary = report::summary_json(file)?;
    if should_print {
        print(report::summary_text(file)?)?;
    }
    let status = if summary["faults"] != summary["planned"] {
        print_error("interrupted; the same command resumes the campaign");
        CliExitStatus::Interrupted
    } else if is_whole && summary["faults"] == summary["not_injected"] {
        print_error(
            "no fault was injected, as none met anything that it could change; try another --region, --in or --stuck-at",
        );
        CliExitStatus::CouldNotRun
    } else if check_expectations(file, conditions, &mut summary)? {
        CliExitStatus::Success
    } else {
        CliExitStatus::ExpectationFailed
    };
    Ok((status, summary))
}

fn run_with_progress(job: CampaignJob, facts: &[(String, String)]) -> Result<ResultsFile> {
    let bar = ProgressBar::new_spinner()
        .with_message("making the golden run")
        .with_finish(indicatif::ProgressFinish::AndClear);
    let prepared = PreparedCampaign::new(job, || bar.enable_steady_tick(Duration::from_millis(200)))?;
    prepared.file().record_facts(prepared.file().variant(), facts)?;
    let (planned, remaining) = (prepared.planned(), prepared.remaining());
    if remaining < planned {
        let path = report::escape_control(&prepared.file().path().to_string_lossy());
        bar.suspend(|| eprintln!("resuming {path}, which has {} of {planned} faults", planned - remaining));
    }
    bar.set_style(ProgressStyle::with_template("{bar:40} {human_pos} of {human_len} faults{msg}")?);
    bar.set_message("");
    bar.set_length(planned);
    bar.set_position(planned - remaining);
    bar.reset_elapsed();
    prepared.run(|done, share| {
        bar.set_position(planned - remaining + done);
        if done >= 10 {
            bar.set_message(format!(
                ", about {} left",
                HumanDuration(bar.elapsed().mul_f64((1.0 - share).max(0.0) / share))
            ));
        }
    })
}
