mod options;
mod remote;

use super::{Status, complain, expect, origin, print, print_json};
use anyhow::{Context, Result};
use campaign::{Job, Prepared, Shard};
use clap::Args;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
pub use options::Options;
use remote::{Engine, Remote};
use results::{DEFAULT_VARIANT, Rehearsal, ResultsFile};
use std::path::PathBuf;
use std::time::Duration;

/// Injects faults into one unmodified program, and reports how it fails
#[derive(Args)]
pub struct Inject {
    #[command(flatten)]
    options: Options,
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
    shard: Option<Shard>,
    #[command(flatten)]
    remote: Remote,
}

impl Inject {
    pub fn run(mut self) -> Result<Status> {
        check_conditions(&self.expect)?;
        let is_in_image = self.remote.on == Some(Engine::Kubernetes);
        let job = Job {
            spec: if is_in_image { self.options.spec_for_image() } else { self.options.spec() }?,
            shard: self.shard,
            out: self.out,
            overwrite: self.overwrite,
            joins: false,
            workers: self.workers,
            golden_timeout: self.options.golden_timeout(),
            variant: DEFAULT_VARIANT.into(),
        };
        let file = if self.remote.on.is_some() {
            let facts = origin::of_command();
            let Some(file) = self.remote.run(job)? else { return Ok(Status::Interrupted) };
            file.note_facts(file.variant(), &facts).map(|()| file)
        } else {
            with_progress(job, &origin::facts(None))
        }?;
        let (status, summary) = conclude(&file, &self.expect, !self.json, self.shard.is_none())?;
        if self.json { print_json(&summary).map(|()| status) } else { Ok(status) }
    }
}

pub fn check_conditions(conditions: &[String]) -> Result<()> {
    conditions.iter().try_for_each(|condition| {
        let mistake = || format!("--expect {condition:?} is not a condition on summary, such as \"silent = 0\"");
        Rehearsal::of_campaign()?.expect(condition).map(drop).with_context(mistake)
    })
}

/// Runs a campaign, and [concludes](conclude) it.
pub fn carry_out(
    job: Job,
    source: &testbed::ExperimentFile,
    conditions: &[String],
    prints: bool,
) -> Result<(Status, serde_json::Value)> {
    conclude(&with_progress(job, &origin::facts(Some(source)))?, conditions, prints, true)
}

/// Gives a campaign's summary as JSON. With `prints` it also shows that to a person. A shard may have injected
/// nothing, but not a campaign that `is_whole`.
pub fn conclude(
    file: &ResultsFile,
    conditions: &[String],
    prints: bool,
    is_whole: bool,
) -> Result<(Status, serde_json::Value)> {
    let mut summary = report::summary_json(file)?;
    if prints {
        print(report::summary_text(file)?)?;
    }
    let status = if summary["faults"] != summary["planned"] {
        complain("interrupted; the same command resumes the campaign");
        Status::Interrupted
    } else if is_whole && summary["faults"] == summary["not_injected"] {
        complain(
            "no fault was injected, as none met anything that it could change; try another --region, --in or --stuck-at",
        );
        Status::CouldNotRun
    } else if expect(file, conditions, &mut summary)? {
        Status::Held
    } else {
        Status::ExpectationFailed
    };
    Ok((status, summary))
}

fn with_progress(job: Job, facts: &[(String, String)]) -> Result<ResultsFile> {
    let bar = ProgressBar::new_spinner()
        .with_message("making the golden run")
        .with_finish(indicatif::ProgressFinish::AndClear);
    let prepared = Prepared::new(job, || bar.enable_steady_tick(Duration::from_millis(200)))?;
    prepared.file().note_facts(prepared.file().variant(), facts)?;
    let (planned, remaining) = (prepared.planned(), prepared.remaining());
    if remaining < planned {
        let path = report::printable(&prepared.file().path().to_string_lossy());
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
