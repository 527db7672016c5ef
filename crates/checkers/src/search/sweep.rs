//! Lowe's just-in-time linearization, breadth first: nothing takes effect until some operation's deadline comes.

use super::pending::{LinearizationPendingOperations, PendingSearchOperation, PendingSlotIndex};
use super::state::{LinearizationState, StateAntichain};
use super::window::{DeadlineRank, LinearizationSearchWindow};
use crate::limits::{CheckerBudget, ExceededCheckerLimit};
use crate::normalized::ValueId;
use rustc_hash::FxHashMap;

/// The beam width from which a sweep always tries detours through values that no operation is waiting for. A narrower
/// sweep tries them only when it has no other way.
const THOROUGH_WIDTH: usize = 512;

/// What a sweep does when it has more states than its beam width allows.
#[derive(Clone, Copy, PartialEq)]
pub enum BeamOverflowPolicy {
    /// Keeps the most promising states. They are all real, so reaching the end proves that an order exists.
    Drop,
    /// Merges states into ones that allow at least as much, so running out of states proves that no order exists.
    Merge,
}

/// One pass through a history in order of deadline, which carries a bounded set of possible linearization states.
#[derive(Clone)]
pub struct LinearizationSweep<'a> {
    window: &'a LinearizationSearchWindow,
    budget: CheckerBudget,
    overflow: BeamOverflowPolicy,
    pending: LinearizationPendingOperations<'a>,
    states: Vec<LinearizationState>,
    /// How many of the window's operations have been invoked so far.
    invoked: usize,
    /// The distance from each value to the one that the due operation expects. It is filled only during a detour.
    distances: FxHashMap<ValueId, u32>,
    /// The rank of the operation whose deadline comes next.
    pub position: DeadlineRank,
    /// The beam width: how many states are kept.
    pub width: usize,
    /// Whether any states were merged, after which reaching the end does not prove that an order exists.
    pub has_merged: bool,
}

impl<'a> LinearizationSweep<'a> {
    pub fn new(
        window: &'a LinearizationSearchWindow,
        overflow: BeamOverflowPolicy,
        width: usize,
        budget: CheckerBudget,
    ) -> Self {
        let states = window.initial_values.iter().map(|&value| LinearizationState::with_value(value)).collect();
        let pending = LinearizationPendingOperations::new(&window.members);
        let distances = FxHashMap::default();
        Self { window, budget, overflow, pending, states, distances, invoked: 0, position: 0, width, has_merged: false }
    }

    pub fn estimated_bytes(&self) -> usize {
        self.pending.estimated_bytes() + self.states.len() * self.pending.state_bytes()
    }

    /// Sweeps up to `end`, and returns whether any state is left. If none is, `position` is the deadline that failed.
    pub fn advance_to(&mut self, end: DeadlineRank) -> Result<bool, ExceededCheckerLimit> {
        while self.position < end {
            self.invoke_until(self.window.members[self.position].operation.deadline);
            if self.pending.is_still_pending(self.position) {
                self.resolve_deadline(self.position)?;
                if self.states.is_empty() {
                    return Ok(false);
                }
                self.retire_applied_everywhere();
            }
            self.position += 1;
        }
        Ok(true)
    }

    fn invoke_until(&mut self, time: u64) {
        for &rank in &self.window.by_invocation[self.invoked..] {
            let member = &self.window.members[rank];
            if member.operation.invoked > time {
                break;
            }
            self.invoked += 1;
            self.pending.add(rank);
            if member.required {
                let slot = self.pending.assign_slot(rank);
                let is_answered = |state: &LinearizationState| {
                    member.operation.writes.is_none() && member.operation.expects == Some(state.value)
                };
                for state in self.states.iter_mut().filter(|state| !is_answered(state)) {
                    state.outstanding.insert(slot);
                }
            }
        }
    }

    /// Replaces the states with those in which the due operation has taken effect, or does not need to.
    fn resolve_deadline(&mut self, rank: DeadlineRank) -> Result<(), ExceededCheckerLimit> {
        let slot = self.pending.assign_slot(rank);
        let due = PendingSearchOperation { rank, slot: Some(slot) };
        let (mut settled, unsettled): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.states).into_iter().partition(|state| self.has_taken_effect(due, state));
        settled.extend(unsettled.iter().filter(|state| !state.outstanding.contains(slot)).cloned());
        let is_hasty = self.overflow == BeamOverflowPolicy::Drop && self.width < THOROUGH_WIDTH;
        let moves = if is_hasty {
            LinearizationPendingOperations::direct_moves
        } else {
            LinearizationPendingOperations::all_moves
        };
        self.explore(unsettled.clone(), due, moves, &mut settled)?;
        if settled.is_empty() && self.overflow == BeamOverflowPolicy::Drop {
            self.distances = self.pending.distances_to(rank);
            self.explore(unsettled, due, LinearizationPendingOperations::all_moves, &mut settled)?;
            self.distances.clear();
        }

        for state in &mut settled {
            state.applied.remove(slot);
            state.unobserved = false;
        }
        self.pending.remove(rank, slot);
        let mut kept = StateAntichain::default();
        self.admit(settled, &mut kept)?;
        self.states = kept.0;
        Ok(())
    }

    fn has_taken_effect(&self, due: PendingSearchOperation, state: &LinearizationState) -> bool {
        let changes_value = self.window.members[due.rank].operation.writes.is_some();
        if changes_value { due.is_in(&state.applied) } else { !due.is_in(&state.outstanding) }
    }

    /// Searches breadth first from the states in `layer`, and adds to `settled` each state in which `due` took effect.
    fn explore(
        &mut self,
        mut layer: Vec<LinearizationState>,
        due: PendingSearchOperation,
        moves: fn(
            &LinearizationPendingOperations<'a>,
            &LinearizationState,
            PendingSearchOperation,
        ) -> Vec<PendingSearchOperation>,
        settled: &mut Vec<LinearizationState>,
    ) -> Result<(), ExceededCheckerLimit> {
        let mut seen = StateAntichain::default();
        for _ in 0..self.max_depth() {
            if layer.is_empty() {
                break;
            }
            for state in self.admit(std::mem::take(&mut layer), &mut seen)? {
                for entry in moves(&self.pending, &state, due) {
                    let next = self.pending.apply(&state, entry);
                    if self.has_taken_effect(due, &next) { settled.push(next) } else { layer.push(next) }
                }
                self.budget.check((settled.len() + layer.len() + 2 * seen.0.len()) * self.pending.state_bytes())?;
            }
        }
        Ok(())
    }

    /// How many operations may take effect at one deadline.
    fn max_depth(&self) -> usize {
        match self.overflow {
            BeamOverflowPolicy::Drop => 2 + self.width / 2,
            BeamOverflowPolicy::Merge => usize::MAX,
        }
    }

    /// Adds to `known` the states that it does not cover, as far as the beam width allows, and returns them.
    fn admit(
        &mut self,
        mut states: Vec<LinearizationState>,
        known: &mut StateAntichain,
    ) -> Result<Vec<LinearizationState>, ExceededCheckerLimit> {
        states.sort_by_cached_key(|state| self.cost(state));
        let mut admitted = Vec::new();
        for (count, mut state) in states.into_iter().enumerate() {
            if count % 256 == 255 {
                self.budget.check_time()?;
            }
            if known.covers(&state) {
                continue;
            }
            match self.overflow {
                BeamOverflowPolicy::Drop if admitted.len() == self.width => break,
                BeamOverflowPolicy::Merge if known.0.len() >= self.width => {
                    self.has_merged |= known.merge_nearest_into(&mut state)
                }
                _ => {}
            }
            known.insert(state.clone());
            admitted.push(state);
        }
        Ok(admitted)
    }

    /// Ranks a state, with the most promising lowest. An operation with an unknown outcome never expires, so states
    /// that have used up fewer of those come first.
    fn cost(&self, state: &LinearizationState) -> (u32, u32, u32) {
        let LinearizationPendingOperations { write_slots, unknown_slots, .. } = &self.pending;
        let owed_writes = state.outstanding.intersection_count(write_slots);
        let owed_observers = state.outstanding.count() - owed_writes;
        let distance = self.distances.get(&state.value).copied().unwrap_or(u32::MAX);
        (
            distance,
            state.applied.intersection_count(unknown_slots),
            4 * owed_observers + 3 * state.applied.intersection_count(write_slots) + owed_writes,
        )
    }

    /// Frees the slots of the operations that have taken effect in every state.
    fn retire_applied_everywhere(&mut self) {
        let mut common = self.states[0].applied.clone();
        for state in &self.states {
            common.intersect_with(&state.applied);
        }
        for slot in common.iter() {
            self.retire_slot(slot);
        }
    }

    fn retire_slot(&mut self, slot: PendingSlotIndex) {
        for state in &mut self.states {
            state.applied.remove(slot);
        }
        if let Some(rank) = self.pending.rank_in_slot(slot) {
            self.pending.remove(rank, slot);
        }
    }
}
