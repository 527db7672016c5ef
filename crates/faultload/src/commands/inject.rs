use super::{Status, print, print_json};
use anyhow::{Context, Result, bail};
use campaign::{Job, Judging, ModelName, Prepared, Spec, Text};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use results::ResultsFile;
use serde_json::json;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// Injects faults into one unmodified program, and reports how it fails
#[derive(Args)]
pub struct Inject {
    /// What to corrupt: a register that an instruction uses, or memory
    #[arg(long, value_name = "M,…", value_delimiter = ',', default_value = "reg", value_parser = model_names())]
    model: Vec<ModelName>,
    /// How many faults [default: 1000]
    #[arg(short = 'n', value_name = "N", value_parser = whole_number, conflicts_with = "margin")]
    faults: Option<u64>,
    /// As many faults as keep each 95% interval within this either way, such as 1%
    #[arg(long, value_parser = share)]
    margin: Option<f64>,
    /// The same seed gives the same faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How many workers [default: one for each core]
    #[arg(short = 'j', value_name = "N")]
    workers: Option<usize>,
    /// Only at the instructions of this function or shared object; repeatable
    #[arg(long = "in", value_name = "FUNCTION|OBJECT")]
    scope: Vec<String>,
    /// Where mem faults land [default: stack,heap,static]
    #[arg(long, value_name = "stack|heap|static|SYMBOL", value_delimiter = ',')]
    region: Vec<String>,
    /// Let reg faults hit the program counter too
    #[arg(long)]
    pc: bool,
    /// The program's input, the same in every run [default: none]
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,

    /// Files left out of the results; repeatable
    #[arg(long, value_name = "GLOB", help_heading = "Judging")]
    ignore: Vec<String>,
    /// Text left out of the results; repeatable
    #[arg(long, value_name = "REGEX", help_heading = "Judging", allow_hyphen_values = true)]
    mask: Vec<String>,
    /// The relative error allowed in printed numbers, such as 1e-9
    #[arg(long, value_name = "ERROR", help_heading = "Judging", value_parser = share)]
    tolerance: Option<f64>,
    /// A shell command that judges results in place of the comparison: exit 0 for right, 1 for wrong
    #[arg(long, value_name = "COMMAND", help_heading = "Judging")]
    check: Option<String>,
    /// A budget by the wall clock in place of the one in instructions, such as 30s
    #[arg(long, value_name = "TIME", help_heading = "Judging", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// How long the golden run may take [default: 30s, or --timeout]
    #[arg(long, value_name = "TIME", help_heading = "Judging", value_parser = humantime::parse_duration)]
    golden_timeout: Option<Duration>,
    /// Give every fault a run of its own from start to end; the rows are the same
    #[arg(long, help_heading = "Judging")]
    no_shortcuts: bool,
    /// Count by single steps, thousands of times slower, to check the instruction clock
    #[arg(long, hide = true)]
    single_step: bool,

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

    /// The program and its arguments, after --
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn model_names() -> impl TypedValueParser<Value = ModelName> {
    let named = |name: String| ModelName::ALL.into_iter().find(|model| model.name() == name).ok_or("no such model");
    PossibleValuesParser::new(ModelName::ALL.map(ModelName::name)).try_map(named)
}

fn whole_number(text: &str) -> Result<u64, String> {
    text.replace([',', '_'], "").parse().map_err(|_| "give a whole number, such as 1000".into())
}

fn share(text: &str) -> Result<f64, String> {
    let (number, unit) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 0.01));
    let share =
        number.trim().parse::<f64>().ok().map(|number| number * unit).filter(|share| (0.0..1.0).contains(share));
    share.ok_or("give a share below 1, such as 1% or 0.01".into())
}

impl Inject {
    fn job(&self) -> Result<Job> {
        let mut models = self.model.clone();
        models.sort();
        models.dedup();
        let spec = Spec {
            command: self.command.iter().map(Text::new).collect(),
            directory: Text::new(std::env::current_dir().context("the working directory is gone")?),
            stdin: self.stdin.as_deref().map(campaign::find_input).transpose()?.map(Text::new),
            models,
            faults: self.faults.or(self.margin.map(results::faults_for_margin)).unwrap_or(1000),
            seed: self.seed,
            scope: self.scope.clone(),
            regions: self.region.clone(),
            program_counter: self.pc,
            judging: Judging {
                ignore: self.ignore.clone(),
                masks: self.mask.clone(),
                tolerance: self.tolerance,
                check: self.check.clone(),
            },
            timeout: self.timeout,
            shortcuts: !self.no_shortcuts,
            single_step: self.single_step,
        };
        let golden_timeout = self.golden_timeout.or(self.timeout).unwrap_or(Duration::from_secs(30));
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
                "no fault was injected, as there was nothing to hit at any of their moments; try another --region or --in"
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
