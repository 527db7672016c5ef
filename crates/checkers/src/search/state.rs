//! One way in which the history so far could have gone, and sets of those.

use super::bit_set::BitSet;
use crate::normalized::ValueId;

/// The sets hold the slots of pending operations. What has completed is forgotten.
#[derive(Clone)]
pub struct LinearizationState {
    pub value: ValueId,
    /// Those that still have to take effect. A write is let off once another write takes effect, since it may have
    /// come just before that one. It can still be used later instead.
    pub outstanding: BitSet,
    /// The writes and cas that have taken effect.
    pub applied: BitSet,
    /// Nothing has depended on the last move yet, so a write now would only waste it.
    pub unobserved: bool,
}

impl LinearizationState {
    pub fn with_value(value: ValueId) -> Self {
        Self { value, outstanding: BitSet::default(), applied: BitSet::default(), unobserved: false }
    }

    /// Whether every future of the other is open to this one too.
    pub fn dominates(&self, other: &Self) -> bool {
        self.value == other.value
            && self.outstanding.is_subset(&other.outstanding)
            && self.applied.is_subset(&other.applied)
    }

    fn distance(&self, other: &Self) -> u32 {
        self.outstanding.hamming_distance(&other.outstanding) + self.applied.hamming_distance(&other.applied)
    }
}

/// States of which none dominates another.
#[derive(Default)]
pub struct StateAntichain(pub Vec<LinearizationState>);

impl StateAntichain {
    pub fn covers(&self, state: &LinearizationState) -> bool {
        self.0.iter().any(|other| other.dominates(state))
    }

    /// The state must not be covered.
    pub fn insert(&mut self, state: LinearizationState) {
        self.0.retain(|other| !state.dominates(other));
        self.0.push(state);
    }

    /// Makes `state` dominate the member that is most like it, so that it takes no more room. Says whether it changed.
    pub fn merge_nearest_into(&self, state: &mut LinearizationState) -> bool {
        let alike = self.0.iter().filter(|other| other.value == state.value);
        let Some(nearest) = alike.min_by_key(|other| other.distance(state)) else { return false };
        state.outstanding.intersect_with(&nearest.outstanding);
        state.applied.intersect_with(&nearest.applied);
        state.unobserved = false;
        true
    }
}
