//! Shrinks one failing schedule, although the service does not repeat exactly.
//!
//! It works in rounds. Each round runs some candidates that differ a little from the best schedule so far, until a
//! sequential test says of each whether it fails about as often. The rate of the result is then measured on fresh runs,
//! since those that have selected it flatter it.

use super::outcome::{Purpose, RunOutcome, RunVerdict, Trial};
use super::sequential_test::{SequentialTest, Tally};
use crate::schedule::edits::Simplification;
use crate::schedule::{Schedule, SearchSpace};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// The number of runs in which the rate of reproduction is measured.
const MEASURING_RUNS: u32 = 20;
/// The runs that show whether the failure comes again at all, and how many there are if it seldom does.
const MIN_CONFIRMING_RUNS: u32 = 4;
const MAX_CONFIRMING_RUNS: u32 = 12;
/// How many of those runs must fail for the rest to be left out.
const CONFIRMING_FAILURES: u32 = 2;
/// A failure is reliable if its schedule fails in at least this share of the runs.
const RELIABLE_RATE: f64 = 0.5;
/// A candidate with fewer faults must not fail as seldom as this fraction of the best schedule's rate.
const WORSE_WITH_FEWER_FAULTS: f64 = 1.0 / 3.0;
/// The same for a candidate that is only plainer or shorter, which is worth less.
const WORSE_WHEN_PLAINER: f64 = 0.55;
/// If the result is measured below this rate, an earlier schedule is considered in its place.
const GOING_BACK_RATE: f64 = 0.6;
/// How much higher the rate of an earlier and larger schedule must be for it to be preferred.
const CLEAR_ADVANTAGE: f64 = 0.2;
/// A schedule that fails at this rate needs no strengthening.
const GOOD_RATE: f64 = 0.75;
/// A schedule that fails less often than this is strengthened before it is shrunk, since shrinking would take long.
const LOW_RATE: f64 = 0.4;
const MAX_STRENGTHENING_ROUNDS: u32 = 3;
const MAX_SIMPLIFYING_ROUNDS: u32 = 2;
const MAX_VARIATIONS: usize = 14;
/// A number that no run has.
const NO_RUN: u64 = 0;

/// What a shrinker is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShrinkStage {
    Confirming,
    RemovingFaults,
    /// Looking for a like schedule that fails more often.
    Strengthening,
    /// Trying each simplification by itself.
    Simplifying,
    /// Trying the simplifications that have worked together.
    Combining,
    Measuring,
    Done,
}

/// A run that has failed.
#[derive(Clone, Copy)]
pub struct FailingRun {
    pub number: u64,
    pub seed: u64,
}

/// What is known about one schedule.
#[derive(Default)]
struct ScheduleEvidence {
    shrinking: Tally,
    measured: Tally,
    /// The latest run that failed.
    failing_run: Option<FailingRun>,
}

/// A schedule that is tried in a round.
struct Candidate {
    schedule: Schedule,
    simplification: Option<Simplification>,
}

/// The state of the shrinking of one failure.
pub struct Shrinker {
    /// The schedules that have been the best, from the one that was found to the best now.
    history: Vec<Schedule>,
    /// The run in which the failure was found.
    first_run: FailingRun,
    evidence: HashMap<Schedule, ScheduleEvidence>,
    stage: ShrinkStage,
    candidates: Vec<Candidate>,
    test: SequentialTest,
    strengthening_rounds: u32,
    simplifying_rounds: u32,
    /// The schedules of which no fault can be removed, or which cannot be strengthened.
    exhausted: Vec<(ShrinkStage, Schedule)>,
    /// Whether the result has failed so seldom that an earlier schedule has been measured in its place.
    has_gone_back: bool,
    /// Whether an overloaded machine may have caused every run that has failed so far.
    may_be_overload: bool,
    /// The number of runs that have passed.
    passes: u32,
    /// Whether one of those has settled late.
    has_passed_late: bool,
}

/// The test of whether a candidate fails at `rate`, or only at the fraction `worse` of that.
fn no_worse_than(rate: f64, worse: f64) -> SequentialTest {
    let high = rate.min(0.9);
    SequentialTest { high, low: high * worse, odds_to_accept: 8.0, odds_to_reject: 20.0 }
}

fn better_than(rate: f64) -> SequentialTest {
    SequentialTest { high: (rate + 0.45).min(0.95), low: rate.max(0.1), odds_to_accept: 12.0, odds_to_reject: 6.0 }
}

impl Shrinker {
    pub fn new(schedule: Schedule, first_run: FailingRun, may_be_overload: bool) -> Self {
        Self {
            stage: ShrinkStage::Confirming,
            history: vec![schedule],
            first_run,
            evidence: HashMap::new(),
            candidates: Vec::new(),
            test: no_worse_than(1.0, 0.5),
            strengthening_rounds: 0,
            simplifying_rounds: 0,
            exhausted: Vec::new(),
            has_gone_back: false,
            may_be_overload,
            passes: 0,
            has_passed_late: false,
        }
    }

    /// Goes on from the best schedule that another shrinker has reached. It has no failing run of its own yet.
    pub fn resuming(original: Schedule, best: Schedule, seed: u64) -> Self {
        let mut shrinker = Self::new(original, FailingRun { number: NO_RUN, seed }, false);
        if best != *shrinker.original() {
            shrinker.history.push(best);
        }
        shrinker
    }

    pub fn stage(&self) -> ShrinkStage {
        self.stage
    }

    pub fn is_done(&self) -> bool {
        self.stage == ShrinkStage::Done
    }

    /// Whether the failure has come only on an overloaded machine, and not reliably even there.
    pub fn is_unconfirmed(&self) -> bool {
        let tally = if self.is_done() { self.reproduction() } else { self.tally(self.original()) };
        self.may_be_overload && (tally.runs < MIN_CONFIRMING_RUNS || tally.rate() < RELIABLE_RATE)
    }

    /// Whether an unconfirmed failure has never come again, in runs of which most have passed.
    pub fn is_dismissed(&self) -> bool {
        let Tally { runs, failures } = self.reproduction();
        self.is_done() && self.is_unconfirmed() && failures == 0 && 2 * self.passes >= runs
    }

    pub fn is_reliable(&self) -> bool {
        self.is_done() && self.reproduction().rate() >= RELIABLE_RATE
    }

    /// The number of the run in which the failure was found.
    pub fn first_run(&self) -> u64 {
        self.first_run.number
    }

    /// The schedule with which the failure was found.
    pub fn original(&self) -> &Schedule {
        &self.history[0]
    }

    pub fn best(&self) -> &Schedule {
        &self.history[self.history.len() - 1]
    }

    /// How often the best schedule has failed: in its measurement if that has begun, and otherwise during shrinking.
    pub fn reproduction(&self) -> Tally {
        Some(self.measured(self.best())).filter(|tally| tally.runs > 0).unwrap_or(self.tally(self.best()))
    }

    /// A run in which the best schedule has failed.
    pub fn example(&self) -> FailingRun {
        self.evidence.get(self.best()).and_then(|evidence| evidence.failing_run).unwrap_or(self.first_run)
    }

    /// Whether the example is a run of this search, and not of one from which the failure was taken over.
    pub fn has_own_example(&self) -> bool {
        self.example().number != NO_RUN
    }

    /// The runs that may yet be the example.
    pub fn failing_runs(&self) -> Vec<u64> {
        if self.is_done() {
            return vec![self.example().number];
        }
        let schedules = self.history.iter().chain(self.candidates.iter().map(|candidate| &candidate.schedule));
        schedules
            .filter_map(|schedule| Some(self.evidence.get(schedule)?.failing_run?.number))
            .chain([self.first_run.number])
            .collect()
    }

    fn tally(&self, schedule: &Schedule) -> Tally {
        self.evidence.get(schedule).map_or_else(Tally::default, |evidence| evidence.shrinking)
    }

    fn measured(&self, schedule: &Schedule) -> Tally {
        self.evidence.get(schedule).map_or_else(Tally::default, |evidence| evidence.measured)
    }

    /// How many more runs the best schedule needs in the stages that run no other.
    fn runs_wanted_of_best(&self) -> u32 {
        let Tally { runs, failures } = self.tally(self.best());
        match self.stage {
            ShrinkStage::Confirming if runs < MIN_CONFIRMING_RUNS => MIN_CONFIRMING_RUNS - runs,
            ShrinkStage::Confirming if failures < CONFIRMING_FAILURES => MAX_CONFIRMING_RUNS.saturating_sub(runs),
            ShrinkStage::Measuring => MEASURING_RUNS.saturating_sub(self.measured(self.best()).runs),
            _ => 0,
        }
    }

    /// Lists the schedules that are to be run, the most urgent first. `under_way` tells how many runs of a schedule have
    /// begun and not ended.
    pub fn wanted_schedules(&self, under_way: impl Fn(&Schedule) -> u32) -> impl Iterator<Item = &Schedule> {
        let candidates = self.candidates.iter().map(|candidate| &candidate.schedule);
        let wishes = candidates.map(|schedule| (schedule, self.test.runs_wanted(self.tally(schedule))));
        let wishes = [(self.best(), self.runs_wanted_of_best())].into_iter().chain(wishes);
        wishes.filter(move |(schedule, runs)| *runs > under_way(schedule)).map(|(schedule, _)| schedule)
    }

    /// Takes in a run, and goes on to the next round if that decides this one.
    pub fn record(&mut self, space: &SearchSpace, trial: &Trial, outcome: &RunOutcome, has_failed: bool) {
        self.may_be_overload &= !has_failed || outcome.was_overloaded;
        self.passes += u32::from(outcome.verdict == RunVerdict::Pass);
        self.has_passed_late |= outcome.verdict == RunVerdict::Pass && outcome.settled_late;
        let evidence = self.evidence.entry(trial.schedule.clone()).or_default();
        let is_measuring = matches!(trial.purpose, Purpose::Measure(_));
        if is_measuring { &mut evidence.measured } else { &mut evidence.shrinking }.add(has_failed);
        // A run that had all its time to settle is the better example.
        if has_failed && (is_measuring || evidence.measured.failures == 0) {
            evidence.failing_run = Some(FailingRun { number: trial.number, seed: trial.seed });
        }
        // Overload slows a service by degrees. It does not explain one that either settles at once or not at all.
        let Tally { runs, failures } = self.tally(self.original());
        self.may_be_overload &= self.has_passed_late || runs < MIN_CONFIRMING_RUNS || failures < CONFIRMING_FAILURES;
        while !self.is_done() && self.is_round_over() {
            self.finish_round(space);
        }
    }

    fn decision(&self, candidate: &Candidate) -> Option<bool> {
        self.test.decide(self.tally(&candidate.schedule))
    }

    fn is_round_over(&self) -> bool {
        let undecided = || self.candidates.iter().filter(|candidate| self.decision(candidate).is_none());
        let first_accepted = self.candidates.iter().find(|candidate| self.decision(candidate) == Some(true));
        match (self.stage, first_accepted) {
            (ShrinkStage::Confirming | ShrinkStage::Measuring, _) => self.runs_wanted_of_best() == 0,
            (ShrinkStage::Strengthening, Some(_)) => true,
            (ShrinkStage::RemovingFaults, Some(accepted)) => {
                undecided().all(|other| other.schedule.0.len() >= accepted.schedule.0.len())
            }
            _ => undecided().next().is_none(),
        }
    }

    fn finish_round(&mut self, space: &SearchSpace) {
        let candidates = std::mem::take(&mut self.candidates);
        let accepted: Vec<_> =
            candidates.into_iter().filter(|candidate| self.decision(candidate) == Some(true)).collect();
        let before = self.best().clone();
        match accepted.first() {
            Some(first) => self.history.push(first.schedule.clone()),
            None if self.stage == ShrinkStage::Measuring => return self.finish_measuring(),
            None => self.exhausted.push((self.stage, before.clone())),
        }
        let simplifications: Vec<_> = accepted.into_iter().filter_map(|candidate| candidate.simplification).collect();
        if simplifications.len() > 1 {
            let combined = before.simplified(&simplifications);
            self.start_round(
                space,
                ShrinkStage::Combining,
                self.test,
                [Candidate { schedule: combined, simplification: None }],
            );
        } else {
            self.start_next_round(space);
        }
    }

    fn start_next_round(&mut self, space: &SearchSpace) {
        let best = self.best().clone();
        let tally = self.tally(&best);
        let rate = tally.rate();
        let is_open = |stage| !self.exhausted.contains(&(stage, best.clone()));
        let has_begun_simplifying = self.simplifying_rounds > 0;
        let may_strengthen = rate < GOOD_RATE
            && !has_begun_simplifying
            && self.strengthening_rounds < MAX_STRENGTHENING_ROUNDS
            && is_open(ShrinkStage::Strengthening);
        let may_remove = tally.failures > 0 && !has_begun_simplifying && is_open(ShrinkStage::RemovingFaults);
        let may_simplify =
            rate >= LOW_RATE && self.simplifying_rounds < MAX_SIMPLIFYING_ROUNDS && is_open(ShrinkStage::Simplifying);
        let plain = |schedule| Candidate { schedule, simplification: None };
        if self.is_unconfirmed() {
            self.stage = ShrinkStage::Done;
        } else if may_strengthen && (rate < LOW_RATE || !may_remove) {
            self.strengthening_rounds += 1;
            let variations = best.variations(space).into_iter().map(plain);
            self.start_round(space, ShrinkStage::Strengthening, better_than(rate), variations);
            self.candidates.truncate(MAX_VARIATIONS);
        } else if may_remove {
            // Strengthening may have repeated a fault, whose removal would only undo that.
            let smaller = best.with_fewer_steps().into_iter().filter(|schedule| !self.history.contains(schedule));
            let smaller: Vec<_> = smaller.map(plain).collect();
            self.start_round(space, ShrinkStage::RemovingFaults, no_worse_than(rate, WORSE_WITH_FEWER_FAULTS), smaller);
        } else if may_simplify {
            self.simplifying_rounds += 1;
            let candidate = |one: Simplification| Candidate {
                schedule: best.simplified(std::slice::from_ref(&one)),
                simplification: Some(one),
            };
            let candidates = best.simplifications(space).into_iter().map(candidate);
            self.start_round(space, ShrinkStage::Simplifying, no_worse_than(rate, WORSE_WHEN_PLAINER), candidates);
        } else {
            self.stage = ShrinkStage::Measuring;
        }
    }

    fn start_round(
        &mut self,
        space: &SearchSpace,
        stage: ShrinkStage,
        test: SequentialTest,
        candidates: impl IntoIterator<Item = Candidate>,
    ) {
        (self.stage, self.test) = (stage, test);
        for candidate in candidates {
            let is_new = candidate.schedule != *self.best()
                && self.candidates.iter().all(|other| other.schedule != candidate.schedule);
            if is_new && space.permits(&candidate.schedule) {
                self.candidates.push(candidate);
            }
        }
    }

    /// Ends the shrinking. If the result fails much less often than an earlier schedule did, that one is measured too,
    /// and is kept if it is clearly better.
    fn finish_measuring(&mut self) {
        let rate = self.measured(self.best()).rate();
        if self.has_gone_back {
            let shrunk = &self.history[self.history.len() - 2];
            let (of_shrunk, of_earlier) = (self.measured(shrunk), self.measured(self.best()));
            let is_only_one_to_fail = of_shrunk.failures == 0 && of_earlier.failures > 0;
            if !is_only_one_to_fail && rate <= of_shrunk.rate() + CLEAR_ADVANTAGE {
                self.history.pop();
            }
        } else if rate < GOING_BACK_RATE {
            let earlier = self.history[..self.history.len() - 1].iter();
            let mut better: Vec<_> =
                earlier.filter(|schedule| self.tally(schedule).rate() > rate + CLEAR_ADVANTAGE).collect();
            // The first with the fewest faults is the one before simplifying, which is what most often goes too far.
            better.sort_by_key(|schedule| schedule.0.len());
            let never_failed = self.measured(self.best()).failures == 0 && self.original() != self.best();
            let fallback = if never_failed { Some(self.original()) } else { better.first().copied() };
            if let Some(schedule) = fallback.cloned() {
                self.history.push(schedule);
                self.has_gone_back = true;
                return;
            }
        }
        self.stage = ShrinkStage::Done;
    }
}
