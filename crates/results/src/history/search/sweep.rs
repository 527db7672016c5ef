//! Lowe's just-in-time linearization, breadth first: nothing takes effect until some operation's deadline comes.

use super::pending::{Entry, Pending, Slot};
use super::state::{Antichain, State};
use super::window::{Rank, Window};
use crate::history::limits::{Exhausted, Limits};
use crate::history::steps::ValueId;
use rustc_hash::FxHashMap;

/// A narrower sweep tries detours through values that nothing is waiting for only when it has no other way.
const THOROUGH_WIDTH: usize = 512;

/// What to do when there are more states than the width allows.
#[derive(Clone, Copy, PartialEq)]
pub enum Overflow {
    /// Keeps the most promising. They are all real, so reaching the end proves that an order exists.
    Drop,
    /// Blends them into states that are at least as free, so running out of states proves that no order exists.
    Blend,
}

#[derive(Clone)]
pub struct Sweep<'a> {
    window: &'a Window,
    limits: Limits,
    overflow: Overflow,
    pending: Pending<'a>,
    states: Vec<State>,
    invoked: usize,
    /// From values to the one that is needed, while nothing simple leads there.
    distances: FxHashMap<ValueId, u32>,
    /// The next deadline.
    pub position: Rank,
    pub width: usize,
    pub blended: bool,
}

impl<'a> Sweep<'a> {
    pub fn new(window: &'a Window, overflow: Overflow, width: usize, limits: Limits) -> Self {
        let states = window.values.iter().map(|&value| State::holding(value)).collect();
        let pending = Pending::new(&window.members);
        let distances = FxHashMap::default();
        Self { window, limits, overflow, pending, states, distances, invoked: 0, position: 0, width, blended: false }
    }

    pub fn bytes(&self) -> usize {
        self.pending.bytes() + self.states.len() * self.pending.state_bytes()
    }

    /// Whether some state is left at `end`. If none is, `position` is the deadline that could not be met.
    pub fn advance_to(&mut self, end: Rank) -> Result<bool, Exhausted> {
        while self.position < end {
            self.invoke_until(self.window.members[self.position].step.deadline);
            if self.pending.is_next(self.position) {
                self.settle(self.position)?;
                if self.states.is_empty() {
                    return Ok(false);
                }
                self.forget_what_all_have_used();
            }
            self.position += 1;
        }
        Ok(true)
    }

    fn invoke_until(&mut self, time: u64) {
        for &rank in &self.window.by_invocation[self.invoked..] {
            let member = &self.window.members[rank];
            if member.step.invoked > time {
                break;
            }
            self.invoked += 1;
            self.pending.add(rank);
            if member.required {
                let slot = self.pending.assign_slot(rank);
                let is_answered =
                    |state: &State| member.step.writes.is_none() && member.step.expects == Some(state.value);
                self.states.iter_mut().filter(|state| !is_answered(state)).for_each(|state| state.owed.insert(slot));
            }
        }
    }

    /// Replaces the states with those in which the operation has taken effect or need not.
    fn settle(&mut self, rank: Rank) -> Result<(), Exhausted> {
        let slot = self.pending.assign_slot(rank);
        let due = Entry { rank, slot: Some(slot) };
        let (mut settled, unsettled): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.states).into_iter().partition(|state| self.is_over(due, state));
        settled.extend(unsettled.iter().filter(|state| !state.owed.contains(slot)).cloned());
        let is_hasty = self.overflow == Overflow::Drop && self.width < THOROUGH_WIDTH;
        let moves = if is_hasty { Pending::direct_moves } else { Pending::all_moves };
        self.explore(unsettled.clone(), due, moves, &mut settled)?;
        if settled.is_empty() && self.overflow == Overflow::Drop {
            self.distances = self.pending.distances_to(rank);
            self.explore(unsettled, due, Pending::all_moves, &mut settled)?;
            self.distances.clear();
        }

        for state in &mut settled {
            state.used.remove(slot);
            state.unobserved = false;
        }
        self.pending.remove(rank, slot);
        let mut kept = Antichain::default();
        self.admit(settled, &mut kept)?;
        self.states = kept.0;
        Ok(())
    }

    fn is_over(&self, due: Entry, state: &State) -> bool {
        let changes_value = self.window.members[due.rank].step.writes.is_some();
        if changes_value { due.is_in(&state.used) } else { !due.is_in(&state.owed) }
    }

    /// Adds to `settled` the states that follow from those of `layer` and end with `due`.
    fn explore(
        &mut self,
        mut layer: Vec<State>,
        due: Entry,
        moves: fn(&Pending<'a>, &State, Entry) -> Vec<Entry>,
        settled: &mut Vec<State>,
    ) -> Result<(), Exhausted> {
        let mut seen = Antichain::default();
        for _ in 0..self.depth() {
            if layer.is_empty() {
                break;
            }
            for state in self.admit(std::mem::take(&mut layer), &mut seen)? {
                for entry in moves(&self.pending, &state, due) {
                    let next = self.pending.apply(&state, entry);
                    if self.is_over(due, &next) { settled.push(next) } else { layer.push(next) }
                }
                self.limits.check((settled.len() + layer.len() + 2 * seen.0.len()) * self.pending.state_bytes())?;
            }
        }
        Ok(())
    }

    /// How many operations may take effect at one deadline.
    fn depth(&self) -> usize {
        match self.overflow {
            Overflow::Drop => 2 + self.width / 2,
            Overflow::Blend => usize::MAX,
        }
    }

    /// Adds to `known` those of the states that are new, within the width, and returns them.
    fn admit(&mut self, mut states: Vec<State>, known: &mut Antichain) -> Result<Vec<State>, Exhausted> {
        states.sort_by_cached_key(|state| self.cost(state));
        let mut admitted = Vec::new();
        for (count, mut state) in states.into_iter().enumerate() {
            if count % 256 == 255 {
                self.limits.check_time()?;
            }
            if known.covers(&state) {
                continue;
            }
            match self.overflow {
                Overflow::Drop if admitted.len() == self.width => break,
                Overflow::Blend if known.0.len() >= self.width => self.blended |= known.blend_into(&mut state),
                _ => {}
            }
            known.insert(state.clone());
            admitted.push(state);
        }
        Ok(admitted)
    }

    /// Lower is more promising. An operation with an unknown outcome never expires, so it is the last thing to spend.
    fn cost(&self, state: &State) -> (u32, u32, u32) {
        let Pending { write_slots, unknown_slots, .. } = &self.pending;
        let owed_writes = state.owed.count_in(write_slots);
        let owed_observers = state.owed.count() - owed_writes;
        let distance = self.distances.get(&state.value).copied().unwrap_or(u32::MAX);
        (
            distance,
            state.used.count_in(unknown_slots),
            4 * owed_observers + 3 * state.used.count_in(write_slots) + owed_writes,
        )
    }

    fn forget_what_all_have_used(&mut self) {
        let mut common = self.states[0].used.clone();
        self.states.iter().for_each(|state| common.keep_only(&state.used));
        common.iter().for_each(|slot| self.forget(slot));
    }

    fn forget(&mut self, slot: Slot) {
        self.states.iter_mut().for_each(|state| state.used.remove(slot));
        if let Some(rank) = self.pending.holder(slot) {
            self.pending.remove(rank, slot);
        }
    }
}
