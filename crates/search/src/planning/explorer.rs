//! Chooses the schedules that look for failures, and keeps count of what they have covered.
//!
//! The guided strategy works as a coverage-guided fuzzer does. A kind of log line or of file operation stands for a
//! behaviour of the service. The shortest schedule that reliably leads to it is extended by a fault at just that
//! moment. This is how a failure that needs several faults in order is reached one fault at a time.

use super::classics::classic_schedules;
use super::drawing::{StepDrawer, choose, is_brief_crash_at_moment};
use super::outcome::{Observation, Purpose, RunOutcome, Trial};
use crate::schedule::catalogue::SearchFault;
use crate::schedule::{Moment, NodeEvent, Schedule, SearchSpace, Step};
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// How many schedules are drawn in the hope of one that the space permits.
const MAX_DRAWS: usize = 2000;
/// The number of runs within which the classic schedules are tried.
const FIRST_RUNS: usize = 200;
/// How long the service works before the fault of a classic schedule, in milliseconds.
const CLASSIC_START_MS: u32 = 1500;
/// A behaviour that this many runs have shown is common, and later sightings of it are not recorded.
const COMMON_AFTER_RUNS: u32 = 30;
/// The most behaviours that are kept. A log with random words in it has no end of them.
const MAX_BEHAVIOURS: usize = 20_000;
/// The share of the guided strategy's schedules that extend an earlier one, once it has warmed up.
const EXTENDING_SHARE: f64 = 0.55;
/// The number of runs over which that share grows from nothing, so that the simplest failures are found first.
const WARM_UP_RUNS: f64 = 15.0;
/// The share of the schedules which may repeat a known failure, or wait for a moment that has never come.
const UNFILTERED_SHARE: f64 = 0.15;
/// After this many steps have waited in vain for a moment that no run has shown, it is taken never to come.
const MAX_MISSES: u32 = 3;
/// The most schedules that are kept as ways to one behaviour.
const MAX_ROUTES: usize = 4;
/// The share of the extensions that give the behaviours a crash each in turn, however common they are. The others add
/// any fault, and prefer rare behaviours.
const SWEEPING_SHARE: f64 = 0.7;
/// The share of the extensions that go to file operations, however many kinds of log line there are. A crash within
/// one is the likeliest of all to find something.
const FILE_OPERATION_SHARE: f64 = 0.65;

/// How a search makes up its schedules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// As `Aimed`, and also extends the schedules that have reached new behaviour.
    #[default]
    Guided,
    /// Short schedules of the faults that most often matter, aimed at recoveries, elections and syncs.
    Aimed,
    /// Uniformly random kinds, targets, times and lengths.
    Random,
}

/// A schedule that has led to a behaviour. It may have done so by luck, since a service does not repeat exactly.
struct Route {
    /// The steps that had been applied by then.
    schedule: Schedule,
    /// When the behaviour came in that schedule's run.
    time_ms: u32,
    /// The number of runs that began with the schedule and then waited for the behaviour in vain, less those in which it
    /// came.
    excess_misses: i32,
}

/// A behaviour of the service, and the best known ways to bring it about.
#[derive(Default)]
struct Behaviour {
    /// The best comes first, and there is at least one.
    routes: Vec<Route>,
    /// The number of behaviours that were first seen in the same run.
    siblings: usize,
    /// The number of runs that have shown it.
    runs: u32,
    /// The number of steps that have been aimed at it.
    aimed: u32,
    /// The number of those that were the last of their schedule, and a brief crash of the node right then.
    crashes: u32,
}

impl Behaviour {
    /// Keeps the best routes: those that have proved to work or else have missed least, and then the shortest.
    fn rank_routes(&mut self) {
        self.routes.sort_by_key(|route| (route.excess_misses.max(-1), route.schedule.0.len(), route.time_ms));
        self.routes.truncate(MAX_ROUTES);
    }
}

/// How often a kind of fault has been in an exploring run, and how often it was applied there.
#[derive(Clone, Copy, Default)]
pub struct FaultCoverage {
    pub tried: u64,
    pub applied: u64,
}

/// The state of a search's exploration.
pub struct Explorer {
    strategy: Strategy,
    behaviours: BTreeMap<Moment, Behaviour>,
    pub faults: BTreeMap<&'static str, FaultCoverage>,
    /// The pairs of kinds that have been applied in one run, each in alphabetical order.
    pub pairs: BTreeSet<[&'static str; 2]>,
    /// The number of runs in which a fault that was aimed at a moment was applied.
    pub aimed_runs: u64,
    runs: u64,
    /// How many steps have waited in vain for each moment, or `None` once that moment has come.
    missed_moments: BTreeMap<Moment, Option<u32>>,
    /// How long the service takes from the start of the measured time to its first answer, in milliseconds.
    lead_in_ms: u32,
    /// The schedules of the first runs, by which a classic one is known to have been run.
    first_schedules: Vec<Schedule>,
}

/// Keeps only the items that pass a test, unless none does.
fn narrow<T>(items: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool) {
    if items.iter().any(&is_wanted) {
        items.retain(is_wanted);
    }
}

impl Explorer {
    pub fn new(strategy: Strategy) -> Self {
        Self {
            strategy,
            behaviours: BTreeMap::new(),
            faults: BTreeMap::new(),
            pairs: BTreeSet::new(),
            aimed_runs: 0,
            missed_moments: BTreeMap::new(),
            lead_in_ms: 0,
            first_schedules: Vec::new(),
            runs: 0,
        }
    }

    /// The kinds of log line and of file operation that have been seen.
    pub fn behaviours(&self) -> impl Iterator<Item = &Moment> {
        self.behaviours.keys()
    }

    /// Whether a sighting of this behaviour would still tell the explorer anything.
    pub fn is_of_interest(&self, moment: &Moment) -> bool {
        self.behaviours
            .get(moment)
            .map_or(self.behaviours.len() < MAX_BEHAVIOURS, |known| known.runs < COMMON_AFTER_RUNS)
    }

    pub fn record(&mut self, trial: &Trial, outcome: &RunOutcome) {
        let steps = &trial.schedule.0;
        let applied = trial.schedule.keeping(|index| outcome.is_applied(index));
        if trial.purpose == Purpose::Baseline {
            self.lead_in_ms = outcome.first_success_ms.div_ceil(100) * 100;
        } else if self.first_schedules.len() < FIRST_RUNS {
            self.first_schedules.push(trial.schedule.clone());
        }
        self.runs += u64::from(trial.purpose == Purpose::Explore);
        self.aimed_runs += u64::from(
            steps.iter().enumerate().any(|(index, step)| outcome.is_applied(index) && step.moment().is_some()),
        );
        let applied_names: Vec<_> = applied.0.iter().map(|step| step.action.fault.name).collect();
        for name in steps.iter().map(|step| step.action.fault.name).collect::<BTreeSet<_>>() {
            let coverage = self.faults.entry(name).or_default();
            coverage.tried += 1;
            coverage.applied += u64::from(applied_names.contains(&name));
        }
        for (index, one) in applied_names.iter().enumerate() {
            self.pairs.extend(applied_names[..index].iter().map(|other| [*one.min(other), *one.max(other)]));
        }
        for (index, moment) in steps.iter().enumerate().filter_map(|(index, step)| Some((index, step.moment()?))) {
            let misses = self.missed_moments.entry(moment.clone()).or_insert(Some(0));
            *misses = misses.filter(|_| !outcome.is_applied(index)).map(|count| count + 1);
            if let Some(behaviour) = self.behaviours.get_mut(moment) {
                behaviour.aimed += 1;
                let is_last_crash = index + 1 == steps.len() && is_brief_crash_at_moment(&steps[index]);
                behaviour.crashes += u32::from(is_last_crash && outcome.is_applied(index));
                for route in behaviour.routes.iter_mut().filter(|route| route.schedule.0 == steps[..index]) {
                    route.excess_misses += if outcome.is_applied(index) { -1 } else { 1 };
                }
                behaviour.rank_routes();
            }
        }
        // What a failing run has shown is a consequence of a failure that is known already.
        if outcome.symptoms().is_empty() {
            self.learn(&applied, &outcome.observations);
        }
    }

    fn learn(&mut self, applied: &Schedule, observations: &[Observation]) {
        let siblings = observations.iter().filter(|seen| !self.behaviours.contains_key(&seen.moment)).count();
        for Observation { moment, time_ms } in observations {
            let schedule = applied.keeping(|index| applied.earliest_ms(index) <= *time_ms);
            let behaviour =
                self.behaviours.entry(moment.clone()).or_insert_with(|| Behaviour { siblings, ..Behaviour::default() });
            behaviour.runs += 1;
            // A last step that waits for a moment may have done no more than give the nodes a disk that is watched.
            let is_doubtful = matches!(moment.event, NodeEvent::Disk(..))
                && schedule.0.last().and_then(Step::moment).is_some_and(|last| matches!(last.event, NodeEvent::Log(_)));
            let shorter = is_doubtful.then(|| schedule.without(schedule.0.len() - 1));
            for schedule in shorter.into_iter().chain([schedule]) {
                if behaviour.routes.iter().all(|route| route.schedule != schedule) {
                    behaviour.routes.push(Route { schedule, time_ms: *time_ms, excess_misses: 0 });
                }
            }
            behaviour.rank_routes();
        }
    }

    /// The weight of a kind of fault: more until it has been tried, and less if it never takes effect.
    fn weight_of(&self, fault: SearchFault) -> f64 {
        match self.faults.get(fault.name).copied().unwrap_or_default() {
            FaultCoverage { tried: 0, .. } if self.runs as f64 > WARM_UP_RUNS => fault.weight.max(2.0),
            FaultCoverage { tried: 5.., applied: 0 } => fault.weight / 10.0,
            _ => fault.weight,
        }
    }

    /// Makes up a schedule. It seldom has all the faults of one of the `known` failures. Returns `None` if the bounds
    /// permit none that `fits`.
    pub fn propose(
        &self,
        space: &SearchSpace,
        known: &[&Schedule],
        running: &[&Trial],
        fits: &dyn Fn(&Schedule) -> bool,
        rng: &mut SeededRng,
    ) -> Option<Schedule> {
        if self.strategy != Strategy::Random && self.first_schedules.len() < FIRST_RUNS {
            let begun = || self.first_schedules.iter().chain(running.iter().map(|trial| &trial.schedule));
            let mut classics = classic_schedules(space, self.lead_in_ms + CLASSIC_START_MS).into_iter();
            if let Some(classic) = classics.find(|classic| fits(classic) && !begun().any(|other| other == classic)) {
                return Some(classic);
            }
        }
        let avoids_waste = self.strategy != Strategy::Random && !rng.chance(UNFILTERED_SHARE);
        let extends = self.strategy == Strategy::Guided
            && rng.chance(EXTENDING_SHARE * (self.runs as f64 / WARM_UP_RUNS).min(1.0));
        let mut drawer =
            StepDrawer { space, rng, lead_in_ms: self.lead_in_ms, weight_of: &|fault| self.weight_of(fault) };
        for draw in 0..MAX_DRAWS {
            // The later draws are less choosy, in case the wishes leave nothing.
            let is_choosy = draw < MAX_DRAWS / 20;
            let schedule = match self.strategy {
                Strategy::Random => drawer.uniform_schedule(),
                _ if extends && is_choosy => self.extend(&mut drawer, running).or_else(|| drawer.aimed_schedule()),
                _ => drawer.aimed_schedule(),
            };
            let is_avoided = |schedule: &Schedule| {
                let never_comes = |moment: &Moment| {
                    !self.behaviours.contains_key(moment)
                        && self.missed_moments.get(moment).is_some_and(|misses| *misses >= Some(MAX_MISSES))
                };
                let is_wasted = schedule.0.iter().filter_map(Step::moment).any(never_comes)
                    || known.iter().any(|failure| schedule.includes_families_of(failure));
                avoids_waste && is_choosy && is_wasted
            };
            if let Some(schedule) =
                schedule.filter(|schedule| fits(schedule) && space.permits(schedule) && !is_avoided(schedule))
            {
                return Some(schedule);
            }
        }
        None
    }

    /// Takes the schedule that leads to a rare behaviour, and adds a fault at that moment or after it.
    fn extend(&self, drawer: &mut StepDrawer, running: &[&Trial]) -> Option<Schedule> {
        let awaited: Vec<_> = running.iter().filter_map(|trial| trial.schedule.0.last()?.moment()).collect();
        let under_way = |moment: &Moment| awaited.iter().filter(|other| **other == moment).count() as u32;
        let weight = |moment: &Moment, behaviour: &Behaviour| {
            let route = &behaviour.routes[0];
            let rarity = f64::from(behaviour.runs).powf(-0.5);
            let brevity = 1.0 / (1.0 + f64::from(route.time_ms) / 4000.0) / route.schedule.0.len().max(1) as f64;
            let aimed = behaviour.aimed + under_way(moment);
            rarity * brevity / (behaviour.siblings as f64).powf(0.5) / f64::from(1 + aimed).powf(1.2)
        };
        let crashes = |(moment, behaviour): &(&Moment, &Behaviour)| behaviour.crashes + under_way(moment);
        let wants_file_operation = drawer.rng.chance(FILE_OPERATION_SHARE);
        let mut behaviours = Vec::from_iter(&self.behaviours);
        narrow(&mut behaviours, |(moment, _)| matches!(moment.event, NodeEvent::Disk(..)) == wants_file_operation);
        let is_sweeping = drawer.rng.chance(SWEEPING_SHARE);
        if is_sweeping {
            narrow(&mut behaviours, |(_, behaviour)| behaviour.routes[0].excess_misses <= 0);
            let fewest = behaviours.iter().map(crashes).min();
            narrow(&mut behaviours, |known| Some(crashes(known)) == fewest);
        }
        let behaviours = behaviours.into_iter();
        let (moment, behaviour) =
            choose(drawer.rng, behaviours.map(|(moment, behaviour)| ((moment, behaviour), weight(moment, behaviour))))?;
        let route = &behaviour.routes[0];
        let mut schedule = route.schedule.clone();
        // Not every fault of the schedule need have had a part in it.
        if !is_sweeping && schedule.0.len() > 1 && drawer.rng.chance(0.25) {
            schedule = schedule.without(drawer.rng.below(schedule.0.len() as u64) as usize);
        }
        if !is_sweeping && !schedule.0.is_empty() && drawer.rng.chance(0.15) {
            drawer.append_step(&mut schedule)?;
            return Some(schedule);
        }
        let first_fault_ms = (0..schedule.0.len()).map(|index| schedule.earliest_ms(index)).min();
        let from_ms = first_fault_ms.unwrap_or(self.lead_in_ms + 300 + 100 * drawer.rng.below(10) as u32);
        let expected_ms = route.time_ms + if first_fault_ms.is_some() { route.time_ms / 5 } else { from_ms };
        let earlier = crashes(&(moment, behaviour));
        let is_crash = is_sweeping && (wants_file_operation || earlier < 2);
        let crash = is_crash.then(|| drawer.crash_at(moment.clone(), earlier, from_ms, expected_ms));
        schedule.0.push(crash.flatten().or_else(|| drawer.step_at(moment.clone(), from_ms, expected_ms))?);
        Some(schedule)
    }
}
