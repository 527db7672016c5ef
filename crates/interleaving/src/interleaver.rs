//! Makes and records the scheduling decisions of one run.

use crate::decision::{MAX_EVENTS, MAX_STALL};
use crate::explorer::InterleavingExplorer;
use crate::script::TurnScript;
use crate::{DecisionPoint, EventPosition, ScheduleStrategy, SchedulingDecision, ThreadTurn, TurnEnd};
use rng::SeededRng;
use rustc_hash::FxHashMap;

/// The most time that passes in a whole run while a thread could run. A program's longer timeouts so keep their meaning.
const MAX_TOTAL_STALL: u64 = 10 * MAX_STALL;

#[derive(Clone)]
enum DecisionSource {
    Explorer(Box<InterleavingExplorer>),
    Script(TurnScript),
}

/// Chooses the threads of one run.
///
/// The threads run in round-robin order before the first event and after the last, and only what lies between has turns.
/// The number of decisions before the first event is the run's *lead-in*.
#[derive(Clone)]
pub struct Interleaver {
    source: DecisionSource,
    /// How often each thread has come to each site.
    occurrences: FxHashMap<(u32, u64), u32>,
    events: u32,
    total_stall: u64,
    lead_in: u32,
    /// The lead-in of the run that is being replayed. Its last decision is the first that the script makes.
    replayed_lead_in: Option<u32>,
    turns: Vec<ThreadTurn>,
}

impl Interleaver {
    fn new(source: DecisionSource) -> Self {
        Self {
            source,
            occurrences: FxHashMap::default(),
            events: 0,
            total_stall: 0,
            lead_in: 0,
            replayed_lead_in: None,
            turns: Vec::new(),
        }
    }

    /// Makes up a schedule. `expected_events` has the number of events that each thread had in the profile, from thread 1.
    pub fn exploring(strategy: ScheduleStrategy, expected_events: &[u32], rng: SeededRng) -> Self {
        Self::new(DecisionSource::Explorer(InterleavingExplorer::new(strategy, expected_events, rng).into()))
    }

    /// Follows a list of turns as far as that is possible. After it, the threads run in round-robin order. `lead_in` is that
    /// of the run which the turns come from.
    pub fn replaying(lead_in: u32, turns: &[ThreadTurn]) -> Self {
        Self { replayed_lead_in: Some(lead_in), ..Self::new(DecisionSource::Script(TurnScript::new(turns))) }
    }

    pub fn lead_in(&self) -> u32 {
        self.replayed_lead_in.unwrap_or(self.lead_in)
    }

    /// The turns so far. Replaying them repeats the run.
    pub fn turns(&self) -> &[ThreadTurn] {
        &self.turns
    }

    /// Whether the run has had all the events that it may. It must then stop at no further one.
    pub fn is_exhausted(&self) -> bool {
        self.events >= MAX_EVENTS
    }

    pub fn decide(&mut self, point: DecisionPoint) -> SchedulingDecision {
        let position = match point.end {
            TurnEnd::Event(event) => {
                self.events += 1;
                let occurrence = self.occurrences.entry((point.thread, event.site)).or_default();
                *occurrence += 1;
                Some(EventPosition { site: event.site, occurrence: *occurrence })
            }
            _ => None,
        };
        if point.runnable.is_empty() {
            return SchedulingDecision::Wait;
        }
        if position.is_none() && self.turns.is_empty() && self.replayed_lead_in != Some(self.lead_in + 1) {
            self.lead_in += 1;
            return SchedulingDecision::Run(point.next_in_rotation());
        }
        if self.is_exhausted() {
            return SchedulingDecision::Run(if position.is_some() { point.thread } else { point.next_in_rotation() });
        }
        if position.is_some() && self.turns.is_empty() {
            self.turns.push(ThreadTurn::unlimited(SchedulingDecision::Run(point.thread)));
        }
        let stall = point.next_deadline.map(|deadline| deadline - point.now);
        let stall = stall.filter(|&stall| stall <= MAX_STALL && self.total_stall + stall <= MAX_TOTAL_STALL);
        let point = DecisionPoint { next_deadline: stall.and(point.next_deadline), ..point };
        let decision = match &mut self.source {
            DecisionSource::Script(script) => script.decide(point, position),
            DecisionSource::Explorer(explorer) => explorer.decide(point, position),
        };
        if decision == SchedulingDecision::Wait {
            self.total_stall += stall.unwrap_or(0);
        }
        if position.is_none() || decision != SchedulingDecision::Run(point.thread) {
            self.turns.last_mut().into_iter().for_each(|turn| turn.until = position);
            self.turns.push(ThreadTurn::unlimited(decision));
        }
        decision
    }
}
