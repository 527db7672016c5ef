//! Makes up a schedule. Every thread runs up to its next event and is held there, so that the strategy chooses among
//! events that it knows. The rules here keep a held thread from starving behind threads that wait for it.

use crate::decision::MAX_STALL;
use crate::strategy::{HeldThread, StrategyState};
use crate::{DecisionPoint, EventPosition, ScheduleStrategy, SchedulingDecision, TurnEnd};
use rng::SeededRng;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// A thread is taken to wait for a held one once it has yielded or used up its slice this often.
const MAX_IDLE_TURNS: u32 = 3;
/// The most turns, beyond one for each runnable thread, that come between two releases of a held thread.
const MAX_TURNS_BETWEEN_RELEASES: usize = 200;
/// No thread is held any longer once others have used up this many slices meanwhile. They may only be spinning, and would
/// use up the run's budget.
const MAX_SLICES_WHILE_HOLDING: u32 = 100;
/// A thread is taken to spin once it has come to one event in one state this often, while no other had an event.
const SPIN_REPETITIONS: u32 = 4;
/// The chances, of which each run draws one, that a timeout which is near expires before a held thread is released.
const WAIT_CHANCES: [f64; 4] = [0.0, 0.5, 0.125, 0.03];
/// The share of the runs in which a process exits only when no other event is left. Most of a program's bugs need its
/// threads to get to their work.
const LATE_EXIT_CHANCE: f64 = 0.85;

/// The state of a schedule that is being made up.
#[derive(Clone)]
pub struct InterleavingExplorer {
    strategy: StrategyState,
    rng: SeededRng,
    wait_chance: f64,
    exits_late: bool,
    held: BTreeMap<u32, HeldThread>,
    /// The site of each thread's previous event.
    previous_sites: FxHashMap<u32, u64>,
    /// How often each thread has yielded or used up its slice since the last release.
    idle_turns: FxHashMap<u32, u32>,
    turns_since_release: usize,
    slices_while_holding: u32,
    last_released: u32,
    /// How often that thread has been at each site in each state, since another was released.
    repetitions: FxHashMap<(u64, u64), u32>,
}

impl InterleavingExplorer {
    pub fn new(strategy: ScheduleStrategy, expected_events: &[u32], mut rng: SeededRng) -> Self {
        Self {
            strategy: StrategyState::new(strategy, expected_events, &mut rng),
            wait_chance: WAIT_CHANCES[rng.below(WAIT_CHANCES.len() as u64) as usize],
            exits_late: rng.chance(LATE_EXIT_CHANCE),
            rng,
            held: BTreeMap::new(),
            previous_sites: FxHashMap::default(),
            idle_turns: FxHashMap::default(),
            turns_since_release: 0,
            slices_while_holding: 0,
            last_released: 0,
            repetitions: FxHashMap::default(),
        }
    }

    pub fn decide(&mut self, point: DecisionPoint, position: Option<EventPosition>) -> SchedulingDecision {
        self.record_turn_end(point, position);
        let (held, free): (Vec<u32>, Vec<u32>) =
            point.runnable.iter().partition(|thread| self.held.contains_key(thread));
        let Some(&oldest) = held.iter().min_by_key(|thread| self.held[thread].since) else {
            return SchedulingDecision::Run(self.choose_any(&free));
        };
        self.slices_while_holding += u32::from(point.end == TurnEnd::SliceUsedUp);
        if self.slices_while_holding > MAX_SLICES_WHILE_HOLDING {
            return self.release(if position.is_some() { point.thread } else { point.next_in_rotation() });
        }
        let stall_limit = self.held[&oldest].since + MAX_STALL;
        if point.now > stall_limit {
            return self.release(oldest);
        }
        let is_busy = |thread: &u32| self.idle_turns.get(thread).is_none_or(|&turns| turns < MAX_IDLE_TURNS);
        let busy: Vec<_> = free.into_iter().filter(is_busy).collect();
        self.turns_since_release += 1;
        if self.turns_since_release <= MAX_TURNS_BETWEEN_RELEASES + point.runnable.len() {
            if !busy.is_empty() {
                return SchedulingDecision::Run(self.choose_any(&busy));
            }
            if point.next_deadline.is_some_and(|deadline| deadline <= stall_limit) && self.rng.chance(self.wait_chance)
            {
                return SchedulingDecision::Wait;
            }
        }
        let rank = |held: &HeldThread| (held.is_spinning, held.event.is_exit && self.exits_late);
        let mut candidates: Vec<_> = held.iter().map(|thread| self.held[thread]).collect();
        let best_rank = candidates.iter().map(rank).min();
        candidates.retain(|held| Some(rank(held)) == best_rank);
        let chosen = self.strategy.choose(&candidates, &mut self.rng);
        self.release(chosen)
    }

    fn record_turn_end(
        &mut self,
        DecisionPoint { thread, end, now, .. }: DecisionPoint,
        position: Option<EventPosition>,
    ) {
        match (end, position) {
            (TurnEnd::Event(event), Some(EventPosition { occurrence, .. })) => {
                let mut is_spinning = false;
                if thread == self.last_released {
                    let repetitions = self.repetitions.entry((event.site, event.state_hash)).or_default();
                    *repetitions += 1;
                    is_spinning = *repetitions >= SPIN_REPETITIONS;
                }
                let previous_site = self.previous_sites.insert(thread, event.site).unwrap_or(0);
                self.held
                    .insert(thread, HeldThread { thread, event, previous_site, occurrence, since: now, is_spinning });
            }
            (TurnEnd::Yielded | TurnEnd::SliceUsedUp, _) => *self.idle_turns.entry(thread).or_default() += 1,
            _ => {}
        }
    }

    fn choose_any(&mut self, threads: &[u32]) -> u32 {
        threads[self.rng.below(threads.len() as u64) as usize]
    }

    fn release(&mut self, thread: u32) -> SchedulingDecision {
        self.held.remove(&thread);
        self.idle_turns.clear();
        self.turns_since_release = 0;
        if std::mem::replace(&mut self.last_released, thread) != thread {
            self.repetitions.clear();
            // What the spinning threads wait for may happen now.
            self.held.values_mut().for_each(|held| held.is_spinning = false);
        }
        SchedulingDecision::Run(thread)
    }
}
