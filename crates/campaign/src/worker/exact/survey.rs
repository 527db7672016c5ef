//! The golden run: made natively for its results, and under the clock to count it and to see that it repeats.

use super::budget::{Budget, Native};
use super::injector::Injector;
use crate::kernel::Journal;
use crate::models::{Census, Model, Tools};
use crate::plan::{Plan, Population};
use crate::run::{Ending, Launcher, Progress, Run};
use crate::worker::Ready;
use crate::worker::bench::Bench;
use crate::worker::protocol::{Conditions, Golden, Setup};
use crate::worker::trial::{self, Trial};
use anyhow::Result;
use clock::{Clock, Sites, Until};
use linux::process;
use linux::status::Status;
use sandbox::Sandbox;
use std::time::{Duration, Instant};

const PACE_STEPS: u64 = 16;

pub fn prepare(sandbox: Sandbox, setup: &Setup, known: Option<Golden>) -> Result<Ready> {
    let (objects, made_names) = Default::default();
    let tools = Tools { spec: setup.spec.clone().into(), objects, timed: false, made_names };
    let (mut launcher, mut writable, idle) =
        (trial::launcher(sandbox, setup)?, Vec::new(), &mut Clock::new(Sites::default())?);
    let (trial, (run, time)) =
        trial::until_it_can_write(&mut launcher, &mut writable, setup.golden_timeout, |launcher| {
            let mut run = launcher.start(idle, Some(Journal::default()))?;
            run.tracee.watch.deadline = Instant::now().checked_add(setup.golden_timeout);
            run.tracee.watch.resident_limit = Some(process::total_memory()? / 2);
            let (ending, time) = finish_timing(&mut run, idle)?;
            Ok((
                Trial { ending, files: run.files.clone(), journal: run.journal.take().unwrap_or_default() },
                (run, time),
            ))
        })?;
    let pid = run.tracee.pid();
    let (native, status) = (Native { cpu_time: process::cpu_time(pid)?, stops: run.stops }, Status::of(pid)?);
    let written = Status::read(&format!("/proc/{pid}/io")).and_then(|io| io.number("wchar", 10)).unwrap_or(0);
    drop(run);
    let limits = trial.limits(written + status.size("VmHWM")?, status.size("VmPeak")?)?;
    let conditions = Conditions { cpuid: launcher.cpuid.clone(), limits, writable, timed: None };
    let bench = Bench::new(tools, launcher, setup, &trial, conditions)?;
    let new_clock = if setup.spec.single_step { Clock::single_stepping } else { Clock::new };
    let mut clocks =
        bench.models.iter().map(|model| new_clock(model.sites(&bench.tools))).collect::<Result<Vec<_>>>()?;
    let (golden, plan) = match known {
        Some(golden) => (bench.adopt(golden)?, Plan::default()),
        None => {
            let (mut golden, plan) = survey(&bench, &mut clocks, &trial.journal, native.cpu_time)?;
            golden.cost.time = best_time(&bench.launcher, idle, time, setup.golden_timeout)?;
            golden.cost.memory = status.size("VmHWM")?.saturating_sub(status.size("RssFile")?);
            (golden, plan)
        }
    };
    let budget = Budget::new(&golden, &native, setup.spec.timeout);
    let mut injector = Injector::new(bench, clocks, budget, golden.repeats, setup.workers)?;
    injector.binds_address = trial.journal.needs_network;
    Ok((Box::new(injector), golden, plan))
}

/// With the processor time that it took, less that of setting up the sandbox.
fn finish_timing(run: &mut Run, clock: &mut Clock) -> Result<(Ending, Duration)> {
    let (pid, before) = (run.tracee.pid(), process::cpu_time(run.tracee.pid())?);
    Ok((run.finish_natively(clock)?, process::cpu_time(pid).unwrap_or_default().saturating_sub(before)))
}

/// A short run is timed a few times more, since one disturbance would outweigh it.
fn best_time(launcher: &Launcher, clock: &mut Clock, first: Duration, limit: Duration) -> Result<Duration> {
    let repeats = (Duration::from_millis(30).div_duration_f64(first) as u32).min(5);
    (0..repeats).try_fold(first, |best, _| {
        let mut run = launcher.start(clock, None)?;
        run.tracee.watch.deadline = Instant::now().checked_add(limit);
        finish_timing(&mut run, clock).map(|(_, time)| best.min(time))
    })
}

/// A run for each model, and one more that knows its length and times its parts.
fn survey(bench: &Bench, clocks: &mut [Clock], journal: &Journal, native_time: Duration) -> Result<(Golden, Plan)> {
    let (mut golden, mut populations) = (bench.begin_survey(journal)?, Vec::new());
    let start = |clock: &mut Clock| {
        let mut run = bench.launcher.start(clock, Some(Journal::default()))?;
        run.tracee.watch.cpu_limit = Some(bench.golden_timeout + 100 * native_time);
        Ok::<_, anyhow::Error>(run)
    };
    let confirm = |golden: &mut Golden, run: &Run, ending| {
        golden.repeats &=
            golden.instructions.replace(run.instructions()).is_none_or(|other| other == run.instructions());
        bench.confirm(golden, ending, &run.files)
    };
    for (model, clock) in bench.models.iter().zip(&mut *clocks) {
        let mut run = start(clock)?;
        let (population, ending) = match model {
            Model::Random(_) => {
                let ending = run.finish_counting(clock, u64::MAX)?;
                if !bench.tools.spec.scope.is_empty() {
                    golden.cost.run_length = golden.cost.run_length.max(Some(run.reading.count.sites));
                }
                (Population::Sites(run.reading.count.sites), ending)
            }
            Model::SystemCalls(model) => {
                let mut census = Census::new(&bench.tools)?;
                let ending = census.follow(&mut run, clock)?;
                (golden.take_in(census.list(model)), ending)
            }
            Model::Shortages => anyhow::bail!("a shortage needs timed mode"),
            Model::Walk(model) => {
                let (listing, ending) = model.list(&mut run, clock, &journal.objects)?;
                (golden.take_in(listing), ending)
            }
        };
        confirm(&mut golden, &run, ending)?;
        populations.push(population);
    }
    let (plan, mut run) = (bench.plan(populations)?, start(&mut clocks[0])?);
    let step = golden.instructions.unwrap_or(0) / PACE_STEPS;
    let mut stops = (1..PACE_STEPS).map(|index| Until::instructions(step * index));
    let ending = loop {
        let progress = run.advance(&mut clocks[0], stops.next().unwrap_or(Until::END))?;
        golden.pace.push(process::cpu_time(run.tracee.pid()).unwrap_or_default());
        if let Progress::Ended(ending) = progress {
            break ending;
        }
    };
    confirm(&mut golden, &run, ending)?;
    golden.cost.run_length = golden.cost.run_length.or(golden.instructions);
    if !golden.repeats {
        golden.notes.push("The golden run's instructions differ from one time to the next, so rows may too.".into());
    }
    Ok((golden, plan))
}
