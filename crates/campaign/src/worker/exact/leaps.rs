//! Takes a struck run past the stretches that cannot feel its fault.
//!
//! Where a run has the golden registers, has made the golden calls, and differs in a few words of memory, it goes on as
//! the golden run does until that touches one of them. Its state there is the golden one with those words put in.

use super::atlas::Atlas;
use crate::kernel::Footprint;
use crate::run::{Ending, Progress, Run, Words};
use anyhow::Result;
use clock::{Clock, Instruction, Until};

/// The most stretches in a row that are executed without a leap before the run is let go.
const PATIENCE: usize = 16;
/// What a comparison costs, as a share of a stretch.
const COMPARISON: f64 = 0.15;
/// A run that passes more landmarks than this in one stretch has strayed for good.
const MOST_LANDMARKS: u32 = 200;

pub enum Arrival {
    /// Nothing that the fault changed is ever touched again.
    Golden,
    Ended(Ending),
    /// The run has to go on by itself, from where it is now.
    Parted,
}

/// What waiting for a leap has been worth in this program, in stretches, by how many had been waited before.
pub struct Experience {
    /// What it costs to execute one in step, on top of what it would natively.
    price: f64,
    executed: [u64; PATIENCE + 1],
    saved: [u64; PATIENCE + 1],
    runs: u64,
}

impl Experience {
    /// `slowdown` is that of the clock.
    pub fn new(slowdown: f64) -> Self {
        let price = slowdown.max(1.0) - 1.0 + COMPARISON;
        Self { price, executed: [0; _], saved: [0; _], runs: 0 }
    }

    /// The clock is slower than the processor, so a run waits only as long as that has paid, but for a few that try.
    fn patience(&mut self) -> usize {
        self.runs += 1;
        let gain = |up_to| {
            (1..=up_to).map(|at: usize| self.saved[at] as f64 - self.price * self.executed[at] as f64).sum::<f64>()
        };
        let is_trial = self.runs < 16 || self.runs.is_multiple_of(16);
        let best = (1..=PATIENCE).max_by(|&one, &other| gain(one).total_cmp(&gain(other)));
        best.filter(|_| !is_trial).unwrap_or(PATIENCE)
    }
}

pub struct Leaper<'a> {
    atlas: &'a mut Atlas,
    experience: &'a mut Experience,
    /// The stretch in which the run was forked from a golden one.
    origin: usize,
    /// The golden call that is due next.
    call: usize,
    /// How many more instructions than the golden run it seems to have taken to get to the same place.
    lag: i64,
}

enum Step {
    /// The run may be where the golden one starts this stretch.
    At(usize),
    Over(Arrival),
}

impl<'a> Leaper<'a> {
    /// For a run that was forked after so many instructions, and has made no call since.
    pub fn new(atlas: &'a mut Atlas, experience: &'a mut Experience, forked_at: u64) -> Self {
        let (origin, call) =
            (atlas.stretch_at(forked_at), atlas.calls.partition_point(|call| call.instructions < forked_at));
        Self { atlas, experience, origin, call, lag: 0 }
    }

    /// `known` is all that the run differs in from the golden one at this instruction, if that is only memory.
    pub fn follow(&mut self, run: &mut Run, clock: &mut Clock, mut known: Option<Words>) -> Result<Arrival> {
        let (mut at, mut waited, patience) = (self.atlas.stretch_at(run.instructions()), 0, self.experience.patience());
        loop {
            if let Some(words) = known {
                let Some(touching) = self.atlas.first_to_touch(at, &words) else {
                    self.experience.saved[waited] += (self.atlas.stretches.len() - at) as u64;
                    run.has_leapt |= !words.is_empty();
                    return Ok(Arrival::Golden);
                };
                // A leap costs about as much as a stretch.
                let ahead = self.atlas.stretches.iter_mut().enumerate().take(touching + 1).skip(at + 2);
                if let Some((landing, golden)) =
                    ahead.filter_map(|(index, it)| Some((index, it.state.as_mut()?))).next_back()
                {
                    run.go_on_from(golden, &words, self.lag)?;
                    self.experience.saved[waited] += (landing - at - 1) as u64;
                    (self.origin, self.call) = (landing, self.atlas.stretches[landing].first_call);
                    waited = 0;
                }
            }
            if waited == patience {
                return Ok(Arrival::Parted);
            }
            waited += 1;
            self.experience.executed[waited] += 1;
            match self.keep_step(run, clock)? {
                Step::At(stretch) => at = stretch,
                Step::Over(arrival) => return Ok(arrival),
            }
            known = self.compare(run, at)?;
        }
    }

    /// Runs to the start of the next stretch, for as long as the run makes the golden calls.
    fn keep_step(&mut self, run: &mut Run, clock: &mut Clock) -> Result<Step> {
        let (atlas, mut landmarks) = (&*self.atlas, 0);
        let reach = 8 * atlas.stretch_length;
        // With no more lag, the end of the golden run is still within the budget.
        while landmarks < MOST_LANDMARKS && self.lag < atlas.instructions as i64 {
            let place = run.instructions().saturating_add_signed(-self.lag);
            let next = atlas.stretch_at(place).max(self.origin) + 1;
            let Some(end) = atlas.stretches.get(next).map(|it| it.start.saturating_add_signed(self.lag)) else { break };
            match run.advance(clock, Until { next_call: true, next_landmark: true, ..Until::instructions(end) })? {
                Progress::Ended(ending) => return Ok(Step::Over(Arrival::Ended(ending))),
                Progress::Reached => return Ok(Step::At(next)),
                Progress::BeforeCall => {}
            }
            let place = if Instruction::next_of(&run.tracee)?.is_system_call() {
                let digest = Footprint::of_next_call(&run.tracee).map(|footprint| footprint.digest);
                let Some(golden) = atlas.calls.get(self.call).filter(|it| digest.is_some() && it.digest == digest)
                else {
                    break;
                };
                self.call += 1;
                Some(golden.instructions)
            } else {
                landmarks += 1;
                atlas.landmarks.place(run.tracee.registers, run.instructions().saturating_add_signed(-self.lag), reach)
            };
            self.lag = place.map_or(self.lag, |place| run.instructions().wrapping_sub(place) as i64);
            if let Progress::Ended(ending) = run.pass(clock)? {
                return Ok(Step::Over(Arrival::Ended(ending)));
            }
        }
        Ok(Step::Over(Arrival::Parted))
    }

    fn compare(&self, run: &Run, stretch: usize) -> Result<Option<Words>> {
        let (since, here) = (&self.atlas.stretches[self.origin..stretch], &self.atlas.stretches[stretch]);
        let Some(golden) = here.state.as_ref().filter(|_| self.call == here.first_call) else { return Ok(None) };
        run.difference_from(golden, |page| since.iter().any(|stretch| stretch.touched.has_page_at(page)))
    }
}
