//! Replays a list of turns. Any list gives a fair run, so the shrinker can edit it freely.

use crate::{DecisionPoint, EventPosition, SchedulingDecision, ThreadTurn};
use std::collections::VecDeque;

/// The turns that a replayed run has not had yet.
#[derive(Clone)]
pub struct TurnScript {
    /// The event that ends the turn which is going on.
    until: Option<EventPosition>,
    remaining: VecDeque<ThreadTurn>,
    has_begun: bool,
}

impl TurnScript {
    pub fn new(turns: &[ThreadTurn]) -> Self {
        Self { until: None, remaining: turns.iter().copied().collect(), has_begun: false }
    }

    /// Goes on with the current turn, or else begins the next one that is possible.
    pub fn decide(&mut self, point: DecisionPoint, position: Option<EventPosition>) -> SchedulingDecision {
        // A run without a lead-in is in its first turn already.
        if !std::mem::replace(&mut self.has_begun, true) && position.is_some() {
            let first = self.remaining.pop_front_if(|turn| turn.decision == SchedulingDecision::Run(point.thread));
            self.until = first.and_then(|turn| turn.until);
        }
        if position.is_some() && position != self.until {
            return SchedulingDecision::Run(point.thread);
        }
        let is_possible = |turn: &ThreadTurn| match turn.decision {
            SchedulingDecision::Run(thread) => point.runnable.contains(&thread),
            SchedulingDecision::Wait => point.next_deadline.is_some(),
        };
        let turn = std::iter::from_fn(|| self.remaining.pop_front()).find(is_possible);
        self.until = turn.and_then(|turn| turn.until);
        turn.map_or(SchedulingDecision::Run(point.next_in_rotation()), |turn| turn.decision)
    }
}
