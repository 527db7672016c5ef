//! A campaign whose shards run on a cluster.

use super::super::print_error;
use anyhow::{Context, Result, ensure};
use batch;
use batch::{BatchProgress, BatchScheduler, KubernetesScheduler, SlurmScheduler};
use campaign::MAX_SHARDS;
use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use program::{CampaignJob, ShardCollector};
use results::ResultsFile;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ClusterSchedulerKind {
    Slurm,
    Kubernetes,
}

#[derive(Args)]
#[command(next_help_heading = "Clusters")]
pub struct ClusterArgs {
    /// Run the shards as tasks there, each with -j workers or one, and merge them
    #[arg(long, value_name = "SCHEDULER", conflicts_with = "shard")]
    pub on: Option<ClusterSchedulerKind>,
    /// How many tasks
    #[arg(long, value_name = "N", default_value_t = 16, requires = "on", value_parser = clap::value_parser!(u64).range(1..=MAX_SHARDS))]
    shards: u64,
    /// An option for sbatch or kubectl, such as --partition=long or --namespace=lab; repeatable
    #[arg(long, value_name = "OPTION", requires = "on", allow_hyphen_values = true)]
    submit_option: Vec<String>,
    /// For Kubernetes: the image that has faultload, the program and its files
    #[arg(long, requires = "on", required_if_eq("on", "kubernetes"))]
    image: Option<String>,
    /// For Kubernetes: changes to the Job, such as tolerations or volumes, as `kubectl patch` takes them
    #[arg(long, value_name = "FILE", requires = "image")]
    job_patch: Option<PathBuf>,
}

impl ClusterArgs {
    /// There is no file if the user interrupts before any task has made the golden run.
    pub fn run(self, job: CampaignJob) -> Result<Option<ResultsFile>> {
        let workers = job.workers.unwrap_or(1);
        let job = CampaignJob { workers: Some(workers), ..job };
        let bar =
            ProgressBar::new_spinner().with_message("making the golden run").with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(200));
        let (campaign, mut scheduler): (_, Box<dyn BatchScheduler>) = if self.on == Some(ClusterSchedulerKind::Slurm) {
            ensure!(self.image.is_none(), "--image is for --on kubernetes; Slurm's tasks use this machine's files");
            SlurmScheduler::check_available()?;
            let campaign = ShardCollector::with_shared_files(job, self.shards)?;
            let slurm = SlurmScheduler::new(&campaign, workers, self.submit_option)?;
            (campaign, Box::new(slurm))
        } else {
            let (campaign, image) =
                (ShardCollector::without_shared_files(job, self.shards)?, self.image.context("give --image")?);
            let kubernetes = KubernetesScheduler::new(&campaign, image, workers, self.submit_option, self.job_patch);
            (campaign, Box::new(kubernetes))
        };
        let counting = ProgressStyle::with_template("{bar:40} {human_pos} of {human_len} faults; {msg}")?;
        batch::run(campaign, &mut *scheduler, &mut |progress| match progress {
            BatchProgress::Status { faults, running, waiting } => {
                if let Some((done, all)) = faults {
                    bar.set_style(counting.clone());
                    bar.set_length(all);
                    bar.set_position(done);
                }
                bar.set_message(format!("{running} tasks running, {waiting} waiting"));
            }
            BatchProgress::Announcement(line) => bar.suspend(|| print_error(&line)),
        })
    }
}
