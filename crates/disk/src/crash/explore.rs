//! Lists the distinct states that a crash can leave.
//!
//! The first pass tries, at each crash point and for each file system, the loss of nothing, of each single step or
//! operation, of all writes and of everything. If the limit leaves room, the second pass tries the other combinations.
//! A trace that is too long for the first pass is sampled.

use super::model::CrashModel;
use super::pending::MissingSteps;
use super::sampling::{fair_share, sample_crash_points, sample_losses};
use super::state::{CrashState, Omission};
use super::steps::Change;
use super::tree::StepsOnDisk;
use crate::rules::{FileSystem, FileSystemSet};
use rng::SeededRng;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::io;

/// How many candidates a pass may try for each state of the limit. Most candidates are equal to earlier ones.
const TRIES_PER_STATE: u64 = 16;
/// How many steps and names a pass may go through for each state of the limit, which bounds its time on long traces.
const WORK_PER_STATE: u64 = 10_000;
/// The fewest single losses that are tried at a crash point for each file system, if it has as many.
const MIN_LOSSES_PER_POINT: u64 = 6;

/// The settings of a search for crash states.
#[derive(Clone, Debug)]
pub struct ExploreOptions {
    pub file_systems: FileSystemSet,
    /// The most states to return.
    pub max_states: usize,
    /// The seed of the sample, if there are more states than that.
    pub seed: u64,
}

impl Default for ExploreOptions {
    fn default() -> Self {
        Self { file_systems: FileSystemSet::ALL, max_states: 10_000, seed: 0 }
    }
}

/// How much of what a crash can do is among the states of an [`Exploration`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// The number of moments before, between and after the operations.
    pub crash_points: u64,
    /// The number of those whose state with nothing lost is included.
    pub crash_points_covered: u64,
    /// The number of ways to pick a crash point, a file system, and one unsynced operation or piece of one to lose.
    pub single_losses: u64,
    pub single_losses_covered: u64,
    /// Whether every combination of losses is included too.
    pub is_exhaustive: bool,
}

impl Coverage {
    /// Returns the share of crash points and single losses that is covered, from 0 to 1.
    pub fn fraction(&self) -> f64 {
        (self.crash_points_covered + self.single_losses_covered) as f64
            / (self.crash_points + self.single_losses) as f64
    }
}

/// The result of a search for crash states.
#[derive(Clone, Debug)]
pub struct Exploration {
    /// The states in the order of their crash points. No two have the same files and the same number of prints.
    pub states: Vec<CrashState>,
    pub coverage: Coverage,
}

/// Orders the ways to reach one state, so that the least is the easiest to explain.
#[derive(PartialEq, PartialOrd)]
struct WitnessRank {
    loses_anything: bool,
    is_posix_only: bool,
    causing_operations: usize,
    crash_point: usize,
}

/// A distinct state, with the number of candidates that led to it.
struct FoundState {
    state: CrashState,
    rank: WitnessRank,
    crash_points: u64,
    single_losses: u64,
}

/// A search in progress.
struct Explorer<'a, 'b> {
    model: &'a mut CrashModel<'b>,
    options: &'a ExploreOptions,
    rng: SeededRng,
    found: Vec<FoundState>,
    /// The index in `found` for each number of prints and hash of a tree.
    indices: FxHashMap<(usize, u64), usize>,
}

impl CrashModel<'_> {
    /// Lists the states that a power loss can leave.
    pub fn explore(&mut self, options: &ExploreOptions) -> io::Result<Exploration> {
        let mut counts = Vec::new();
        for file_system in options.file_systems.iter() {
            let (pending, steps) = self.pending_at(file_system, 0);
            counts.push(pending.count_single_losses(steps));
        }
        let single_losses = counts.iter().flatten().sum();
        let lists = counts.iter().map(Vec::len).sum::<usize>().max(1) as u64;
        let mut explorer = Explorer::new(self, options);
        let tries = explorer.affordable_tries(single_losses / lists);

        // Beside its single losses, each file system has two more candidates at each point.
        let least_per_point = (MIN_LOSSES_PER_POINT + 2) * counts.len() as u64 + 1;
        let are_all_affordable = single_losses + 3 * lists <= tries;
        let points = explorer.crash_points(if are_all_affordable { u64::MAX } else { tries / least_per_point });
        let demands: Vec<_> = counts.iter().flat_map(|counts| points.iter().map(|&point| counts[point])).collect();
        let budget = tries.saturating_sub(2 * demands.len() as u64);
        let share = fair_share(demands, budget).max(MIN_LOSSES_PER_POINT);
        for &point in &points {
            explorer.try_prefix(point)?;
            explorer.try_single_losses(point, share)?;
        }
        let is_exhaustive = are_all_affordable && explorer.try_combinations(&points, tries)?;
        Ok(explorer.finish(single_losses, is_exhaustive))
    }

    /// Lists the states that a kill can leave, in which nothing is lost.
    pub fn explore_kills(&mut self, max_states: usize, seed: u64) -> io::Result<Exploration> {
        let options = ExploreOptions { max_states, seed, ..ExploreOptions::default() };
        let mut explorer = Explorer::new(self, &options);
        for point in explorer.crash_points(explorer.affordable_tries(0)) {
            explorer.try_prefix(point)?;
        }
        Ok(explorer.finish(0, true))
    }
}

impl<'a, 'b> Explorer<'a, 'b> {
    fn new(model: &'a mut CrashModel<'b>, options: &'a ExploreOptions) -> Self {
        Self { model, options, rng: SeededRng::new(options.seed, 0), found: Vec::new(), indices: FxHashMap::default() }
    }

    /// Returns the number of candidates that one pass may try, if each has about `pending` steps to go through.
    fn affordable_tries(&self, pending: u64) -> u64 {
        let (limit, work) = (self.options.max_states as u64, pending + self.model.steps.entries.len() as u64 + 1);
        limit.saturating_mul(TRIES_PER_STATE).min(limit.saturating_mul(WORK_PER_STATE) / work)
    }

    fn crash_points(&mut self, count: u64) -> Vec<usize> {
        sample_crash_points(self.model.trace.operations(), count as usize, &mut self.rng)
    }

    fn try_prefix(&mut self, point: usize) -> io::Result<()> {
        let state = self.model.state(FileSystem::Posix, point, Omission::NOTHING);
        let index = self.try_state(state, &MissingSteps::default())?;
        self.found[index].crash_points += 1;
        Ok(())
    }

    fn try_single_losses(&mut self, point: usize, limit: u64) -> io::Result<()> {
        for file_system in self.options.file_systems.iter() {
            let (pending, steps) = self.model.pending_at(file_system, point);
            let losses = pending.single_losses(steps);
            if losses.is_empty() {
                continue;
            }
            for loss in sample_losses(losses, limit as usize, &mut self.rng) {
                let (index, _) = self.try_omission(file_system, point, Omission::Steps(vec![loss]))?;
                self.found[index].single_losses += 1;
            }
            self.try_omission(file_system, point, Omission::AllWrites)?;
            self.try_omission(file_system, point, Omission::Everything)?;
        }
        Ok(())
    }

    /// Tries the combinations of losses at each point, as far as its share of the tries and of the limit goes. Returns
    /// whether it tried them all.
    fn try_combinations(&mut self, points: &[usize], mut tries: u64) -> io::Result<bool> {
        let mut is_exhaustive = true;
        let mut searches_left = points.len() * self.options.file_systems.iter().count();
        for &point in points {
            for file_system in self.options.file_systems.iter() {
                let room = self.options.max_states.saturating_sub(self.found.len()).div_ceil(searches_left);
                let (max_found, min_tries) = (self.found.len() + room, tries - tries / searches_left as u64);
                searches_left -= 1;
                let mut missing = MissingSteps::default();
                while let Some(omission) = self.model.pending_at(file_system, point).0.next_combination(&missing) {
                    if self.found.len() >= max_found || tries == min_tries {
                        is_exhaustive = false;
                        break;
                    }
                    tries -= 1;
                    (_, missing) = self.try_omission(file_system, point, omission)?;
                }
            }
        }
        Ok(is_exhaustive)
    }

    /// Adds the state of an omission, and its twin with garbage if it has one. Returns the index of the former, and its
    /// missing steps.
    fn try_omission(
        &mut self,
        file_system: FileSystem,
        point: usize,
        omission: Omission,
    ) -> io::Result<(usize, MissingSteps)> {
        let state = self.model.state(file_system, point, omission);
        let missing = self.model.missing(&state);
        let lacks_appended_bytes = |&step| matches!(*self.model.steps.change(step), Change::Data { length, overwritten, .. } if overwritten < length);
        let has_twin = file_system.rules().exposes_garbage && missing.steps.iter().any(lacks_appended_bytes);
        let twin = has_twin.then(|| CrashState { shows_garbage: true, ..state.clone() });
        let index = self.try_state(state, &missing)?;
        if let Some(twin) = twin {
            self.try_state(twin, &missing)?;
        }
        Ok((index, missing))
    }

    /// Adds a state, or merges it with an equal one, and returns its index.
    fn try_state(&mut self, mut state: CrashState, missing: &MissingSteps) -> io::Result<usize> {
        let CrashState { crash_point, prints, shows_garbage, .. } = state;
        let on_disk = StepsOnDisk { crash_point, missing: &missing.steps, shows_garbage };
        let hash = self.model.builder.hash(&self.model.steps, on_disk)?;
        let index = *self.indices.entry((prints, hash)).or_insert(self.found.len());

        if missing.steps.is_empty() {
            (state.omission, state.file_systems) = (Omission::NOTHING, self.options.file_systems);
        } else if index == self.found.len() && !shows_garbage {
            // A sample need not try this loss for the other file systems, so they are asked now.
            let can_lose = |&other: &FileSystem| self.model.pending_at(other, crash_point).0.can_lose(&missing.steps);
            state.file_systems = self.options.file_systems.iter().filter(can_lose).collect();
        }
        let steps = &self.model.steps;
        let rank = WitnessRank {
            loses_anything: !missing.steps.is_empty(),
            is_posix_only: !state.file_systems.has_real(),
            causing_operations: missing
                .causes
                .chunk_by(|&a, &b| steps.operation_of(a) == steps.operation_of(b))
                .count(),
            crash_point,
        };
        match self.found.get_mut(index) {
            None => self.found.push(FoundState { state, rank, crash_points: 0, single_losses: 0 }),
            Some(found) => {
                let file_systems = found.state.file_systems.union(state.file_systems);
                if rank < found.rank {
                    (found.state, found.rank) = (state, rank);
                }
                found.state.file_systems = file_systems;
            }
        }
        Ok(index)
    }

    /// Cuts the states down to the limit, and adds up what they cover.
    fn finish(mut self, single_losses: u64, is_exhaustive: bool) -> Exploration {
        let count = self.found.len();
        let mut rest = self.rng.sample(self.found, count);
        // What a finished run leaves matters most, so the states after the last print get up to half of the places.
        let last_prints = rest.iter().map(|found| found.state.prints).max();
        let is_late = |found: &mut FoundState| Some(found.state.prints) == last_prints;
        let late: Vec<_> = rest.extract_if(.., is_late).take(self.options.max_states.div_ceil(2)).collect();
        let mut kept: Vec<_> = late.into_iter().chain(rest).take(self.options.max_states).collect();
        kept.sort_by_key(|found| (found.state.crash_point, found.rank.causing_operations));

        let crash_points = self.model.steps.operation_count() as u64 + 1;
        let crash_points_covered = kept.iter().map(|found| found.crash_points).sum();
        let coverage = Coverage {
            crash_points,
            crash_points_covered,
            single_losses,
            single_losses_covered: kept.iter().map(|found| found.single_losses).sum(),
            is_exhaustive: is_exhaustive && kept.len() == count && crash_points_covered == crash_points,
        };
        Exploration { states: kept.into_iter().map(|found| found.state).collect(), coverage }
    }
}
