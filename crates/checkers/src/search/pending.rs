//! Tracks the operations in flight during a sweep, and chooses which of them are worth trying next.

use super::bit_set::BitSet;
use super::state::LinearizationState;
use super::window::{DeadlineRank, HistoryWindowEntry};
use crate::normalized::ValueId;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};

/// The bit that stands for a pending operation in the sets of a search state. Slots are reused.
pub type PendingSlotIndex = usize;

/// An operation that has been invoked and has not reached its deadline. An optional one gets its slot only when it is
/// first tried, so that thousands of them can wait at no cost.
#[derive(Clone, Copy)]
pub struct PendingSearchOperation {
    pub rank: DeadlineRank,
    pub slot: Option<PendingSlotIndex>,
}

impl PendingSearchOperation {
    pub fn is_in(&self, set: &BitSet) -> bool {
        self.slot.is_some_and(|slot| set.contains(slot))
    }
}

/// Pending operations with the same action, sorted by deadline. They are interchangeable, so the earliest is used.
#[derive(Clone, Default)]
struct EquivalentOperations {
    required: VecDeque<PendingSearchOperation>,
    optional: VecDeque<PendingSearchOperation>,
}

impl EquivalentOperations {
    fn is_empty(&self) -> bool {
        self.required.is_empty() && self.optional.is_empty()
    }

    fn first_unused(&self, state: &LinearizationState) -> Option<PendingSearchOperation> {
        let first =
            |queue: &VecDeque<PendingSearchOperation>| queue.iter().find(|entry| !entry.is_in(&state.applied)).copied();
        first(&self.required).into_iter().chain(first(&self.optional)).min_by_key(|entry| entry.rank)
    }

    fn first_outstanding(&self, state: &LinearizationState) -> Option<PendingSearchOperation> {
        self.required.iter().find(|entry| entry.is_in(&state.outstanding)).copied()
    }
}

/// The pending reads and compare-and-sets that expect one particular value.
#[derive(Clone, Default)]
struct PendingReadsOfValue {
    reads: BitSet,
    /// The compare-and-sets, grouped by the value that they write.
    cas: BTreeMap<ValueId, EquivalentOperations>,
}

/// All operations in flight at one point of a sweep, indexed by the values that they expect and write.
#[derive(Clone)]
pub struct LinearizationPendingOperations<'a> {
    members: &'a [HistoryWindowEntry],
    observers: BTreeMap<ValueId, PendingReadsOfValue>,
    writes: FxHashMap<ValueId, EquivalentOperations>,
    slots: FxHashMap<DeadlineRank, PendingSlotIndex>,
    /// The operation that holds each slot, or `None` for a free slot.
    rank_by_slot: Vec<Option<DeadlineRank>>,
    count: usize,
    /// The slots of plain writes.
    pub write_slots: BitSet,
    /// The slots of operations whose outcome is unknown.
    pub unknown_slots: BitSet,
}

impl<'a> LinearizationPendingOperations<'a> {
    pub fn new(members: &'a [HistoryWindowEntry]) -> Self {
        Self {
            members,
            observers: BTreeMap::new(),
            writes: FxHashMap::default(),
            slots: FxHashMap::default(),
            rank_by_slot: Vec::new(),
            count: 0,
            write_slots: BitSet::default(),
            unknown_slots: BitSet::default(),
        }
    }

    /// An upper estimate of the memory that this index takes.
    pub fn estimated_bytes(&self) -> usize {
        64 * self.count + 1024 * (self.observers.len() + self.writes.len())
    }

    /// An upper estimate of the memory that one search state takes with the current number of slots.
    pub fn state_bytes(&self) -> usize {
        2 * (size_of::<LinearizationState>() + self.rank_by_slot.len() / 4)
    }

    pub fn slot(&self, rank: DeadlineRank) -> Option<PendingSlotIndex> {
        self.slots.get(&rank).copied()
    }

    pub fn rank_in_slot(&self, slot: PendingSlotIndex) -> Option<DeadlineRank> {
        self.rank_by_slot[slot]
    }

    /// The queue of equivalent operations in which an operation belongs. Reads have none.
    fn queue(&mut self, rank: DeadlineRank) -> Option<&mut VecDeque<PendingSearchOperation>> {
        let HistoryWindowEntry { operation, required, .. } = self.members[rank];
        let written = operation.writes?;
        let equivalents = match operation.expects {
            Some(value) => self.observers.entry(value).or_default().cas.entry(written).or_default(),
            None => self.writes.entry(written).or_default(),
        };
        Some(if required { &mut equivalents.required } else { &mut equivalents.optional })
    }

    pub fn add(&mut self, rank: DeadlineRank) {
        self.count += 1;
        if let Some(queue) = self.queue(rank) {
            queue.insert(queue.partition_point(|entry| entry.rank < rank), PendingSearchOperation { rank, slot: None });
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
        let operation = self.members[rank].operation;
        match (operation.expects, operation.writes) {
            (Some(value), None) => self.observers.entry(value).or_default().reads.insert(slot),
            (None, _) => self.write_slots.insert(slot),
            _ => {}
        }
        if !operation.completed {
            self.unknown_slots.insert(slot);
        }
        slot
    }

    /// Whether the operation with the next deadline is still pending, or was retired early.
    pub fn is_still_pending(&self, rank: DeadlineRank) -> bool {
        let operation = self.members[rank].operation;
        let equivalents = operation.writes.and_then(|written| match operation.expects {
            Some(value) => self.observers.get(&value)?.cas.get(&written),
            None => self.writes.get(&written),
        });
        self.slot(rank).is_some()
            || equivalents.and_then(|equivalents| equivalents.optional.front()).is_some_and(|entry| entry.rank == rank)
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
        let operation = self.members[rank].operation;
        if let Some(value) = operation.expects {
            let observers = self.observers.entry(value).or_default();
            observers.reads.remove(slot);
            if let Some(written) = operation.writes.filter(|written| observers.cas[written].is_empty()) {
                observers.cas.remove(&written);
            }
            if observers.cas.is_empty() && observers.reads.count() == 0 {
                self.observers.remove(&value);
            }
        } else if let Some(written) = operation.writes.filter(|written| self.writes[written].is_empty()) {
            self.writes.remove(&written);
        }
    }

    /// Lists the operations that could take effect next on the way to `due`. A write is listed only if it is due or
    /// could be observed.
    pub fn all_moves(&self, state: &LinearizationState, due: PendingSearchOperation) -> Vec<PendingSearchOperation> {
        let observed = self
            .observers
            .iter()
            .filter(|(_, observers)| !observers.cas.is_empty() || observers.reads.intersects(&state.outstanding));
        self.moves(state, due, observed.map(|(&value, _)| value), |_| true)
    }

    /// Lists only the moves that are outstanding, or that write a value which an outstanding operation expects.
    pub fn direct_moves(&self, state: &LinearizationState, due: PendingSearchOperation) -> Vec<PendingSearchOperation> {
        let owed = state.outstanding.iter().filter_map(|slot| self.rank_in_slot(slot));
        let mut wanted = Vec::from_iter(owed.filter_map(|rank| self.members[rank].operation.expects));
        wanted.sort_unstable();
        wanted.dedup();
        self.moves(state, due, wanted.iter().copied(), |value| wanted.binary_search(&value).is_ok())
    }

    fn moves(
        &self,
        state: &LinearizationState,
        due: PendingSearchOperation,
        values_to_write: impl Iterator<Item = ValueId>,
        is_worth_a_cas: impl Fn(ValueId) -> bool,
    ) -> Vec<PendingSearchOperation> {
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
            let operation = self.members[due.rank].operation;
            let due_write = operation.writes.filter(|_| operation.expects.is_none());
            moves.extend(due_write.map(|_| due));
            let others = values_to_write.filter(|&value| due_write != Some(value));
            moves.extend(others.filter_map(|value| self.writes.get(&value)?.first_unused(state)));
        }
        moves
    }

    /// Maps each value to the fewest pending compare-and-sets that turn it into the value that an operation expects.
    pub fn distances_to(&self, rank: DeadlineRank) -> FxHashMap<ValueId, u32> {
        let mut sources = FxHashMap::<_, Vec<_>>::default();
        for (&from, observers) in &self.observers {
            for &to in observers.cas.keys() {
                sources.entry(to).or_default().push(from);
            }
        }
        let mut waiting = VecDeque::from_iter(self.members[rank].operation.expects.map(|value| (value, 0)));
        let mut distances = FxHashMap::default();
        while let Some((value, distance)) = waiting.pop_front() {
            distances.entry(value).or_insert(distance);
            waiting.extend(sources.remove(&value).into_iter().flatten().map(|from| (from, distance + 1)));
        }
        distances
    }

    /// Returns the state after a write or compare-and-set and the reads that it satisfies. Delaying a read gains
    /// nothing.
    pub fn apply(&mut self, state: &LinearizationState, entry: PendingSearchOperation) -> LinearizationState {
        let slot = entry.slot.unwrap_or_else(|| self.assign_slot(entry.rank));
        let operation = self.members[entry.rank].operation;
        let mut next = state.clone();
        next.value = operation.writes.unwrap_or(state.value);
        next.applied.insert(slot);
        next.unobserved = operation.expects.is_none() || !state.outstanding.contains(slot);
        match operation.expects {
            Some(_) => next.outstanding.remove(slot),
            None => next.outstanding.difference_with(&self.write_slots),
        }
        if let Some(observers) =
            self.observers.get(&next.value).filter(|observers| observers.reads.intersects(&state.outstanding))
        {
            next.outstanding.difference_with(&observers.reads);
            next.unobserved = false;
        }
        next
    }
}
