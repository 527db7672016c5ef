//! Decides which schedule a search runs next. Its state depends only on the runs that it has been told of.

mod classics;
mod drawing;
mod explorer;
mod failures;
mod outcome;
mod sequential_test;
mod shrinker;
#[cfg(test)]
mod tests;

pub use explorer::{Explorer, Strategy};
pub use failures::{Failure, FailureList, UnfinishedFailure};
pub use outcome::{Observation, Purpose, RunOutcome, RunRecord, RunVerdict, Symptom, Trial};
pub use sequential_test::Tally;
pub use shrinker::ShrinkStage;

use crate::schedule::{Schedule, SearchSpace};
use results::service::SafetyMeasure;
use rng::SeededRng;
use std::collections::BTreeMap;
use std::time::Duration;

/// How often the run without faults is tried before the search gives up.
const MAX_BASELINE_RUNS: u64 = 3;
/// One run in this many explores, however much shrinking there is to do.
const RUNS_PER_EXPLORING_RUN: u64 = 5;
/// The shortest time that a service gets to settle while a failure is being shrunk, in milliseconds.
const MIN_SHRINKING_SETTLE_MS: u32 = 4000;

/// The numbers of exploring runs, by how they ended.
#[derive(Clone, Copy, Default)]
pub struct ExploringCounts {
    pub passed: u64,
    pub failed: u64,
    pub inconclusive: u64,
}

/// The state of one search.
pub struct Planner {
    pub space: SearchSpace,
    seed: u64,
    pub explorer: Explorer,
    pub failures: FailureList,
    /// The failures of earlier tasks, which are taken over once the service has passed without faults.
    pub inherited: Vec<UnfinishedFailure>,
    /// The number of failures with which the search only shrinks, and looks for no more.
    pub max_failures: Option<usize>,
    /// The number of runs of any purpose that have ended.
    pub run_count: u64,
    pub exploring: ExploringCounts,
    /// The reasons why runs were inconclusive: the first of each wording, and how often it came.
    pub doubts: BTreeMap<String, (String, u64)>,
    /// How many exploring runs have shown each violation that the file allows.
    pub allowed_violations: BTreeMap<SafetyMeasure, u64>,
    /// Whether the service has passed without faults.
    has_baseline: bool,
    baseline_runs: u64,
    /// How long each passing run took to settle.
    settle_times_ms: Vec<u32>,
    pub elapsed_s: f64,
    /// The number that the next run gets.
    next_run: u64,
}

impl Planner {
    pub fn new(space: SearchSpace, strategy: Strategy, seed: u64) -> Self {
        Self {
            space,
            seed,
            explorer: Explorer::new(strategy),
            failures: FailureList::default(),
            inherited: Vec::new(),
            max_failures: None,
            run_count: 0,
            exploring: ExploringCounts::default(),
            doubts: BTreeMap::new(),
            allowed_violations: BTreeMap::new(),
            has_baseline: false,
            baseline_runs: 0,
            settle_times_ms: Vec::new(),
            elapsed_s: 0.0,
            next_run: 1,
        }
    }

    /// Chooses the next run, given those that are under way. Returns `None` if there is none until one of those ends,
    /// or none that fits into `time_left`.
    pub fn next_trial(&mut self, running: &[&Trial], time_left: Duration) -> Option<Trial> {
        let number = self.next_run;
        let mut rng = SeededRng::new(self.seed, number);
        let fits = |schedule: &Schedule| Duration::from_millis(schedule.duration_ms().into()) < time_left;
        let shrinking = self.next_shrinking_run(running, &fits);
        let explores =
            self.has_baseline && self.max_failures.is_none_or(|enough| self.failures.distinct().count() < enough);
        let is_turn_to_explore = explores && number.is_multiple_of(RUNS_PER_EXPLORING_RUN);
        let (purpose, schedule) = match shrinking {
            Some(shrinking) if !is_turn_to_explore => shrinking,
            _ if explores => {
                let known = self.failures.all.iter().filter(|failure| failure.is_settled());
                let known: Vec<_> = known.map(|failure| failure.shrinker.best()).collect();
                let proposed = self.explorer.propose(&self.space, &known, running, &fits, &mut rng);
                proposed.map(|schedule| (Purpose::Explore, schedule)).or(shrinking)?
            }
            _ if running.is_empty()
                && self.failures.distinct().next().is_none()
                && !time_left.is_zero()
                && self.baseline_runs < MAX_BASELINE_RUNS =>
            {
                (Purpose::Baseline, Schedule::default())
            }
            _ => return None,
        };
        self.next_run += 1;
        let is_patient = |index: usize| self.failures.all[index].symptom.is_liveness();
        let settle_ms =
            matches!(purpose, Purpose::Shrink(index) if !is_patient(index)).then(|| self.shrinking_settle_ms());
        // A service that took no write in its first run may only be slow to get going.
        let stretch = if purpose == Purpose::Baseline { 3u32.pow(self.baseline_runs as u32) } else { 1 };
        Some(Trial {
            number,
            purpose,
            duration_ms: stretch * schedule.duration_ms(),
            schedule,
            seed: rng.below(1_000_000),
            settle_ms,
        })
    }

    /// Chooses a run for the gravest failure that wants one.
    fn next_shrinking_run(&self, running: &[&Trial], fits: &dyn Fn(&Schedule) -> bool) -> Option<(Purpose, Schedule)> {
        let mut by_gravity: Vec<_> = self.failures.all.iter().enumerate().collect();
        by_gravity.sort_by_key(|(_, failure)| failure.symptom);
        by_gravity.into_iter().find_map(|(index, Failure { shrinker, .. })| {
            let is_measuring = shrinker.stage() == ShrinkStage::Measuring;
            let purpose = if is_measuring { Purpose::Measure(index) } else { Purpose::Shrink(index) };
            let under_way = |schedule: &Schedule| {
                running.iter().filter(|trial| trial.purpose == purpose && trial.schedule == *schedule).count() as u32
            };
            Some((purpose, shrinker.wanted_schedules(under_way).find(|schedule| fits(schedule))?.clone()))
        })
    }

    /// A time in which the service nearly always settles if it is going to. A failing run waits for all of it.
    fn shrinking_settle_ms(&self) -> u32 {
        let times = &self.settle_times_ms;
        let slow = times.get(times.len() * 19 / 20).copied().unwrap_or(0);
        (slow + slow / 2).max(MIN_SHRINKING_SETTLE_MS)
    }

    /// Takes in a run that has ended.
    pub fn record(&mut self, record: &RunRecord) {
        let RunRecord { trial, elapsed_s, .. } = record;
        self.run_count += 1;
        self.elapsed_s = self.elapsed_s.max(*elapsed_s);
        self.next_run = self.next_run.max(trial.number + 1);
        match trial.purpose {
            Purpose::Baseline | Purpose::Explore => self.record_exploring(record),
            Purpose::Shrink(index) | Purpose::Measure(index) => self.failures.add_rerun(index, &self.space, record),
        }
    }

    fn record_exploring(&mut self, record: &RunRecord) {
        let RunRecord { trial, outcome, .. } = record;
        let is_baseline = trial.purpose == Purpose::Baseline;
        self.baseline_runs += u64::from(is_baseline);
        self.explorer.record(trial, outcome);
        for &measure in &outcome.allowed_violations {
            *self.allowed_violations.entry(measure).or_default() += 1;
        }
        match &outcome.verdict {
            RunVerdict::Pass => {
                self.has_baseline = true;
                self.inherited.drain(..).for_each(|failure| self.failures.adopt(&self.space, failure));
                self.exploring.passed += u64::from(!is_baseline);
                let place = self.settle_times_ms.partition_point(|&time| time < outcome.settle_ms);
                self.settle_times_ms.insert(place, outcome.settle_ms);
            }
            RunVerdict::Inconclusive(reason) | RunVerdict::CouldNotRun(reason) => {
                self.exploring.inconclusive += u64::from(!is_baseline);
                let wording = reason.chars().filter(|letter| letter.is_alphabetic()).take(40).collect();
                self.doubts.entry(wording).or_insert((reason.clone(), 0)).1 += 1;
            }
            RunVerdict::Fail(_) => {
                self.exploring.failed += u64::from(!is_baseline);
                self.failures.add_sighting(&self.space, record);
            }
        }
    }
}
