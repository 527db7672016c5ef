//! The states of the linearizability search, and sets of them from which dominated states are pruned.

use super::bit_set::BitSet;
use crate::normalized::ValueId;

/// One way in which a history could have been linearized so far: the register's value, and which pending operations
/// have taken effect. Its sets hold slots of pending operations; completed operations are forgotten.
#[derive(Clone)]
pub struct LinearizationState {
    pub value: ValueId,
    /// The operations that still have to take effect. A write is excused once another write takes effect, since it may
    /// have come just before that one. It can still be used later instead.
    pub outstanding: BitSet,
    /// The writes and compare-and-sets that have taken effect.
    pub applied: BitSet,
    /// Whether nothing has depended on the last move yet, in which case a write would only waste that move.
    pub unobserved: bool,
}

impl LinearizationState {
    pub fn with_value(value: ValueId) -> Self {
        Self { value, outstanding: BitSet::default(), applied: BitSet::default(), unobserved: false }
    }

    /// Whether every continuation of the other state is also possible from this one.
    pub fn dominates(&self, other: &Self) -> bool {
        self.value == other.value
            && self.outstanding.is_subset(&other.outstanding)
            && self.applied.is_subset(&other.applied)
    }

    fn distance(&self, other: &Self) -> u32 {
        self.outstanding.hamming_distance(&other.outstanding) + self.applied.hamming_distance(&other.applied)
    }
}

/// A set of search states in which no state dominates another.
#[derive(Default)]
pub struct StateAntichain(pub Vec<LinearizationState>);

impl StateAntichain {
    /// Whether some member dominates the state.
    pub fn covers(&self, state: &LinearizationState) -> bool {
        self.0.iter().any(|other| other.dominates(state))
    }

    /// Adds a state that no member dominates, and removes the members that it dominates.
    pub fn insert(&mut self, state: LinearizationState) {
        self.0.retain(|other| !state.dominates(other));
        self.0.push(state);
    }

    /// Relaxes `state` until it dominates the most similar member, so that inserting it does not grow the set.
    /// Returns whether there was such a member.
    pub fn merge_nearest_into(&self, state: &mut LinearizationState) -> bool {
        let alike = self.0.iter().filter(|other| other.value == state.value);
        let Some(nearest) = alike.min_by_key(|other| other.distance(state)) else { return false };
        state.outstanding.intersect_with(&nearest.outstanding);
        state.applied.intersect_with(&nearest.applied);
        state.unobserved = false;
        true
    }
}
