//! Tells distinct failures apart, so that each is shrunk once.

use super::outcome::{RunRecord, Symptom};
use super::shrinker::{FailingRun, Shrinker};
use crate::schedule::{Schedule, SearchSpace};
use serde::{Deserialize, Serialize};

/// The most failures with one symptom that are shrunk. A failure that seldom repeats cannot be told from its like.
const MAX_FAILURES_PER_SYMPTOM: usize = 5;
/// How often a failure that seldom repeats is shrunk from other schedules, in the hope of a better one.
const MAX_ATTEMPTS: u32 = 3;
/// The most failing schedules that wait while one with the same symptom is being shrunk.
const MAX_WAITING_SCHEDULES: usize = 50;

/// One way in which the service has failed.
pub struct Failure {
    pub symptom: Symptom,
    /// How long the search had run when it found the failure.
    pub found_after_s: f64,
    /// The number of the run that first showed it.
    pub found_in_run: u64,
    pub shrinker: Shrinker,
    /// The number of schedules that have been found to fail in this way.
    pub sightings: u64,
    /// How many of those have been shrunk.
    attempts: u32,
    /// Whether shrinking has shown this to be the same as another failure, which stands for both.
    is_duplicate: bool,
}

/// A failure whose shrinking was cut short, in the form in which another task takes it over.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnfinishedFailure {
    symptom: Symptom,
    found_after_s: f64,
    found_in_run: u64,
    original: Schedule,
    best: Schedule,
    /// The seed of a run that has failed.
    seed: u64,
}

/// A schedule whose run has failed, and which no failure accounts for yet.
struct Sighting {
    symptom: Symptom,
    /// The steps that were applied.
    schedule: Schedule,
    run: FailingRun,
    /// Whether an overloaded machine may have caused the symptom.
    may_be_overload: bool,
    elapsed_s: f64,
}

/// All failures of one search, in the order in which they were found.
#[derive(Default)]
pub struct FailureList {
    pub all: Vec<Failure>,
    waiting: Vec<Sighting>,
}

impl Failure {
    /// Whether a schedule with this symptom may have failed for the same reason.
    pub fn covers(&self, symptom: Symptom, schedule: &Schedule) -> bool {
        self.symptom == symptom && schedule.includes_families_of(self.shrinker.best())
    }

    /// What another task needs to go on shrinking the failure, unless that is done.
    pub fn unfinished(&self) -> Option<UnfinishedFailure> {
        let Self { symptom, found_after_s, found_in_run, ref shrinker, .. } = *self;
        (!shrinker.is_done()).then(|| UnfinishedFailure {
            symptom,
            found_after_s,
            found_in_run,
            original: shrinker.original().clone(),
            best: shrinker.best().clone(),
            seed: shrinker.example().seed,
        })
    }

    fn is_distinct(&self) -> bool {
        !self.is_duplicate && !self.shrinker.is_unconfirmed()
    }

    /// Whether there is no more to be gained from other schedules that fail in this way.
    pub fn is_settled(&self) -> bool {
        self.is_distinct() && (self.shrinker.is_reliable() || self.attempts >= MAX_ATTEMPTS)
    }
}

impl FailureList {
    pub fn distinct(&self) -> impl Iterator<Item = &Failure> {
        self.all.iter().filter(|failure| failure.is_distinct())
    }

    /// The failures that an overloaded machine may have caused.
    pub fn unconfirmed(&self) -> impl Iterator<Item = &Failure> {
        self.all.iter().filter(|failure| failure.shrinker.is_unconfirmed())
    }

    /// The numbers of the runs whose results may still be needed for a report.
    pub fn runs_to_keep(&self) -> impl Iterator<Item = u64> {
        let of_failures = self.all.iter().flat_map(|failure| failure.shrinker.failing_runs());
        of_failures.chain(self.waiting.iter().map(|sighting| sighting.run.number))
    }

    /// Takes over a failure from another task, unless this one's machine lacks some of its faults.
    pub fn adopt(&mut self, space: &SearchSpace, failure: UnfinishedFailure) {
        let UnfinishedFailure { symptom, found_after_s, found_in_run, original, best, seed } = failure;
        if space.permits(&original) && space.permits(&best) {
            let shrinker = Shrinker::resuming(original, best, seed);
            self.all.push(Failure {
                symptom,
                found_after_s,
                found_in_run,
                shrinker,
                sightings: 0,
                attempts: 1,
                is_duplicate: false,
            });
        }
    }

    /// Takes in a run that has failed, by its gravest symptom.
    pub fn add_sighting(&mut self, space: &SearchSpace, RunRecord { trial, outcome, elapsed_s }: &RunRecord) {
        let Some(&symptom) = outcome.symptoms().iter().min() else { return };
        let applied = trial.schedule.keeping(|index| outcome.is_applied(index));
        self.account_for(Sighting {
            symptom,
            schedule: if space.permits(&applied) { applied } else { trial.schedule.clone() },
            run: FailingRun { number: trial.number, seed: trial.seed },
            may_be_overload: symptom.is_liveness() && outcome.was_overloaded,
            elapsed_s: *elapsed_s,
        });
    }

    /// Takes in a run that was made to shrink or to measure the failure with this index.
    pub fn add_rerun(&mut self, index: usize, space: &SearchSpace, record: &RunRecord) {
        let RunRecord { trial, outcome, .. } = record;
        let Some(failure) = self.all.get_mut(index) else { return };
        let has_failed = outcome.symptoms().contains(&failure.symptom);
        if !failure.shrinker.is_done() {
            failure.shrinker.record(space, trial, outcome, has_failed);
            if failure.shrinker.is_done() {
                self.conclude(index);
            }
        }
        // Another symptom is a finding too, unless the run had less than its time to settle.
        if !has_failed && trial.settle_ms.is_none() {
            self.add_sighting(space, record);
        }
    }

    /// Counts a failing schedule towards a known failure, makes it wait for one that is being shrunk, or starts to
    /// shrink it.
    fn account_for(&mut self, sighting: Sighting) {
        let is_given_up = |failure: &Failure| failure.shrinker.is_done() && failure.shrinker.is_unconfirmed();
        let is_alike = |failure: &Failure| failure.symptom == sighting.symptom && !is_given_up(failure);
        let alike: Vec<_> = (0..self.all.len()).filter(|&index| is_alike(&self.all[index])).collect();
        let distinct: Vec<_> = alike.iter().copied().filter(|&index| self.all[index].is_distinct()).collect();
        let being_shrunk = alike.iter().copied().find(|&index| !self.all[index].shrinker.is_done());
        let known = self
            .all
            .iter()
            .position(|failure| failure.is_settled() && failure.covers(sighting.symptom, &sighting.schedule));
        let counted_for = match (known, being_shrunk) {
            (Some(known), _) => known,
            (None, Some(_)) if self.waiting.len() < MAX_WAITING_SCHEDULES => return self.waiting.push(sighting),
            (None, Some(index)) => index,
            (None, None) if distinct.len() >= MAX_FAILURES_PER_SYMPTOM => distinct[0],
            (None, None) => {
                let Sighting { symptom, schedule, run, may_be_overload, elapsed_s } = sighting;
                let shrinker = Shrinker::new(schedule, run, may_be_overload);
                self.all.push(Failure {
                    symptom,
                    found_after_s: elapsed_s,
                    found_in_run: run.number,
                    shrinker,
                    sightings: 0,
                    attempts: 1,
                    is_duplicate: false,
                });
                self.all.len() - 1
            }
        };
        self.all[counted_for].sightings += 1;
    }

    /// Merges a failure that has just been shrunk with an earlier one that covers it, and looks again at the schedules
    /// that have waited for it.
    fn conclude(&mut self, index: usize) {
        let new = &self.all[index];
        let covers_new = |other: &Failure| {
            new.is_distinct() && other.is_distinct() && other.covers(new.symptom, new.shrinker.best())
        };
        if let Some(earlier) = self.all[..index].iter().position(covers_new) {
            let rate = |index: usize| self.all[index].shrinker.reproduction().rate();
            let is_new_better = !self.all[earlier].shrinker.is_reliable() && rate(index) > rate(earlier);
            let (kept, dropped) = if is_new_better { (index, earlier) } else { (earlier, index) };
            self.all[kept].sightings += self.all[dropped].sightings;
            self.all[kept].attempts += self.all[dropped].attempts;
            self.all[kept].found_after_s = self.all[earlier].found_after_s;
            self.all[kept].found_in_run = self.all[earlier].found_in_run;
            self.all[dropped].is_duplicate = true;
        }
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.sort_by_key(|sighting| sighting.schedule.0.len());
        waiting.into_iter().for_each(|sighting| self.account_for(sighting));
    }
}
