//! The `search` command, which looks for schedules of faults that break a service, and shrinks them.

use super::inject::remote::ClusterSchedulerKind;
use super::run::{DEFAULT_SEED, ExperimentFileArgs};
use super::{CliExitStatus, print, print_error, print_json};
use anyhow::{Context, Result, ensure};
use batch::{BatchProgress, ClusterScheduler, KubernetesScheduler, SlurmScheduler};
use clap::{Args, ValueEnum};
use experiment::ExperimentPurpose;
use indicatif::{ProgressBar, ProgressStyle};
use search::{
    ClusterSearch, SearchObserver, SearchOptions, SearchSetup, SearchStatus, SearchSummary, SearchVerdict, Strategy,
};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The number of steps in the progress bar.
const PROGRESS_STEPS: u64 = 1000;
const MIN_TIME: Duration = Duration::from_secs(5);
const MAX_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

/// The values of `--strategy`.
#[derive(Clone, Copy, ValueEnum)]
enum StrategyName {
    /// As aimed, and also extends the schedules that have reached new behaviour
    Guided,
    /// Short schedules, aimed at recoveries, elections and syncs
    Aimed,
    /// Uniformly random kinds, targets, times and lengths
    Random,
}

/// Looks for schedules of faults that break a service, and shrinks each to a small experiment
#[derive(Args)]
pub struct SearchArgs {
    #[command(flatten)]
    source: ExperimentFileArgs,
    /// The time for finding and shrinking, including what an earlier command has spent on the search in --out
    #[arg(long, default_value = "10m", value_parser = parse_time)]
    time: Duration,
    /// The directory for the failures and the summary; a search that is there already is resumed [default: a new one in faultload-results/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Discard the search that is in the directory
    #[arg(long, requires = "out")]
    overwrite: bool,
    /// Use these kinds of fault; "default" stands for all that a correct service must survive [default: the file's, or default]
    #[arg(long, value_name = "KIND,…")]
    faults: Vec<String>,
    /// The random seed [default: the file's, or 1]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End once this many failures have been shrunk
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_failures: Option<u32>,
    /// The number of runs at once [default: as many as the machine takes without disturbing them]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    jobs: Option<u32>,
    /// How schedules are made up
    #[arg(long, value_enum, default_value = "guided")]
    strategy: StrategyName,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: ClusterSearchArgs,
}

/// The options of `search` for running it as a batch job on a cluster.
#[derive(Args)]
#[command(next_help_heading = "Clusters", about = None, long_about = None)]
struct ClusterSearchArgs {
    /// Search in several tasks on this cluster, each for the whole --time, and merge what they find
    #[arg(long, value_name = "SCHEDULER")]
    on: Option<ClusterSchedulerKind>,
    /// The number of tasks
    #[arg(long, value_name = "N", default_value_t = 16, requires = "on", value_parser = clap::value_parser!(u64).range(1..=1000))]
    shards: u64,
    /// The number of cores that each task asks for, and uses
    #[arg(long, value_name = "N", default_value_t = 2, requires = "on", value_parser = clap::value_parser!(u32).range(1..=1024))]
    cores: u32,
    /// An option for sbatch or kubectl, such as --partition=long or --namespace=lab; repeatable
    #[arg(long, value_name = "OPTION", requires = "on", allow_hyphen_values = true)]
    submit_option: Vec<String>,
    /// For Kubernetes: the image that has faultload, the service and its files
    #[arg(long, requires = "on", required_if_eq("on", "kubernetes"))]
    image: Option<String>,
    /// For Kubernetes: changes to the Job, such as tolerations or volumes, as `kubectl patch` takes them
    #[arg(long, value_name = "FILE", requires = "image")]
    job_patch: Option<PathBuf>,
}

fn parse_time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text.trim()).ok().context("write it with its unit, as in 90s, 10m or 8h")?;
    ensure!((MIN_TIME..=MAX_TIME).contains(&time), "a search takes from 5s to a year");
    Ok(time)
}

/// Shows a search's progress on a terminal, and announces each failure as it is found.
struct ProgressDisplay {
    bar: ProgressBar,
    announced: BTreeSet<String>,
}

impl SearchObserver for ProgressDisplay {
    fn show(&mut self, summary: &SearchSummary) -> Result<()> {
        self.bar.set_position((PROGRESS_STEPS as f64 * summary.progress()) as u64);
        self.bar.set_message(summary.progress_line());
        for failure in &summary.failures {
            let news = if failure.is_shrunk() {
                format!("shrunk to {}", failure.fault_lines().join("; "))
            } else {
                "found".into()
            };
            let line = format!("{}: {news}", failure.claim());
            // The bar prints this only on a terminal. Anywhere else, stderr is kept for errors.
            if self.announced.insert(line.clone()) {
                self.bar.println(line);
            }
        }
        Ok(())
    }

    fn announce(&mut self, line: &str) {
        self.bar.suspend(|| print_error(line));
    }
}

impl ClusterSearchArgs {
    fn run(
        self,
        kind: ClusterSchedulerKind,
        setup: &SearchSetup,
        out: &Path,
        overwrite: bool,
        display: &mut ProgressDisplay,
    ) -> Result<SearchSummary> {
        let is_kubernetes = kind == ClusterSchedulerKind::Kubernetes;
        if !is_kubernetes {
            ensure!(self.image.is_none(), "--image is for --on kubernetes; Slurm's tasks use this machine's files");
            SlurmScheduler::check_available()?;
        }
        let bar = display.bar.clone();
        let mut search = ClusterSearch::open(setup, out, overwrite, self.shards, is_kubernetes, display)?;
        let cores = self.cores as usize;
        let mut scheduler: Box<dyn ClusterScheduler> = match self.image {
            Some(image) => {
                Box::new(KubernetesScheduler::new(&search, image, cores, self.submit_option, self.job_patch))
            }
            None => Box::new(SlurmScheduler::new(&search, cores, self.submit_option)?),
        };
        batch::run(&mut search, &mut *scheduler, &mut |progress| {
            if let BatchProgress::Announcement(line) = progress {
                bar.suspend(|| print_error(&line));
            }
        })?;
        search.finish()
    }
}

impl SearchArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let file = self.source.load(ExperimentPurpose::Search)?;
        let options = SearchOptions {
            time: self.time,
            seed: self.seed.or(file.variants[0].seed()).unwrap_or(DEFAULT_SEED),
            faults: self.faults,
            strategy: match self.strategy {
                StrategyName::Guided => Strategy::Guided,
                StrategyName::Aimed => Strategy::Aimed,
                StrategyName::Random => Strategy::Random,
            },
            jobs: self.jobs.map(|jobs| jobs as usize),
            cores: self.cluster.on.map(|_| self.cluster.cores as usize),
            max_failures: self.max_failures.map(|count| count as usize),
            settings: self.source.set,
        };
        let setup = SearchSetup::new(file, options)?;
        let out = self.out.unwrap_or_else(|| search::unused_directory(setup.name()));
        let bar = ProgressBar::new(PROGRESS_STEPS).with_style(ProgressStyle::with_template("{bar:30} {msg}")?);
        let mut display = ProgressDisplay { bar: bar.clone(), announced: BTreeSet::new() };
        let summary = match self.cluster.on {
            Some(kind) => self.cluster.run(kind, &setup, &out, self.overwrite, &mut display),
            None => search::run_locally(&setup, &out, self.overwrite, &mut display),
        };
        bar.finish_and_clear();
        let summary = summary?;
        if self.json { print_json(&serde_json::to_value(&summary)?) } else { print(summary.text(&out)) }?;
        Ok(match summary.verdict {
            _ if summary.status == SearchStatus::Interrupted => CliExitStatus::Interrupted,
            SearchVerdict::Fail => CliExitStatus::ExpectationFailed,
            SearchVerdict::Inconclusive => CliExitStatus::NoVerdict,
            SearchVerdict::Pass => CliExitStatus::Success,
        })
    }
}
