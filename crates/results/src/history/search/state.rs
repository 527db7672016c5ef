//! One way in which the history so far could have gone, and sets of those.

use super::bits::Bits;
use crate::history::steps::ValueId;

/// The sets hold the slots of pending operations. What has completed is forgotten.
#[derive(Clone)]
pub struct State {
    pub value: ValueId,
    /// Those that still have to take effect. A write is let off once another write takes effect, since it may have
    /// come just before that one. It can still be used later instead.
    pub owed: Bits,
    /// The writes and cas that have taken effect.
    pub used: Bits,
    /// Nothing has depended on the last move yet, so a write now would only waste it.
    pub unobserved: bool,
}

impl State {
    pub fn holding(value: ValueId) -> Self {
        Self { value, owed: Bits::default(), used: Bits::default(), unobserved: false }
    }

    /// Whether every future of the other is open to this one too.
    pub fn dominates(&self, other: &Self) -> bool {
        self.value == other.value && self.owed.is_subset(&other.owed) && self.used.is_subset(&other.used)
    }

    fn distance(&self, other: &Self) -> u32 {
        self.owed.distance(&other.owed) + self.used.distance(&other.used)
    }
}

/// States of which none dominates another.
#[derive(Default)]
pub struct Antichain(pub Vec<State>);

impl Antichain {
    pub fn covers(&self, state: &State) -> bool {
        self.0.iter().any(|other| other.dominates(state))
    }

    /// The state must not be covered.
    pub fn insert(&mut self, state: State) {
        self.0.retain(|other| !state.dominates(other));
        self.0.push(state);
    }

    /// Makes `state` dominate the member that is most like it, so that it takes no more room. Says whether it changed.
    pub fn blend_into(&self, state: &mut State) -> bool {
        let alike = self.0.iter().filter(|other| other.value == state.value);
        let Some(nearest) = alike.min_by_key(|other| other.distance(state)) else { return false };
        state.owed.keep_only(&nearest.owed);
        state.used.keep_only(&nearest.used);
        state.unobserved = false;
        true
    }
}
