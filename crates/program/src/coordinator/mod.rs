//! The side of a campaign that stays outside the sandbox: it starts the workers and keeps the results file.

mod collector;
mod destination;
mod dispatch;
mod doctor;
mod environment;
mod inputs;
mod locations;
mod manifest;
mod merge;
mod program;
mod replay;
mod task;
mod workers;

pub use collector::ShardCollector;
pub use doctor::diagnose;
pub use merge::merge;
pub use program::find_input;
pub use replay::{debug, replay};
pub use task::serve_task;

use crate::plan::CampaignPlan;
use crate::worker::protocol::{GoldenProfile, WorkerSetup};
use anyhow::Result;
use campaign::CampaignShard;
use destination::CampaignDestination;
use inputs::InputFiles;
use manifest::CampaignManifest;
use models::CampaignSpec;
use results::ResultsFile;
use sandbox::cgroup::CgroupLease;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tracer::SerializableOsString;
use workers::WorkerHandle;

/// A campaign, and how to carry it out. Only the spec bears on the rows.
#[derive(Clone)]
pub struct CampaignJob {
    pub spec: CampaignSpec,
    /// The part that is to be done here, if not all.
    pub shard: Option<CampaignShard>,
    pub out: Option<PathBuf>,
    pub overwrite: bool,
    /// The file has the run's earlier variants, so it is no mistake that it lacks this one.
    pub appends_variant: bool,
    /// By default one for each core.
    pub workers: Option<usize>,
    pub golden_timeout: Duration,
    /// Its name in the results file, which may hold others.
    pub variant: String,
}

/// A campaign whose golden run is known and whose results file is ready. Nothing is written before that.
pub struct PreparedCampaign {
    file: ResultsFile,
    shard: CampaignShard,
    /// The ids that have no row yet, those of other shards among them.
    missing_ids: Vec<Range<u64>>,
    dispatcher: FaultDispatcher,
}

/// All that injecting needs.
struct FaultDispatcher {
    setup: WorkerSetup,
    profiled: ProfiledGoldenRun,
    /// One for each worker.
    cores: Vec<usize>,
    started: Instant,
    /// The last to be dropped, as it waits for the workers' groups to empty.
    lease: Option<CgroupLease>,
}

/// If the campaign needs cgroups. This may start the tool again, in a scope that has them.
fn acquire_cgroup_lease(spec: &CampaignSpec) -> Result<Option<CgroupLease>> {
    let controllers: Vec<_> =
        spec.limited_resources().into_iter().filter_map(models::ResourceLimitKind::controller).collect();
    if controllers.is_empty() {
        return Ok(None);
    }
    sandbox::cgroup::reexec_in_systemd_scope(&controllers);
    let other_way = |error| {
        anyhow::anyhow!(
            "limits on memory and cpu cannot be had here: {error}, or give --resources heap,disk,descriptors"
        )
    };
    CgroupLease::acquire(&controllers).map(Some).map_err(other_way)
}

/// For a survey that has no earlier one to go by.
fn initial_setup(
    spec: CampaignSpec,
    program: PathBuf,
    hidden: Vec<SerializableOsString>,
    golden_timeout: Duration,
    lease: &Option<CgroupLease>,
    workers: usize,
) -> WorkerSetup {
    WorkerSetup {
        environment: environment::current(&spec),
        spec,
        program: SerializableOsString::new(program),
        hidden,
        golden_timeout,
        conditions: None,
        cgroups: lease.iter().flat_map(|lease| lease.dirs.clone()).collect(),
        workers,
    }
}

impl PreparedCampaign {
    /// The caller must have one thread until `on_start` is called, which is before the golden run.
    pub fn new(job: CampaignJob, on_start: impl FnOnce()) -> Result<Self> {
        let started = Instant::now();
        crate::validate_spec(&job.spec)?;
        job.shard.map_or(Ok(()), |_| job.spec.ensure_shardable())?;
        let program = program::find(&job.spec)?;
        let lease = acquire_cgroup_lease(&job.spec)?;
        on_start();
        let destination = CampaignDestination::new(&job, &program)?;
        // A file that holds something else is refused before the golden run.
        destination.is_explicit().then(|| destination.find_resumable(&job.spec)).transpose()?;
        let cores = workers::assign_cores(job.workers)?;
        let mut setup =
            initial_setup(job.spec, program, destination.hidden_paths(), job.golden_timeout, &lease, cores.len());
        let mut profiled = ProfiledGoldenRun::new(&setup, cores[0])?;
        let mut resumed = None;
        for (mut file, manifest) in destination.find_resumable(&setup.spec)? {
            // Another shell has other variables, which move the stack and change the count but not the results.
            if manifest.has_same_results(&profiled) && manifest.golden_mismatch(&profiled).is_some() {
                let earlier = manifest.worker_setup(setup.hidden.clone(), setup.golden_timeout, &lease, cores.len());
                let again = ProfiledGoldenRun::new(&earlier, cores[0])
                    .ok()
                    .filter(|again| manifest.golden_mismatch(again).is_none());
                (setup, profiled) = again.map_or((setup, profiled), |again| (earlier, again));
            }
            match manifest
                .golden_mismatch(&profiled)
                .map_or_else(|| file.lock_for_writing(), |why| Err(destination.conflict_error(&why)))
            {
                // In timed mode no two surveys list quite the same calls.
                Ok(()) => (resumed, profiled.plan) = (Some(file), manifest.plan),
                Err(error) if destination.is_explicit() => return Err(error),
                Err(_) => continue,
            }
            break;
        }
        let create = || {
            destination.create(&CampaignManifest::new(&setup, &profiled, job.shard).to_campaign_record(&job.variant)?)
        };
        let (file, shard) = (resumed.map_or_else(create, Ok)?, job.shard.unwrap_or(CampaignShard::WHOLE));
        let missing = file.missing_ids(profiled.plan.total)?;
        Ok(Self {
            file,
            shard,
            missing_ids: missing,
            dispatcher: FaultDispatcher { setup, profiled, cores, started, lease },
        })
    }

    /// Injects until all is done or the user interrupts. `progress` gets how many faults have been done now, and an
    /// estimate of what share of the work that was.
    pub fn run(self, progress: impl FnMut(u64, f64)) -> Result<ResultsFile> {
        let Self { mut file, shard, missing_ids: missing, dispatcher } = self;
        dispatcher.inject(shard, &missing, progress, |rows, spent| file.add_injections(&rows, spent)).map(|()| file)
    }

    pub fn planned(&self) -> u64 {
        self.shard.fault_count(self.dispatcher.profiled.plan.total)
    }

    /// How many faults are still to be injected.
    pub fn remaining(&self) -> u64 {
        self.shard.count_in(&self.missing_ids)
    }

    pub fn file(&self) -> &ResultsFile {
        &self.file
    }
}

/// A golden run, with the worker that made it.
struct ProfiledGoldenRun {
    worker: WorkerHandle,
    golden: GoldenProfile,
    plan: CampaignPlan,
    inputs: InputFiles,
}

impl ProfiledGoldenRun {
    fn new(setup: &WorkerSetup, core: usize) -> Result<Self> {
        Self::with_worker(WorkerHandle::start(None)?, setup, core)
    }

    fn with_worker(mut worker: WorkerHandle, setup: &WorkerSetup, core: usize) -> Result<Self> {
        let (golden, plan) = worker.connection.prepare(setup, None, core)?;
        let inputs = InputFiles::read(golden.inputs.iter().chain([&setup.program]))?;
        Ok(Self { worker, golden, plan, inputs })
    }
}
