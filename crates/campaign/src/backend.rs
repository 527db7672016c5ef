//! The traits that a kind of target, such as a program or a whole machine, implements to run campaigns.

use crate::manifest::CampaignManifest;
use anyhow::Result;
use results::InjectionRecord;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};

/// The facts about a campaign's job that can affect how its golden run is made.
pub struct GoldenRunContext {
    /// The results files and their directory, which the target must not see.
    pub hidden_paths: Vec<PathBuf>,
    /// Whether the job is one shard, whose results will be merged with those of other golden runs.
    pub is_shard: bool,
}

/// The settings of one campaign on one kind of target, and the steps that lead from them to injecting faults.
///
/// The framework validates the settings, acquires the resources and makes the golden run. It then either resumes a
/// stored manifest or plans a new one, and builds the injector from that manifest.
pub trait CampaignBackend: Sized {
    /// The record of the golden run and the planned faults that the results file keeps.
    type Manifest: CampaignManifest;
    /// Host resources, such as cgroups, that must be acquired while the process still has only one thread.
    type Resources;
    /// A completed golden run, with whatever the back end keeps alive to inject faults afterwards.
    type GoldenRun;
    type Injector: CampaignFaultInjector;

    /// The words after a results file's name in the error that says that the file was made with other settings.
    const OTHER_SETTINGS_MESSAGE: &str;
    /// Whether the duration that is recorded for the campaign includes its golden run.
    const DURATION_INCLUDES_GOLDEN_RUN: bool;

    /// Reports the mistakes in the settings that can be found without running anything.
    fn validate(&self, is_sharded: bool) -> Result<()>;

    /// Returns the name that default results files are called after.
    fn results_name(&self) -> String;

    /// Fails if the existing file `out` is one that the target uses, since the results would replace it.
    fn ensure_not_input(&self, out: &Path) -> Result<()>;

    /// Returns whether a stored campaign was started with the same settings as this one.
    fn has_same_settings(&self, manifest: &Self::Manifest) -> bool;

    /// Acquires the host resources that the campaign needs. It may re-execute the whole process to get them.
    fn acquire_resources(&self) -> Result<Self::Resources>;

    /// Runs the target without a fault, to learn its correct results and where faults can be injected.
    fn make_golden_run(&self, resources: Self::Resources, context: GoldenRunContext) -> Result<Self::GoldenRun>;

    /// Explains why a stored campaign cannot be resumed with this golden run, in words that follow the results file's
    /// name. The back end may first replace the golden run with one that is made under the stored conditions.
    fn resume_conflict(&self, golden_run: &mut Self::GoldenRun, manifest: &Self::Manifest) -> Option<String>;

    /// Plans the faults of a new campaign.
    fn plan(&self, golden_run: &Self::GoldenRun) -> Result<Self::Manifest>;

    /// Builds the injector for the faults that `manifest` plans.
    fn injector(golden_run: Self::GoldenRun, manifest: Self::Manifest) -> Result<Self::Injector>;
}

/// The workers that inject a campaign's faults in parallel.
pub struct CampaignWorkerPool<Worker, Guard> {
    /// The state of each worker, which moves to a thread of its own.
    pub workers: Vec<Worker>,
    /// A value that the framework drops before it joins the threads, and whose drop unblocks any that are waiting.
    pub guard: Guard,
}

/// Injects the planned faults of a campaign whose golden run is known. All worker threads share one injector.
pub trait CampaignFaultInjector: Sync {
    /// The description of one fault that a worker is given.
    type Request: Send;
    /// The result of one injection as a worker returns it, before it is turned into a row.
    type Report: Send;
    /// The state that each worker thread has to itself.
    type Worker: Send;
    /// The type of [`CampaignWorkerPool::guard`].
    type PoolGuard;

    /// Starts the workers for injecting `fault_count` faults.
    fn start_workers(&mut self, fault_count: u64) -> Result<CampaignWorkerPool<Self::Worker, Self::PoolGuard>>;

    /// Makes a worker ready for its first fault. It is called on the worker's thread, so workers prepare in parallel.
    fn prepare_worker(&self, _worker: &mut Self::Worker) -> Result<()> {
        Ok(())
    }

    /// Turns fault ids into requests, in the order in which they are to be injected.
    fn requests(&self, ids: impl Iterator<Item = u64> + Send) -> impl Iterator<Item = Self::Request> + Send;

    /// Injects one fault, and waits for the outcome.
    fn inject(&self, worker: &mut Self::Worker, request: Self::Request) -> Result<Self::Report>;

    /// Returns the function that turns reports into rows. It runs on one thread, and so can cache debug information.
    fn row_builder(&self) -> impl FnMut(Self::Report) -> InjectionRecord;

    /// Estimates how long fault `id` takes to inject, relative to the average fault.
    fn relative_cost(&self, _id: u64) -> f64 {
        1.0
    }

    /// Fails if the target's files have changed since the golden run. It is called before rows are committed.
    fn ensure_inputs_unchanged(&self) -> Result<()> {
        Ok(())
    }
}

/// A back end whose shards can run as the tasks of a batch job, which are sent its settings in serialised form.
pub trait BatchBackend: CampaignBackend + Clone + Serialize + DeserializeOwned {
    /// Returns the settings that determine the rows. The name of the batch job is derived from them.
    fn identifying_settings(&self) -> serde_json::Value;

    /// Returns the number of workers that the user asked for, and fails if it is out of range.
    fn requested_workers(&self) -> Result<Option<usize>>;

    /// Returns whether a campaign that a task started on its own file system had the same settings as this one, apart
    /// from the paths that the task resolved.
    fn has_same_remote_settings(&self, manifest: &Self::Manifest) -> bool;

    /// Resolves the paths in the settings against the files and the working directory of the task that received them.
    fn resolve_paths_in_task(self) -> Result<Self>;

    /// Makes the golden run of a stored campaign again, and fails if this host does not reproduce it.
    fn repeat_golden_run(manifest: &Self::Manifest, workers: Option<usize>) -> Result<Self::GoldenRun>;
}
