mod options;

use super::{Status, print, print_json};
use anyhow::{Result, bail};
use campaign::{Job, Prepared};
use clap::Args;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use options::Options;
use results::ResultsFile;
use serde_json::json;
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
}

impl Inject {
    fn job(&self) -> Result<Job> {
        let (spec, golden_timeout) = (self.options.spec()?, self.options.golden_timeout());
        Ok(Job { spec, out: self.out.clone(), overwrite: self.overwrite, workers: self.workers, golden_timeout })
    }

    pub fn run(self) -> Result<Status> {
        self.expect.iter().try_for_each(|condition| results::check_expectation(condition))?;
        let file = with_progress(self.job()?)?;
        let mut summary = report::summary_json(&file)?;
        let finished = summary["faults"] == summary["planned"];
        let any_injected = summary["faults"] != summary["not_injected"];
        let judged = self.expect.iter().filter(|_| finished && any_injected);
        let expectations =
            judged.map(|condition| Ok((condition, file.holds(condition)?))).collect::<Result<Vec<_>>>()?;
        if self.json {
            summary["expectations"] =
                expectations.iter().map(|(condition, held)| json!({"condition": condition, "held": held})).collect();
            print_json(&summary)?;
        } else {
            print(report::summary_text(&file)?)?;
        }
        for (condition, _) in expectations.iter().filter(|(_, held)| !held) {
            eprintln!("faultload: expected {}, which does not hold", report::printable(condition));
        }
        if !finished {
            eprintln!("faultload: interrupted; the same command resumes the campaign");
            return Ok(Status::Interrupted);
        }
        if !any_injected {
            bail!(
                "no fault was injected, as none met anything that it could change; try another --region, --in or --stuck-at"
            );
        }
        Ok(if expectations.iter().all(|(_, held)| *held) { Status::Held } else { Status::ExpectationFailed })
    }
}

fn with_progress(job: Job) -> Result<ResultsFile> {
    let bar = ProgressBar::new_spinner()
        .with_message("making the golden run")
        .with_finish(indicatif::ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    let prepared = Prepared::new(job)?;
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
