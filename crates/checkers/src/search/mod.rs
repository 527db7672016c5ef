//! Decides linearizability in the general case, which is NP-complete, by a beam search.
//!
//! A narrow sweep through the history looks for a legal order. Where it gets stuck, two things are tried with growing
//! effort: a wider sweep from an earlier point, and a proof that the operations just before that place conflict.

mod bit_set;
mod pending;
mod state;
mod sweep;
mod window;

use crate::algorithm::{LinearizabilityChecker, OrderFeasibility};
use crate::limits::{CheckerBudget, ExceededCheckerLimit, MAX_CHECKPOINT_BYTES};
use crate::normalized::NormalizedHistory;
use std::time::{Duration, Instant};
use sweep::{BeamOverflowPolicy, LinearizationSweep};
use window::{DeadlineRank, LinearizationSearchWindow};

/// The number of states that the first sweep keeps. It is enough for most of a history from ten clients.
const NARROW_WIDTH: usize = 8;
/// The least time allowed for one attempt at a proof. Most need far less, and the rest must not starve the search.
const MIN_PROOF_TIME: Duration = Duration::from_millis(250);
/// The number of deadlines between two checkpoints, which is also the shortest distance that the search rewinds.
const CHECKPOINT_INTERVAL: usize = 32;
/// The beam width for shrinking, which is enough to be exact for the few operations of a counterexample.
const SHRINKING_WIDTH: usize = 128;

/// The general linearizability checker, for histories in which the same value may be written more than once.
pub struct LinearizationSearch<'a> {
    history: &'a NormalizedHistory,
    budget: CheckerBudget,
    /// The beam width at which the conflict was proved.
    proof_width: usize,
}

impl<'a> LinearizationSearch<'a> {
    pub fn new(history: &'a NormalizedHistory, budget: CheckerBudget) -> Self {
        Self { history, budget, proof_width: 1 }
    }

    /// Tries to prove that the required operations conflict. Returns them up to the one whose deadline cannot be met,
    /// or `None` if a sweep of this width does not show that in time.
    fn refute(&mut self, required: &[usize], width: usize, time: Duration) -> Option<Vec<usize>> {
        let window = LinearizationSearchWindow::new(self.history, required);
        let mut sweep = LinearizationSweep::new(
            &window,
            BeamOverflowPolicy::Merge,
            width,
            CheckerBudget::new(time.min(self.budget.time_left())),
        );
        if sweep.advance_to(window.end) != Ok(false) {
            return None;
        }
        self.proof_width = width;
        let members = window.members[..=sweep.position].iter();
        Some(members.filter(|member| member.required).map(|member| member.index).collect())
    }
}

impl LinearizabilityChecker for LinearizationSearch<'_> {
    fn find_conflict(&mut self) -> Result<Option<Vec<usize>>, ExceededCheckerLimit> {
        let window = LinearizationSearchWindow::new(self.history, &self.history.completed);
        let mut sweep = LinearizationSweep::new(&window, BeamOverflowPolicy::Drop, NARROW_WIDTH, self.budget);
        let mut checkpoints = LinearizationCheckpoints(vec![sweep.clone()]);
        let mut has_skimmed = false;
        while !checkpoints.advance(&mut sweep, window.end)? {
            let stuck = sweep.position;
            let since = Instant::now();
            for (width, reach) in escalation_schedule(stuck) {
                let start = (stuck + 1).saturating_sub(reach);
                sweep = checkpoints.rewind(start);
                sweep.width = width;
                if checkpoints.advance(&mut sweep, stuck + 1)? {
                    break;
                }
                let recent = window.members[start..=stuck].iter().filter(|member| member.required);
                let recent = Vec::from_iter(recent.map(|member| member.index));
                let mut suspects = self.refute(&recent, width, MIN_PROOF_TIME + since.elapsed() / 4);
                // A hard part of the history should not hide a plain violation, such as a stale read, that comes after
                // it.
                if suspects.is_none() && !has_skimmed && since.elapsed() > 4 * MIN_PROOF_TIME {
                    suspects = self.refute(&self.history.completed, 1, self.budget.time_left() / 4);
                    has_skimmed = true;
                }
                if suspects.is_some() {
                    return Ok(suspects);
                }
            }
            sweep.width = NARROW_WIDTH;
        }
        Ok(None)
    }

    fn check_required(&self, required: &[usize]) -> Result<OrderFeasibility, ExceededCheckerLimit> {
        self.budget.check_time()?;
        let window = LinearizationSearchWindow::new(self.history, required);
        let few = required.len() <= CHECKPOINT_INTERVAL;
        for width in [self.proof_width].into_iter().chain(few.then_some(SHRINKING_WIDTH)) {
            let mut sweep = LinearizationSweep::new(&window, BeamOverflowPolicy::Merge, width, self.budget);
            if !sweep.advance_to(window.end)? {
                return Ok(OrderFeasibility::Impossible);
            } else if !sweep.has_merged {
                return Ok(OrderFeasibility::Possible);
            }
        }
        let found = few
            && LinearizationSweep::new(&window, BeamOverflowPolicy::Drop, SHRINKING_WIDTH, self.budget)
                .advance_to(window.end)?;
        Ok(if found { OrderFeasibility::Possible } else { OrderFeasibility::Undecided })
    }
}

/// Yields endless pairs of a beam width and a distance to rewind. The pairs of one round cost about the same, and in
/// the end both numbers are so large that the sweeps are exact.
fn escalation_schedule(stuck: DeadlineRank) -> impl Iterator<Item = (usize, usize)> {
    let grown = |start: usize, factor: usize, times: u32| start.saturating_mul(factor.saturating_pow(times));
    (0..).flat_map(move |round| {
        let is_new = move |&back: &u32| back == 0 || grown(CHECKPOINT_INTERVAL, 8, back - 1) <= stuck;
        (0..=round)
            .rev()
            .filter(is_new)
            .map(move |back| (grown(4 * NARROW_WIDTH, 4, round - back), grown(CHECKPOINT_INTERVAL, 8, back)))
    })
}

/// Saved copies of a sweep to which the search can rewind. Older ones are sparser, and the first is at the start.
struct LinearizationCheckpoints<'a>(Vec<LinearizationSweep<'a>>);

impl<'a> LinearizationCheckpoints<'a> {
    /// Advances a sweep to `end`, saving checkpoints on the way. Returns whether it got there.
    fn advance(&mut self, sweep: &mut LinearizationSweep<'a>, end: DeadlineRank) -> Result<bool, ExceededCheckerLimit> {
        while sweep.position < end {
            if !sweep.advance_to(end.min((sweep.position + 1).next_multiple_of(CHECKPOINT_INTERVAL)))? {
                return Ok(false);
            }
            self.save(sweep);
        }
        Ok(true)
    }

    fn save(&mut self, sweep: &LinearizationSweep<'a>) {
        let now = sweep.position;
        // A checkpoint at a multiple of 2ⁿ is kept for four times that distance.
        self.0.retain(|old| old.position == 0 || (now - old.position) >> old.position.trailing_zeros() < 4);
        if self.0.iter().map(LinearizationSweep::estimated_bytes).sum::<usize>() + sweep.estimated_bytes()
            <= MAX_CHECKPOINT_BYTES
        {
            self.0.push(sweep.clone());
        }
    }

    /// Discards the checkpoints after `latest`, and returns a copy of the last one that remains.
    fn rewind(&mut self, latest: DeadlineRank) -> LinearizationSweep<'a> {
        self.0.retain(|old| old.position <= latest);
        self.0[self.0.len() - 1].clone()
    }
}
