//! The operations in flight, and which of them are worth trying next.

use super::bit_set::BitSet;
use super::state::LinearizationState;
use super::window::{DeadlineRank, HistoryWindowEntry};
use crate::normalized::ValueId;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};

/// A number that names a pending operation in a state's sets.
pub type PendingSlotIndex = usize;

/// An optional operation gets its slot when it is first tried, so that thousands of them can wait at no cost.
#[derive(Clone, Copy)]
pub struct PendingOperation {
    pub rank: DeadlineRank,
    pub slot: Option<PendingSlotIndex>,
}

impl PendingOperation {
    pub fn is_in(&self, set: &BitSet) -> bool {
        self.slot.is_some_and(|slot| set.contains(slot))
    }
}

/// Operations with the same action, by rank. They differ only in their deadlines, so the earliest is the one to use.
#[derive(Clone, Default)]
struct EquivalentOperations {
    required: VecDeque<PendingOperation>,
    optional: VecDeque<PendingOperation>,
}

impl EquivalentOperations {
    fn is_empty(&self) -> bool {
        self.required.is_empty() && self.optional.is_empty()
    }

    fn first_unused(&self, state: &LinearizationState) -> Option<PendingOperation> {
        let first =
            |queue: &VecDeque<PendingOperation>| queue.iter().find(|entry| !entry.is_in(&state.applied)).copied();
        first(&self.required).into_iter().chain(first(&self.optional)).min_by_key(|entry| entry.rank)
    }

    fn first_outstanding(&self, state: &LinearizationState) -> Option<PendingOperation> {
        self.required.iter().find(|entry| entry.is_in(&state.outstanding)).copied()
    }
}

/// The operations that expect one value.
#[derive(Clone, Default)]
struct ValueObservers {
    reads: BitSet,
    /// By the value that they write.
    cas: BTreeMap<ValueId, EquivalentOperations>,
}

#[derive(Clone)]
pub struct PendingOperations<'a> {
    members: &'a [HistoryWindowEntry],
    observers: BTreeMap<ValueId, ValueObservers>,
    writes: FxHashMap<ValueId, EquivalentOperations>,
    slots: FxHashMap<DeadlineRank, PendingSlotIndex>,
    /// By slot.
    rank_by_slot: Vec<Option<DeadlineRank>>,
    count: usize,
    pub write_slots: BitSet,
    pub unknown_slots: BitSet,
}

impl<'a> PendingOperations<'a> {
    pub fn new(members: &'a [HistoryWindowEntry]) -> Self {
        let (observers, writes, slots, holders, write_slots, unknown_slots) = Default::default();
        Self { members, observers, writes, slots, rank_by_slot: holders, count: 0, write_slots, unknown_slots }
    }

    /// An upper estimate.
    pub fn estimated_bytes(&self) -> usize {
        64 * self.count + 1024 * (self.observers.len() + self.writes.len())
    }

    pub fn state_bytes(&self) -> usize {
        2 * (size_of::<LinearizationState>() + self.rank_by_slot.len() / 4)
    }

    pub fn slot(&self, rank: DeadlineRank) -> Option<PendingSlotIndex> {
        self.slots.get(&rank).copied()
    }

    pub fn rank_in_slot(&self, slot: PendingSlotIndex) -> Option<DeadlineRank> {
        self.rank_by_slot[slot]
    }

    /// `None` for a read.
    fn queue(&mut self, rank: DeadlineRank) -> Option<&mut VecDeque<PendingOperation>> {
        let HistoryWindowEntry { operation: step, required, .. } = self.members[rank];
        let written = step.writes?;
        let equivalents = match step.expects {
            Some(value) => self.observers.entry(value).or_default().cas.entry(written).or_default(),
            None => self.writes.entry(written).or_default(),
        };
        Some(if required { &mut equivalents.required } else { &mut equivalents.optional })
    }

    pub fn add(&mut self, rank: DeadlineRank) {
        self.count += 1;
        if let Some(queue) = self.queue(rank) {
            queue.insert(queue.partition_point(|entry| entry.rank < rank), PendingOperation { rank, slot: None });
        }
    }

    pub fn assign_slot(&mut self, rank: DeadlineRank) -> PendingSlotIndex {
        if let Some(slot) = self.slot(rank) {
            return slot;
        }
        let slot = self.rank_by_slot.iter().position(Option::is_none).unwrap_or_else(|| {
            self.rank_by_slot.push(None);
            self.rank_by_slot.len() - 1
        });
        self.rank_by_slot[slot] = Some(rank);
        self.slots.insert(rank, slot);
        if let Some(queue) = self.queue(rank) {
            let place = queue.partition_point(|entry| entry.rank < rank);
            queue[place].slot = Some(slot);
        }
        let step = self.members[rank].operation;
        match (step.expects, step.writes) {
            (Some(value), None) => self.observers.entry(value).or_default().reads.insert(slot),
            (None, _) => self.write_slots.insert(slot),
            _ => {}
        }
        if !step.completed {
            self.unknown_slots.insert(slot);
        }
        slot
    }

    /// Whether an operation that has been added, and whose deadline is next, has not been removed.
    pub fn is_still_pending(&self, rank: DeadlineRank) -> bool {
        let step = self.members[rank].operation;
        let equivalents = step.writes.and_then(|written| match step.expects {
            Some(value) => self.observers.get(&value)?.cas.get(&written),
            None => self.writes.get(&written),
        });
        self.slot(rank).is_some()
            || equivalents.and_then(|equivalents| equivalents.optional.front()).is_some_and(|it| it.rank == rank)
    }

    pub fn remove(&mut self, rank: DeadlineRank, slot: PendingSlotIndex) {
        self.count -= 1;
        self.rank_by_slot[slot] = None;
        self.slots.remove(&rank);
        self.write_slots.remove(slot);
        self.unknown_slots.remove(slot);
        if let Some(queue) = self.queue(rank) {
            queue.remove(queue.partition_point(|entry| entry.rank < rank));
        }
        let step = self.members[rank].operation;
        if let Some(value) = step.expects {
            let observers = self.observers.entry(value).or_default();
            observers.reads.remove(slot);
            if let Some(written) = step.writes.filter(|written| observers.cas[written].is_empty()) {
                observers.cas.remove(&written);
            }
            if observers.cas.is_empty() && observers.reads.count() == 0 {
                self.observers.remove(&value);
            }
        } else if let Some(written) = step.writes.filter(|written| self.writes[written].is_empty()) {
            self.writes.remove(&written);
        }
    }

    /// What could take effect next, on the way to `due`. A write is tried only if it is due or could be observed.
    pub fn all_moves(&self, state: &LinearizationState, due: PendingOperation) -> Vec<PendingOperation> {
        let observed =
            self.observers.iter().filter(|(_, it)| !it.cas.is_empty() || it.reads.intersects(&state.outstanding));
        self.moves(state, due, observed.map(|(&value, _)| value), |_| true)
    }

    /// Only those that are owed, or that write a value which something owed expects.
    pub fn direct_moves(&self, state: &LinearizationState, due: PendingOperation) -> Vec<PendingOperation> {
        let owed = state.outstanding.iter().filter_map(|slot| self.rank_in_slot(slot));
        let mut wanted = Vec::from_iter(owed.filter_map(|rank| self.members[rank].operation.expects));
        wanted.sort_unstable();
        wanted.dedup();
        self.moves(state, due, wanted.iter().copied(), |value| wanted.binary_search(&value).is_ok())
    }

    fn moves(
        &self,
        state: &LinearizationState,
        due: PendingOperation,
        values_to_write: impl Iterator<Item = ValueId>,
        is_worth_a_cas: impl Fn(ValueId) -> bool,
    ) -> Vec<PendingOperation> {
        let mut moves = Vec::new();
        for (&written, equivalents) in self.observers.get(&state.value).into_iter().flat_map(|observers| &observers.cas)
        {
            let owed = equivalents.first_outstanding(state);
            moves.extend(owed);
            if is_worth_a_cas(written) {
                moves.extend(
                    equivalents.first_unused(state).filter(|spare| owed.is_none_or(|owed| spare.rank < owed.rank)),
                );
            }
        }
        if !state.unobserved {
            let step = self.members[due.rank].operation;
            let due_write = step.writes.filter(|_| step.expects.is_none());
            moves.extend(due_write.map(|_| due));
            let others = values_to_write.filter(|&value| due_write != Some(value));
            moves.extend(others.filter_map(|value| self.writes.get(&value)?.first_unused(state)));
        }
        moves
    }

    /// The fewest pending cas that lead from each value to the one that an operation expects.
    pub fn distances_to(&self, rank: DeadlineRank) -> FxHashMap<ValueId, u32> {
        let mut sources = FxHashMap::<_, Vec<_>>::default();
        for (&from, observers) in &self.observers {
            observers.cas.keys().for_each(|&to| sources.entry(to).or_default().push(from));
        }
        let mut waiting = VecDeque::from_iter(self.members[rank].operation.expects.map(|value| (value, 0)));
        let mut distances = FxHashMap::default();
        while let Some((value, distance)) = waiting.pop_front() {
            distances.entry(value).or_insert(distance);
            waiting.extend(sources.remove(&value).into_iter().flatten().map(|from| (from, distance + 1)));
        }
        distances
    }

    /// The state after a write or a cas, and after the reads that it lets in: putting a read off gains nothing.
    pub fn apply(&mut self, state: &LinearizationState, entry: PendingOperation) -> LinearizationState {
        let slot = entry.slot.unwrap_or_else(|| self.assign_slot(entry.rank));
        let (step, mut next) = (self.members[entry.rank].operation, state.clone());
        next.value = step.writes.unwrap_or(state.value);
        next.applied.insert(slot);
        next.unobserved = step.expects.is_none() || !state.outstanding.contains(slot);
        match step.expects {
            Some(_) => next.outstanding.remove(slot),
            None => next.outstanding.difference_with(&self.write_slots),
        }
        if let Some(observers) = self.observers.get(&next.value).filter(|it| it.reads.intersects(&state.outstanding)) {
            next.outstanding.difference_with(&observers.reads);
            next.unobserved = false;
        }
        next
    }
}
