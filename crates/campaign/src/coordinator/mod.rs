//! The side of a campaign that stays outside the sandbox: it starts the workers and keeps the results file.

mod destination;
mod dispatch;
mod doctor;
mod environment;
mod inputs;
mod places;
mod program;
mod recipe;
mod replay;
mod workers;

pub use doctor::{Finding, diagnose};
pub use program::find_input;
pub use replay::{debug, replay};

use crate::plan::Plan;
use crate::worker::protocol::{Golden, Setup};
use crate::{Spec, Text};
use anyhow::Result;
use destination::Destination;
use inputs::Inputs;
use recipe::Recipe;
use results::{Campaign, ResultsFile};
use sandbox::cgroup::Lease;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use workers::Worker;

/// A campaign, and how to carry it out. Only the spec bears on the rows.
pub struct Job {
    pub spec: Spec,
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
    /// The ids that have no row yet.
    missing: Vec<Range<u64>>,
    setup: Setup,
    golden: Golden,
    plan: Plan,
    inputs: Inputs,
    surveyor: Worker,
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

impl Prepared {
    /// The caller must have one thread until `on_start` is called, which is before the golden run.
    pub fn new(job: Job, on_start: impl FnOnce()) -> Result<Self> {
        let started = Instant::now();
        job.spec.validate()?;
        let program = program::find(&job.spec)?;
        let lease = lease_for(&job.spec)?;
        on_start();
        let destination = Destination::new(&job, &program)?;
        let cores = workers::cores(job.workers)?;
        let mut setup = Setup {
            environment: environment::current(&job.spec),
            spec: job.spec,
            program: Text::new(program),
            hidden: destination.hidden(),
            golden_timeout: job.golden_timeout,
            conditions: None,
            cgroups: lease.iter().flat_map(|lease| lease.homes.clone()).collect(),
        };
        let mut survey = Survey::of(&setup, cores[0])?;
        let mut resumed = None;
        for (mut file, recipe) in destination.earlier(&setup.spec)? {
            // Another shell has other variables, which move the stack and change the count but not the results.
            if recipe.has_same_results(&survey) && recipe.mismatch(&survey).is_some() {
                let earlier = recipe.setup(setup.hidden.clone(), setup.golden_timeout, &lease);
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
        let file = resumed.map_or_else(|| destination.create(&campaign(job.variant, &setup, &survey)?), Ok)?;
        let Survey { worker: surveyor, golden, plan, inputs } = survey;
        Ok(Self {
            missing: file.missing(plan.total)?,
            file,
            setup,
            golden,
            plan,
            inputs,
            surveyor,
            cores,
            started,
            lease,
        })
    }

    pub fn planned(&self) -> u64 {
        self.plan.total
    }

    /// How many faults are still to be injected.
    pub fn remaining(&self) -> u64 {
        self.missing.iter().map(|ids| ids.end - ids.start).sum()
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

fn campaign(variant: String, setup: &Setup, survey: &Survey) -> Result<Campaign> {
    let (spec, golden) = (&setup.spec, &survey.golden);
    let timed =
        spec.timeout.map(|_| "With --timeout the machine's load can decide which runs count as hangs.".to_owned());
    Ok(Campaign {
        variant,
        command: spec.command_line(),
        seed: spec.seed,
        planned: survey.plan.total,
        instructions: golden.instructions,
        cost: golden.cost,
        shortcuts: spec.shortcuts,
        full_latency: spec.full_latency,
        repeatable: golden.repeats && timed.is_none(),
        notes: golden.notes.iter().chain(&timed).cloned().collect::<Vec<_>>().join("\n"),
        recipe: serde_json::to_string(&Recipe::of(setup, survey))?,
    })
}
