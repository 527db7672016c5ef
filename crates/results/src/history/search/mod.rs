//! The general case, which is NP-complete.
//!
//! A narrow sweep looks for an order. Where it gets stuck, two things are tried with ever more effort: a wider sweep
//! from an earlier point, and a proof that the operations just before that place contradict each other.

mod bits;
mod pending;
mod state;
mod sweep;
mod window;

use super::limits::{CHECKPOINT_BYTES, Exhausted, Limits};
use super::steps::Steps;
use super::{Checker, Finding};
use std::time::{Duration, Instant};
use sweep::{Overflow, Sweep};
use window::{Rank, Window};

/// Enough for most stretches of a history from ten clients.
const NARROW: usize = 8;
/// The least time for one attempt at a proof. Most need far less, and the rest must not starve the search for an order.
const PATIENCE: Duration = Duration::from_millis(250);
/// Deadlines between checkpoints, and the shortest way back.
const STRIDE: usize = 32;
/// Enough to be exact for the few operations of a counterexample.
const SHRINKING_WIDTH: usize = 128;

pub struct Search<'a> {
    steps: &'a Steps,
    limits: Limits,
    /// The width at which the suspects were refuted.
    proof_width: usize,
}

impl<'a> Search<'a> {
    pub fn new(steps: &'a Steps, limits: Limits) -> Self {
        Self { steps, limits, proof_width: 1 }
    }

    /// The required operations up to one whose deadline cannot be met, if a sweep of this width shows that in time.
    fn refute(&mut self, required: &[usize], width: usize, time: Duration) -> Option<Vec<usize>> {
        let window = Window::new(self.steps, required);
        let mut sweep = Sweep::new(&window, Overflow::Blend, width, Limits::new(time.min(self.limits.time_left())));
        if sweep.advance_to(window.end) != Ok(false) {
            return None;
        }
        self.proof_width = width;
        let members = window.members[..=sweep.position].iter();
        Some(members.filter(|member| member.required).map(|member| member.index).collect())
    }
}

impl Checker for Search<'_> {
    fn suspects(&mut self) -> Result<Option<Vec<usize>>, Exhausted> {
        let window = Window::new(self.steps, &self.steps.completed);
        let mut sweep = Sweep::new(&window, Overflow::Drop, NARROW, self.limits);
        let (mut checkpoints, mut has_skimmed) = (Checkpoints(vec![sweep.clone()]), false);
        while !checkpoints.advance(&mut sweep, window.end)? {
            let (stuck, since) = (sweep.position, Instant::now());
            for (width, reach) in efforts(stuck) {
                let start = (stuck + 1).saturating_sub(reach);
                sweep = checkpoints.rewind(start);
                sweep.width = width;
                if checkpoints.advance(&mut sweep, stuck + 1)? {
                    break;
                }
                let recent = window.members[start..=stuck].iter().filter(|member| member.required);
                let recent = Vec::from_iter(recent.map(|member| member.index));
                let mut suspects = self.refute(&recent, width, PATIENCE + since.elapsed() / 4);
                // A hard stretch should not hide a plain violation, such as a stale read, that comes after it.
                if suspects.is_none() && !has_skimmed && since.elapsed() > 4 * PATIENCE {
                    suspects = self.refute(&self.steps.completed, 1, self.limits.time_left() / 4);
                    has_skimmed = true;
                }
                if suspects.is_some() {
                    return Ok(suspects);
                }
            }
            sweep.width = NARROW;
        }
        Ok(None)
    }

    fn require(&self, required: &[usize]) -> Result<Finding, Exhausted> {
        self.limits.check_time()?;
        let window = Window::new(self.steps, required);
        let few = required.len() <= STRIDE;
        for width in [self.proof_width].into_iter().chain(few.then_some(SHRINKING_WIDTH)) {
            let mut sweep = Sweep::new(&window, Overflow::Blend, width, self.limits);
            if !sweep.advance_to(window.end)? {
                return Ok(Finding::Impossible);
            } else if !sweep.blended {
                return Ok(Finding::Possible);
            }
        }
        let found = few && Sweep::new(&window, Overflow::Drop, SHRINKING_WIDTH, self.limits).advance_to(window.end)?;
        Ok(if found { Finding::Possible } else { Finding::Undecided })
    }
}

/// Endless pairs of a width and a distance to go back. Those of one round cost about the same, and in the end both
/// numbers are so large that the sweeps are exact.
fn efforts(stuck: Rank) -> impl Iterator<Item = (usize, usize)> {
    let grown = |start: usize, factor: usize, times: u32| start.saturating_mul(factor.saturating_pow(times));
    (0..).flat_map(move |round| {
        let is_new = move |&back: &u32| back == 0 || grown(STRIDE, 8, back - 1) <= stuck;
        (0..=round).rev().filter(is_new).map(move |back| (grown(4 * NARROW, 4, round - back), grown(STRIDE, 8, back)))
    })
}

/// Copies of a sweep, ever sparser towards the past. The first is at the start.
struct Checkpoints<'a>(Vec<Sweep<'a>>);

impl<'a> Checkpoints<'a> {
    fn advance(&mut self, sweep: &mut Sweep<'a>, end: Rank) -> Result<bool, Exhausted> {
        while sweep.position < end {
            if !sweep.advance_to(end.min((sweep.position + 1).next_multiple_of(STRIDE)))? {
                return Ok(false);
            }
            self.save(sweep);
        }
        Ok(true)
    }

    fn save(&mut self, sweep: &Sweep<'a>) {
        let now = sweep.position;
        // One at a multiple of 2ⁿ lasts for four times that distance.
        self.0.retain(|old| old.position == 0 || (now - old.position) >> old.position.trailing_zeros() < 4);
        if self.0.iter().map(Sweep::bytes).sum::<usize>() + sweep.bytes() <= CHECKPOINT_BYTES {
            self.0.push(sweep.clone());
        }
    }

    fn rewind(&mut self, latest: Rank) -> Sweep<'a> {
        self.0.retain(|old| old.position <= latest);
        self.0[self.0.len() - 1].clone()
    }
}
