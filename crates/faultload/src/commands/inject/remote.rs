//! Runs a campaign's shards on a cluster, for `inject --on`.

use super::super::print_error;
use super::progress::{GOLDEN_RUN_MESSAGE, spinner, start_showing};
use anyhow::{Context, Result, ensure};
use batch::{BatchProgress, ClusterScheduler, KubernetesScheduler, SlurmScheduler};
use campaign::{CampaignRunConfig, MAX_SHARDS, ShardCollector};
use clap::{Args, ValueEnum};
use indicatif::ProgressStyle;
use program::ProgramCampaignBackend;
use results::ResultsFile;
use std::path::PathBuf;

/// The cluster schedulers that `inject --on` can submit a campaign to.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ClusterSchedulerKind {
    Slurm,
    Kubernetes,
}

/// The options of `inject` for running a campaign as a batch job on a cluster.
#[derive(Args)]
#[command(next_help_heading = "Clusters", about = None, long_about = None)]
pub struct ClusterCampaignArgs {
    /// Run the shards as tasks on this cluster, each with -j workers or else one, and merge their results
    #[arg(long, value_name = "SCHEDULER", conflicts_with = "shard")]
    pub on: Option<ClusterSchedulerKind>,
    /// The number of shards, each of which is one task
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

impl ClusterCampaignArgs {
    /// Runs the campaign on the cluster. Returns its results file, or `None` if the user interrupted before any task
    /// had made the golden run.
    pub fn run(
        self,
        kind: ClusterSchedulerKind,
        mut job: CampaignRunConfig<ProgramCampaignBackend>,
    ) -> Result<Option<ResultsFile>> {
        let workers = *job.backend.workers.get_or_insert(1);
        let bar = spinner(GOLDEN_RUN_MESSAGE);
        let _line_printer = start_showing(&bar);
        let mut campaign;
        let mut scheduler: Box<dyn ClusterScheduler> = match kind {
            ClusterSchedulerKind::Slurm => {
                ensure!(self.image.is_none(), "--image is for --on kubernetes; Slurm's tasks use this machine's files");
                SlurmScheduler::check_available()?;
                campaign = ShardCollector::with_shared_files(job, self.shards)?;
                Box::new(SlurmScheduler::new(&campaign, workers, self.submit_option)?)
            }
            ClusterSchedulerKind::Kubernetes => {
                campaign = ShardCollector::without_shared_files(job, self.shards)?;
                let image = self.image.context("give --image")?;
                Box::new(KubernetesScheduler::new(&campaign, image, workers, self.submit_option, self.job_patch))
            }
        };
        let counting_style = ProgressStyle::with_template("{bar:40} {human_pos} of {human_len} faults; {msg}")?;
        batch::run(&mut campaign, &mut *scheduler, &mut |progress| match progress {
            BatchProgress::Status { faults, running, waiting } => {
                if let Some(faults) = faults {
                    bar.set_style(counting_style.clone());
                    bar.set_length(faults.total);
                    bar.set_position(faults.done);
                }
                bar.set_message(format!("{running} tasks running, {waiting} waiting"));
            }
            BatchProgress::Announcement(line) => bar.suspend(|| print_error(&line)),
        })?;
        Ok(campaign.into_file())
    }
}
