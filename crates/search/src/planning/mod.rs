//! Decides which schedule a search runs next. Its state depends only on the runs that it has been told of.

mod drawing;
mod explorer;
mod outcome;
mod sequential_test;
mod shrinker;
#[cfg(test)]
pub mod tests;

pub use explorer::{Explorer, Strategy};
pub use outcome::{Observation, Purpose, RunOutcome, RunRecord, RunVerdict, Symptom, Trial};
pub use sequential_test::Tally;
pub use shrinker::{ShrinkStage, Shrinker};

use crate::schedule::{Schedule, SearchSpace};
use results::service::SafetyMeasure;
use rng::SeededRng;
use shrinker::FailingRun;
use std::collections::BTreeMap;

/// How often the run without faults is tried before the search gives up.
const MAX_BASELINE_RUNS: u64 = 3;
/// One run in this many explores, however much shrinking there is to do.
const RUNS_PER_EXPLORING_RUN: u64 = 5;
/// The most failures with one symptom that are shrunk. A failure that seldom repeats cannot be told from its like.
const MAX_FAILURES_PER_SYMPTOM: usize = 5;
/// The most failing schedules that wait while one with the same symptom is being shrunk.
const MAX_WAITING_SCHEDULES: usize = 50;
/// The shortest time that a service gets to settle while a failure is being shrunk, in milliseconds.
const MIN_SHRINKING_SETTLE_MS: u32 = 4000;

/// One distinct way in which the service has failed.
pub struct Failure {
    pub symptom: Symptom,
    /// How long the search had run when it found the failure.
    pub found_after_s: f64,
    pub shrinker: Shrinker,
    /// The number of exploring runs that have failed in this way.
    pub sightings: u64,
    /// Whether shrinking has shown this to be an earlier failure.
    pub is_duplicate: bool,
}

/// A schedule whose run has failed, and which no failure accounts for yet.
struct Sighting {
    symptom: Symptom,
    /// The steps that were applied.
    schedule: Schedule,
    run: FailingRun,
    elapsed_s: f64,
}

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
    pub failures: Vec<Failure>,
    waiting: Vec<Sighting>,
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
            failures: Vec::new(),
            waiting: Vec::new(),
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

    /// Whether the service has not passed without faults, and no fault can therefore be judged.
    pub fn lacks_baseline(&self) -> bool {
        !self.has_baseline
    }

    pub fn distinct_failures(&self) -> impl Iterator<Item = &Failure> {
        self.failures.iter().filter(|failure| !failure.is_duplicate)
    }

    /// The numbers of the runs whose results may still be needed for a report.
    pub fn runs_to_keep(&self) -> impl Iterator<Item = u64> {
        let of_failures = self.distinct_failures().flat_map(|failure| failure.shrinker.failing_runs());
        of_failures.chain(self.waiting.iter().map(|sighting| sighting.run.number))
    }

    /// Chooses the next run, given those that are under way. Returns `None` if there is none until one of those ends.
    pub fn next_trial(&mut self, running: &[&Trial]) -> Option<Trial> {
        let number = self.next_run;
        let mut rng = SeededRng::new(self.seed, number);
        let shrinking = self.next_shrinking_run(running);
        let is_turn_to_explore = self.has_baseline && number.is_multiple_of(RUNS_PER_EXPLORING_RUN);
        let (purpose, schedule) = match shrinking {
            Some(shrinking) if !is_turn_to_explore => shrinking,
            _ if self.has_baseline => {
                let known: Vec<_> = self.distinct_failures().filter(|failure| failure.shrinker.is_done()).collect();
                let known: Vec<_> = known.iter().map(|failure| failure.shrinker.best()).collect();
                (Purpose::Explore, self.explorer.propose(&self.space, &known, &mut rng)?)
            }
            _ if running.is_empty() && self.failures.is_empty() && self.baseline_runs < MAX_BASELINE_RUNS => {
                (Purpose::Baseline, Schedule::default())
            }
            _ => return None,
        };
        self.next_run += 1;
        let settle_ms = matches!(purpose, Purpose::Shrink(_)).then(|| self.shrinking_settle_ms());
        Some(Trial { number, purpose, schedule, seed: rng.below(1_000_000), settle_ms })
    }

    /// Chooses a run for the gravest failure that wants one.
    fn next_shrinking_run(&self, running: &[&Trial]) -> Option<(Purpose, Schedule)> {
        let mut by_gravity: Vec<_> = self.failures.iter().enumerate().collect();
        by_gravity.sort_by_key(|(_, failure)| failure.symptom);
        by_gravity.into_iter().find_map(|(index, Failure { shrinker, .. })| {
            let is_measuring = shrinker.stage() == ShrinkStage::Measuring;
            let purpose = if is_measuring { Purpose::Measure(index) } else { Purpose::Shrink(index) };
            let under_way = |schedule: &Schedule| {
                running.iter().filter(|trial| trial.purpose == purpose && trial.schedule == *schedule).count() as u32
            };
            Some((purpose, shrinker.next_schedule(under_way)?.clone()))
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
        let RunRecord { trial, outcome, elapsed_s } = record;
        self.run_count += 1;
        self.elapsed_s = self.elapsed_s.max(*elapsed_s);
        self.next_run = self.next_run.max(trial.number + 1);
        match trial.purpose {
            Purpose::Baseline | Purpose::Explore => self.record_exploring(record),
            Purpose::Shrink(index) | Purpose::Measure(index) => {
                let Some(failure) = self.failures.get_mut(index).filter(|failure| !failure.shrinker.is_done()) else {
                    return;
                };
                let has_failed = outcome.symptoms().contains(&failure.symptom);
                failure.shrinker.record(&self.space, trial, has_failed);
                if failure.shrinker.is_done() {
                    self.conclude_failure(index);
                }
            }
        }
    }

    fn record_exploring(&mut self, RunRecord { trial, outcome, elapsed_s }: &RunRecord) {
        let is_baseline = trial.purpose == Purpose::Baseline;
        self.baseline_runs += u64::from(is_baseline);
        self.explorer.record(trial, outcome);
        for &measure in &outcome.allowed_violations {
            *self.allowed_violations.entry(measure).or_default() += 1;
        }
        match &outcome.verdict {
            RunVerdict::Pass => {
                self.has_baseline = true;
                self.exploring.passed += u64::from(!is_baseline);
                let place = self.settle_times_ms.partition_point(|&time| time < outcome.settle_ms);
                self.settle_times_ms.insert(place, outcome.settle_ms);
            }
            RunVerdict::Inconclusive(reason) | RunVerdict::CouldNotRun(reason) => {
                self.exploring.inconclusive += u64::from(!is_baseline);
                let wording = reason.chars().filter(|letter| letter.is_alphabetic()).take(40).collect();
                self.doubts.entry(wording).or_insert((reason.clone(), 0)).1 += 1;
            }
            RunVerdict::Fail(symptoms) => {
                self.exploring.failed += u64::from(!is_baseline);
                let Some(&symptom) = symptoms.iter().min() else { return };
                let applied = trial.schedule.keeping(|index| outcome.is_applied(index));
                let schedule = if self.space.permits(&applied) { applied } else { trial.schedule.clone() };
                self.account_for(Sighting {
                    symptom,
                    schedule,
                    run: FailingRun { number: trial.number, seed: trial.seed },
                    elapsed_s: *elapsed_s,
                });
            }
        }
    }

    /// The first failure that has been shrunk to a part of this schedule, and has this symptom.
    fn explaining_failure(&self, symptom: Symptom, schedule: &Schedule) -> Option<usize> {
        self.failures.iter().position(|failure| {
            let is_known = failure.shrinker.is_done() && !failure.is_duplicate;
            is_known && failure.symptom == symptom && schedule.includes_families_of(failure.shrinker.best())
        })
    }

    /// Counts a failing schedule towards a known failure, makes it wait for one that is being shrunk, or starts to
    /// shrink it.
    fn account_for(&mut self, sighting: Sighting) {
        let alike: Vec<_> =
            (0..self.failures.len()).filter(|&index| self.failures[index].symptom == sighting.symptom).collect();
        let being_shrunk = alike.iter().copied().find(|&index| !self.failures[index].shrinker.is_done());
        let counted_for = match (self.explaining_failure(sighting.symptom, &sighting.schedule), being_shrunk) {
            (Some(known), _) => known,
            (None, Some(_)) if self.waiting.len() < MAX_WAITING_SCHEDULES => return self.waiting.push(sighting),
            (None, Some(index)) => index,
            (None, None) if alike.len() >= MAX_FAILURES_PER_SYMPTOM => alike[0],
            (None, None) => {
                let Sighting { symptom, schedule, run, elapsed_s } = sighting;
                let shrinker = Shrinker::new(schedule, run);
                self.failures.push(Failure {
                    symptom,
                    found_after_s: elapsed_s,
                    shrinker,
                    sightings: 0,
                    is_duplicate: false,
                });
                self.failures.len() - 1
            }
        };
        self.failures[counted_for].sightings += 1;
    }

    /// Merges a failure that has just been shrunk into an earlier one of the same kind, and looks again at the
    /// schedules that have waited for it.
    fn conclude_failure(&mut self, index: usize) {
        let failure = &self.failures[index];
        if let Some(earlier) =
            self.explaining_failure(failure.symptom, failure.shrinker.best()).filter(|&other| other != index)
        {
            self.failures[earlier].sightings += self.failures[index].sightings;
            self.failures[index].is_duplicate = true;
        }
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.sort_by_key(|sighting| sighting.schedule.0.len());
        waiting.into_iter().for_each(|sighting| self.account_for(sighting));
    }
}
