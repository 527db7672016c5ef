//! The golden run in timed mode, made several times to see that its results repeat.

use super::moments::MOMENTS;
use super::{Injector, date};
use crate::crowd::{Allowance, Crowd, Meddler, Process, Usage};
use crate::kernel::{Journal, Tampering};
use crate::models::{Census, Model, ModelName, Tools};
use crate::plan::{Plan, Population};
use crate::run::Launcher;
use crate::worker::Ready;
use crate::worker::bench::Bench;
use crate::worker::protocol::{Conditions, Golden, Setup, Timed};
use crate::worker::trial::{self, Trial};
use crate::{Judging, Persistence, Spec};
use anyhow::{Result, bail};
use linux::process::{self, Pid};
use linux::tracee::Tracee;
use sandbox::Sandbox;
use std::rc::Rc;
use std::time::Duration;

/// Besides the first, and those that list calls.
const REPEATS: usize = 3;
const MOST_THREADS: usize = 4096;

impl Meddler for Census {
    fn traced_calls(&self) -> Vec<i64> {
        Census::traced_calls(self)
    }

    fn before_call(&mut self, tracee: &mut Tracee, process: &Process) -> Result<Option<Tampering>> {
        Ok(self.before(tracee, process.caller(), tracee.registers.call_number(), None)?.then(|| Tampering::of(tracee)))
    }

    fn after_call(&mut self, thread: Pid, result: i64) {
        self.after(thread, result);
    }
}

fn check_options(spec: &Spec, reason: &str) -> Result<()> {
    use ModelName::*;
    let has_bits = [Reg, Mem, Code].into_iter().any(|model| spec.has(model));
    let what = match [Bus, Call, Mutate, List].into_iter().find(|&model| spec.has(model)) {
        Some(List) => "--faults".into(),
        Some(model) => format!("--model {}", model.name()),
        None if spec.full_latency => "--full-latency".into(),
        None if spec.bits.per_run > 1 => "--per-run".into(),
        None if has_bits && spec.persistence.is_some_and(|how| how != Persistence::Transient) => "--persistence".into(),
        None => return Ok(()),
    };
    if let Some(obstacle) = crate::worker::probe::obstacle_to_the_clock() {
        bail!("{what} needs the instruction clock, but {obstacle}; {}", sandbox::remedy());
    }
    bail!(
        "{what} needs the instruction clock, but {reason}; run one process with one thread and no compiler inside, \
         or use single reg, mem, code, syscall or param faults"
    )
}

fn run(launcher: &Launcher, date_moves: bool, time: Duration, meddler: &mut dyn Meddler) -> Result<(Trial, Usage)> {
    let resident = process::total_memory()? / 2;
    let allowance = Allowance { own_time: time, wall_time: time.saturating_mul(3), threads: MOST_THREADS, resident };
    let mut crowd = Crowd::start(launcher, date(date_moves), Some(Journal::default()), meddler)?;
    let ending = crowd.finish(&allowance, meddler)?;
    Ok((Trial { ending, files: crowd.files.clone(), journal: crowd.journal.take().unwrap_or_default() }, crowd.usage))
}

pub fn prepare(
    sandbox: Sandbox,
    cgroup: Option<sandbox::cgroup::Cgroup>,
    setup: &Setup,
    known: Option<Golden>,
    reason: String,
) -> Result<Ready> {
    check_options(&setup.spec, &reason)?;
    let (mut launcher, mut writable, time_limit) = (trial::launcher(sandbox, setup)?, Vec::new(), setup.golden_timeout);
    let settled = setup.conditions.as_ref().and_then(|known| known.timed.as_ref()).map(|timed| timed.date_moves);
    let mut date_moves = settled.unwrap_or(true);
    let (mut trial, mut usage) = trial::until_it_can_write(&mut launcher, &mut writable, time_limit, |launcher| {
        run(launcher, date_moves, time_limit, &mut ())
    })?;
    if settled.is_none() {
        // A date that stands still repeats best, but a program may wait for it to pass, or divide by how much has.
        let still = run(&launcher, false, Allowance::beyond(&usage, Duration::ZERO).own_time, &mut ())?;
        date_moves = still.0.ending != trial.ending;
        (trial, usage) = if date_moves { (trial, usage) } else { still };
    }
    let limits = trial.limits(usage.stored + usage.resident, usage.address_space)?;
    let timed = Some(Timed { reason: reason.clone(), date_moves });
    let conditions = Conditions { cpuid: Default::default(), limits, writable, timed };
    let made_names = Rc::new(trial.journal.touched.iter().filter_map(|path| Some(path.file_name()?.into())).collect());
    let tools = Tools { spec: setup.spec.clone().into(), objects: Default::default(), timed: true, made_names };
    let bench = Bench::new(tools, launcher, setup, &trial, conditions)?;
    let mut injector = Injector { bench, golden: usage, traced: usage, date_moves, cgroup };
    let (golden, plan) = match known {
        Some(golden) => (injector.bench.adopt(golden)?, Plan::default()),
        None => injector.survey(&trial.journal, &reason)?,
    };
    injector.golden.wall_time = golden.pace.first().copied().unwrap_or(usage.wall_time);
    injector.traced.wall_time = golden.pace.last().copied().unwrap_or(usage.wall_time);
    Ok((Box::new(injector), golden, plan))
}

impl Injector {
    fn survey(&self, journal: &Journal, reason: &str) -> Result<(Golden, Plan)> {
        let bench = &self.bench;
        let (mut golden, mut populations, mut traced) = (bench.begin_survey(journal)?, Vec::new(), Duration::ZERO);
        let repeat = |golden: &mut Golden, meddler: &mut dyn Meddler| {
            let (again, usage) = run(&bench.launcher, self.date_moves, 2 * bench.golden_timeout, meddler)?;
            bench.confirm(golden, again.ending, &again.files).map(|()| usage.wall_time)
        };
        for model in &bench.models {
            populations.push(match model {
                Model::SystemCalls(model) => {
                    let mut census = Census::new(&bench.tools)?;
                    traced = traced.max(repeat(&mut golden, &mut census)?);
                    golden.take_in(census.list(model))
                }
                Model::Shortages => {
                    // The golden run must be known to repeat, or any level would seem to fail.
                    repeat(&mut golden, &mut ())?;
                    Population::List(self.list_shortages()?)
                }
                _ => Population::Sites(MOMENTS),
            });
        }
        let plan = bench.plan(populations)?;
        let mut times = (0..REPEATS).map(|_| repeat(&mut golden, &mut ())).collect::<Result<Vec<_>>>()?;
        times.sort();
        (golden.cost.time, golden.cost.memory) = (times[0], self.golden.resident);
        (golden.pace, golden.repeats) = (vec![times[REPEATS / 2], traced.max(times[REPEATS / 2])], false);
        // What the user has left out of the results may differ the next time, even if it has not so far.
        golden.digest = golden.digest.filter(|_| bench.tools.spec.judging == Judging::default());
        let moving =
            if self.date_moves { " The date moves on from the same start, as the program needs it to." } else { "" };
        let note = format!("Timed mode, because {reason}: the same seed does not give the same rows.{moving}");
        golden.notes.insert(0, note);
        Ok((golden, plan))
    }
}
