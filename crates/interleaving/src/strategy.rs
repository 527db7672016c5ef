//! The strategies that choose which of the held threads makes its event next.

use crate::SwitchEvent;
use crate::decision::MAX_EVENTS;
use rng::SeededRng;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// The number of ordering constraints that PCT is set to hit.
const PCT_DEPTH: usize = 3;

/// A way to choose the next event of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ScheduleStrategy {
    /// Each run draws one of the others.
    #[default]
    Mixed,
    /// Each place in the code has a random priority. All threads that do the same thing are so held back at the same
    /// place, however many there are.
    Site,
    /// Partial order sampling (Yuan, Yang and Gu, 2018): each event has a random priority, which is drawn again once a
    /// conflicting event has happened.
    Pos,
    /// Probabilistic concurrency testing (Burckhardt and others, 2010): each thread has a random priority, and at a few
    /// random events the running thread gets the lowest.
    Pct,
    /// The selectively uniform random walk (Zhao and others, 2025): a thread's chance is in proportion to the events that
    /// it has left.
    Surw,
    /// Every thread has the same chance at each event.
    Random,
}

impl ScheduleStrategy {
    pub const ALL: [Self; 6] = [Self::Mixed, Self::Site, Self::Pos, Self::Pct, Self::Surw, Self::Random];

    pub fn name(self) -> &'static str {
        match self {
            Self::Mixed => "mixed",
            Self::Site => "site",
            Self::Pos => "pos",
            Self::Pct => "pct",
            Self::Surw => "surw",
            Self::Random => "random",
        }
    }

    /// Returns the strategy of one run, which is never [`Mixed`](Self::Mixed).
    pub fn for_one_run(self, rng: &mut SeededRng) -> Self {
        const MIX: [(ScheduleStrategy, u64); 4] = [
            (ScheduleStrategy::Site, 5),
            (ScheduleStrategy::Pos, 3),
            (ScheduleStrategy::Surw, 1),
            (ScheduleStrategy::Pct, 1),
        ];
        match rng.choose_weighted(&MIX, |&(_, weight)| weight) {
            Some((&(strategy, _), _)) if self == Self::Mixed => strategy,
            _ => self,
        }
    }
}

/// A thread that is stopped before an event.
#[derive(Clone, Copy)]
pub struct HeldThread {
    pub thread: u32,
    pub event: SwitchEvent,
    /// The site of the thread's previous event, or 0. It tells apart the callers of a function such as a lock.
    pub previous_site: u64,
    /// How often the thread has come to the event's site.
    pub occurrence: u32,
    /// The time since which the thread has been held.
    pub since: u64,
    pub is_spinning: bool,
}

/// What a strategy remembers during one run.
#[derive(Clone)]
pub enum StrategyState {
    Site {
        /// The priority of each site after each previous one, in each round of a loop if `tells_rounds_apart`.
        priorities: FxHashMap<(u64, u64, u32), u64>,
        tells_rounds_apart: bool,
    },
    /// The priority of each held thread's event.
    Pos(FxHashMap<u32, u64>),
    Pct {
        priorities: FxHashMap<u32, u64>,
        /// The numbers of the events at which a thread loses its priority.
        change_points: [u64; PCT_DEPTH - 1],
        events: u64,
    },
    /// The events that each thread is expected to have left, from thread 1.
    Surw(Vec<u32>),
    Random,
}

/// Draws a priority that is above any to which PCT lowers one.
fn draw_priority(rng: &mut SeededRng) -> u64 {
    PCT_DEPTH as u64 + rng.below(1 << 60)
}

/// Returns the thread with the highest priority. Among equals, each has the same chance.
fn highest(
    candidates: &[HeldThread],
    rng: &mut SeededRng,
    mut priority: impl FnMut(&HeldThread, &mut SeededRng) -> u64,
) -> HeldThread {
    let ranked = candidates.iter().map(|held| ((priority(held, rng), draw_priority(rng)), held));
    *ranked.max_by_key(|&(rank, _)| rank).expect("a thread is held").1
}

impl StrategyState {
    pub fn new(strategy: ScheduleStrategy, expected_events: &[u32], rng: &mut SeededRng) -> Self {
        match strategy.for_one_run(rng) {
            ScheduleStrategy::Site | ScheduleStrategy::Mixed => {
                Self::Site { priorities: FxHashMap::default(), tells_rounds_apart: rng.chance(0.5) }
            }
            ScheduleStrategy::Pos => Self::Pos(FxHashMap::default()),
            ScheduleStrategy::Pct => {
                let total = expected_events.iter().map(|&events| u64::from(events)).sum::<u64>().min(MAX_EVENTS.into());
                let change_points = std::array::from_fn(|_| rng.below(total + 1));
                Self::Pct { priorities: FxHashMap::default(), change_points, events: 0 }
            }
            ScheduleStrategy::Surw => Self::Surw(expected_events.into()),
            ScheduleStrategy::Random => Self::Random,
        }
    }

    /// Returns the number of the thread that goes on. There has to be a candidate.
    pub fn choose(&mut self, candidates: &[HeldThread], rng: &mut SeededRng) -> u32 {
        match self {
            Self::Site { priorities, tells_rounds_apart } => {
                let priority = |held: &HeldThread, rng: &mut SeededRng| {
                    let key =
                        (held.event.site, held.previous_site, if *tells_rounds_apart { held.occurrence } else { 0 });
                    *priorities.entry(key).or_insert_with(|| draw_priority(rng))
                };
                highest(candidates, rng, priority).thread
            }
            Self::Pos(priorities) => {
                let HeldThread { thread, event, .. } = highest(candidates, rng, |held, rng| {
                    *priorities.entry(held.thread).or_insert_with(|| draw_priority(rng))
                });
                let conflicts = |other: SwitchEvent| other.object == event.object && (other.writes || event.writes);
                for held in candidates.iter().filter(|held| held.thread == thread || conflicts(held.event)) {
                    priorities.remove(&held.thread);
                }
                thread
            }
            Self::Pct { priorities, change_points, events } => {
                let HeldThread { thread, .. } = highest(candidates, rng, |held, rng| {
                    *priorities.entry(held.thread).or_insert_with(|| draw_priority(rng))
                });
                if let Some(lowered) = change_points.iter().position(|point| point == events) {
                    priorities.insert(thread, lowered as u64);
                }
                *events += 1;
                thread
            }
            Self::Surw(events_left) => {
                // A thread may have more events than it had in the profile.
                let weight =
                    |held: &HeldThread| events_left.get(held.thread as usize - 1).map_or(1, |&left| left.max(1).into());
                let thread = rng.choose_weighted(candidates, weight).expect("a thread is held").0.thread;
                if let Some(left) = events_left.get_mut(thread as usize - 1) {
                    *left = left.saturating_sub(1);
                }
                thread
            }
            Self::Random => highest(candidates, rng, |_, _| 0).thread,
        }
    }
}
