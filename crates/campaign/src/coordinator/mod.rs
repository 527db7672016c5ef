//! The side of a campaign that stays outside the sandbox: it starts the workers and keeps the results file.

mod collector;
mod destination;
mod dispatch;
mod doctor;
mod environment;
mod inputs;
mod merge;
mod places;
mod program;
mod recipe;
mod replay;
mod task;
mod workers;

pub use collector::Collector;
pub use doctor::{Finding, diagnose};
pub use merge::merge;
pub use program::find_input;
pub use replay::{debug, replay};
pub use task::serve_task;

use crate::plan::Plan;
use crate::worker::protocol::{Golden, Setup};
use crate::{Shard, Spec, Text};
use anyhow::Result;
use destination::Destination;
use inputs::Inputs;
use recipe::Recipe;
use results::ResultsFile;
use sandbox::cgroup::Lease;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use workers::Worker;

/// A campaign, and how to carry it out. Only the spec bears on the rows.
#[derive(Clone)]
pub struct Job {
    pub spec: Spec,
    /// The part that is to be done here, if not all.
    pub shard: Option<Shard>,
    pub out: Option<PathBuf>,
    pub overwrite: bool,
    /// The file has the run's earlier variants, so it is no mistake that it lacks this one.
    pub joins: bool,
    /// By default one for each core.
    pub workers: Option<usize>,
    pub golden_timeout: Duration,
    /// Its name in the results file, which may hold others.
    pub variant: String,
}

/// A campaign whose golden run is known and whose results file is ready. Nothing is written before that.
pub struct Prepared {
    file: ResultsFile,
    shard: Shard,
    /// The ids that have no row yet, those of other shards among them.
    missing: Vec<Range<u64>>,
    crew: Crew,
}

/// All that injecting needs.
struct Crew {
    setup: Setup,
    survey: Survey,
    /// One for each worker.
    cores: Vec<usize>,
    started: Instant,
    /// The last to be dropped, as it waits for the workers' groups to empty.
    lease: Option<Lease>,
}

/// If the campaign needs cgroups. This may start the tool again, in a scope that has them.
fn lease_for(spec: &Spec) -> Result<Option<Lease>> {
    let controllers: Vec<_> = spec.short_resources().into_iter().filter_map(crate::Resource::controller).collect();
    if controllers.is_empty() {
        return Ok(None);
    }
    sandbox::cgroup::ask_for_scope(&controllers);
    let other_way = |error| {
        anyhow::anyhow!(
            "limits on memory and cpu cannot be had here: {error}, or give --resources heap,disk,descriptors"
        )
    };
    Lease::take(&controllers).map(Some).map_err(other_way)
}

/// For a survey that has no earlier one to go by.
fn first_setup(
    spec: Spec,
    program: PathBuf,
    hidden: Vec<Text>,
    golden_timeout: Duration,
    lease: &Option<Lease>,
    workers: usize,
) -> Setup {
    Setup {
        environment: environment::current(&spec),
        spec,
        program: Text::new(program),
        hidden,
        golden_timeout,
        conditions: None,
        cgroups: lease.iter().flat_map(|lease| lease.homes.clone()).collect(),
        workers,
    }
}

impl Prepared {
    /// The caller must have one thread until `on_start` is called, which is before the golden run.
    pub fn new(job: Job, on_start: impl FnOnce()) -> Result<Self> {
        let started = Instant::now();
        job.spec.validate()?;
        job.shard.map_or(Ok(()), |_| job.spec.ensure_divisible())?;
        let program = program::find(&job.spec)?;
        let lease = lease_for(&job.spec)?;
        on_start();
        let destination = Destination::new(&job, &program)?;
        // A file that holds something else is refused before the golden run.
        destination.is_chosen().then(|| destination.earlier(&job.spec)).transpose()?;
        let cores = workers::cores(job.workers)?;
        let mut setup = first_setup(job.spec, program, destination.hidden(), job.golden_timeout, &lease, cores.len());
        let mut survey = Survey::of(&setup, cores[0])?;
        let mut resumed = None;
        for (mut file, recipe) in destination.earlier(&setup.spec)? {
            // Another shell has other variables, which move the stack and change the count but not the results.
            if recipe.has_same_results(&survey) && recipe.mismatch(&survey).is_some() {
                let earlier = recipe.setup(setup.hidden.clone(), setup.golden_timeout, &lease, cores.len());
                let again = Survey::of(&earlier, cores[0]).ok().filter(|again| recipe.mismatch(again).is_none());
                (setup, survey) = again.map_or((setup, survey), |again| (earlier, again));
            }
            match recipe.mismatch(&survey).map_or_else(|| file.claim(), |why| Err(destination.taken(&why))) {
                // In timed mode no two surveys list quite the same calls.
                Ok(()) => (resumed, survey.plan) = (Some(file), recipe.plan),
                Err(error) if destination.is_chosen() => return Err(error),
                Err(_) => continue,
            }
            break;
        }
        let create = || destination.create(&Recipe::of(&setup, &survey, job.shard).campaign(&job.variant)?);
        let (file, shard) = (resumed.map_or_else(create, Ok)?, job.shard.unwrap_or(Shard::WHOLE));
        let missing = file.missing(survey.plan.total)?;
        Ok(Self { file, shard, missing, crew: Crew { setup, survey, cores, started, lease } })
    }

    /// Injects until all is done or the user interrupts. `progress` gets how many faults have been done now, and an
    /// estimate of what share of the work that was.
    pub fn run(self, progress: impl FnMut(u64, f64)) -> Result<ResultsFile> {
        let Self { mut file, shard, missing, crew } = self;
        crew.inject(shard, &missing, progress, |rows, spent| file.add(&rows, spent)).map(|()| file)
    }

    pub fn planned(&self) -> u64 {
        self.shard.share_of(self.crew.survey.plan.total)
    }

    /// How many faults are still to be injected.
    pub fn remaining(&self) -> u64 {
        self.shard.count_in(&self.missing)
    }

    pub fn file(&self) -> &ResultsFile {
        &self.file
    }
}

/// A golden run, with the worker that made it.
struct Survey {
    worker: Worker,
    golden: Golden,
    plan: Plan,
    inputs: Inputs,
}

impl Survey {
    fn of(setup: &Setup, core: usize) -> Result<Self> {
        Self::by(Worker::start(None)?, setup, core)
    }

    fn by(mut worker: Worker, setup: &Setup, core: usize) -> Result<Self> {
        let (golden, plan) = worker.link.prepare(setup, None, core)?;
        let inputs = Inputs::read(golden.inputs.iter().chain([&setup.program]))?;
        Ok(Self { worker, golden, plan, inputs })
    }
}
