//! Takes a struck run past the stretches that cannot feel its fault.
//!
//! Where a run has the golden registers, has made the golden calls, and differs in a few words of memory, it goes on as
//! the golden run does until that touches one of them. Its state there is the golden one with those words put in.

use super::checkpoints::CheckpointIndex;
use anyhow::Result;
use tracer::kernel::SyscallFootprint;
use tracer::run::{AdvanceOutcome, ExactRun, MemoryDiff, Termination};
use translator::{DecodedInstruction, StopCondition, Translator};

/// The most stretches in a row that are executed without a leap before the run is let go.
const MAX_WAIT_SEGMENTS: usize = 16;
/// What a comparison costs, as a share of a stretch.
const COMPARISON_COST: f64 = 0.15;
/// A run that passes more landmarks than this in one stretch has strayed for good.
const MAX_SYNC_POINTS_PER_SEGMENT: u32 = 200;
/// Until this many runs have been made, and once in this many afterwards, a run waits for [`MAX_WAIT_SEGMENTS`].
const EXPLORATION_PERIOD: u64 = 16;
/// The distance from a run's expected position, in segments, within which a visit of a sync point can match.
const SYNC_REACH_SEGMENTS: u64 = 8;

pub enum FastForwardResult {
    /// Nothing that the fault changed is ever touched again.
    Converged,
    Ended(Termination),
    /// The run has to go on by itself, from where it is now.
    Diverged,
}

/// What waiting for a leap has been worth in this program, in stretches, by how many had been waited before.
pub struct FastForwardStats {
    /// What it costs to execute one in step, on top of what it would natively.
    segment_cost: f64,
    executed: [u64; MAX_WAIT_SEGMENTS + 1],
    saved: [u64; MAX_WAIT_SEGMENTS + 1],
    runs: u64,
}

impl FastForwardStats {
    /// `slowdown` is that of the clock.
    pub fn new(slowdown: f64) -> Self {
        let segment_cost = slowdown.max(1.0) - 1.0 + COMPARISON_COST;
        Self { segment_cost, executed: [0; _], saved: [0; _], runs: 0 }
    }

    /// The clock is slower than the processor, so a run waits only as long as that has paid, but for a few that try.
    fn next_wait_limit(&mut self) -> usize {
        self.runs += 1;
        let gain = |up_to| {
            (1..=up_to)
                .map(|at: usize| self.saved[at] as f64 - self.segment_cost * self.executed[at] as f64)
                .sum::<f64>()
        };
        let is_exploring = self.runs < EXPLORATION_PERIOD || self.runs.is_multiple_of(EXPLORATION_PERIOD);
        let best = (1..=MAX_WAIT_SEGMENTS).max_by(|&one, &other| gain(one).total_cmp(&gain(other)));
        best.filter(|_| !is_exploring).unwrap_or(MAX_WAIT_SEGMENTS)
    }
}

pub struct FastForward<'a> {
    checkpoints: &'a mut CheckpointIndex,
    stats: &'a mut FastForwardStats,
    /// The stretch in which the run was forked from a golden one.
    origin_segment: usize,
    /// The golden call that is due next.
    next_call: usize,
    /// How many more instructions than the golden run it seems to have taken to get to the same place.
    lag: i64,
}

enum LockstepProgress {
    /// The run may be where the golden one starts this stretch.
    AtSegment(usize),
    Finished(FastForwardResult),
}

impl<'a> FastForward<'a> {
    /// For a run that was forked after so many instructions, and has made no call since.
    pub fn new(checkpoints: &'a mut CheckpointIndex, stats: &'a mut FastForwardStats, forked_at: u64) -> Self {
        let origin_segment = checkpoints.segment_at(forked_at);
        let next_call = checkpoints.calls.partition_point(|call| call.instructions < forked_at);
        Self { checkpoints, stats, origin_segment, next_call, lag: 0 }
    }

    /// `known` is all that the run differs in from the golden one at this instruction, if that is only memory.
    pub fn run(
        &mut self,
        run: &mut ExactRun,
        translator: &mut Translator,
        mut diff: Option<MemoryDiff>,
    ) -> Result<FastForwardResult> {
        let mut at = self.checkpoints.segment_at(run.instructions());
        let mut waited = 0;
        let wait_limit = self.stats.next_wait_limit();
        loop {
            if let Some(words) = diff {
                let Some(touching) = self.checkpoints.first_segment_touching(at, &words) else {
                    self.stats.saved[waited] += (self.checkpoints.segments.len() - at) as u64;
                    run.fast_forwarded |= !words.is_empty();
                    return Ok(FastForwardResult::Converged);
                };
                // A leap costs about as much as a stretch.
                let ahead = self.checkpoints.segments.iter_mut().enumerate().take(touching + 1).skip(at + 2);
                if let Some((landing, golden)) =
                    ahead.filter_map(|(index, segment)| Some((index, segment.checkpoint.as_mut()?))).next_back()
                {
                    run.resume_from_checkpoint(golden, &words, self.lag)?;
                    self.stats.saved[waited] += (landing - at - 1) as u64;
                    self.origin_segment = landing;
                    self.next_call = self.checkpoints.segments[landing].first_call;
                    waited = 0;
                }
            }
            if waited == wait_limit {
                return Ok(FastForwardResult::Diverged);
            }
            waited += 1;
            self.stats.executed[waited] += 1;
            match self.run_to_next_segment(run, translator)? {
                LockstepProgress::AtSegment(segment) => at = segment,
                LockstepProgress::Finished(result) => return Ok(result),
            }
            diff = self.diff_against_checkpoint(run, at)?;
        }
    }

    /// Runs to the start of the next stretch, for as long as the run makes the golden calls.
    fn run_to_next_segment(&mut self, run: &mut ExactRun, translator: &mut Translator) -> Result<LockstepProgress> {
        let checkpoints = &*self.checkpoints;
        let mut sync_points = 0;
        let reach = SYNC_REACH_SEGMENTS * checkpoints.segment_length;
        // With no more lag, the end of the golden run is still within the budget.
        while sync_points < MAX_SYNC_POINTS_PER_SEGMENT && self.lag < checkpoints.instructions as i64 {
            let golden_position = run.instructions().saturating_add_signed(-self.lag);
            let next = checkpoints.segment_at(golden_position).max(self.origin_segment) + 1;
            let Some(end) = checkpoints.segments.get(next).map(|segment| segment.start.saturating_add_signed(self.lag))
            else {
                break;
            };
            match run.advance(
                translator,
                StopCondition { before_syscall: true, before_sync_point: true, ..StopCondition::instructions(end) },
            )? {
                AdvanceOutcome::Ended(termination) => {
                    return Ok(LockstepProgress::Finished(FastForwardResult::Ended(termination)));
                }
                AdvanceOutcome::Reached => return Ok(LockstepProgress::AtSegment(next)),
                AdvanceOutcome::BeforeSyscall => {}
            }
            let golden_position = if DecodedInstruction::decode_next(&run.tracee)?.is_system_call() {
                let digest = SyscallFootprint::for_next_syscall(&run.tracee).map(|footprint| footprint.digest);
                let Some(golden) =
                    checkpoints.calls.get(self.next_call).filter(|call| digest.is_some() && call.digest == digest)
                else {
                    break;
                };
                self.next_call += 1;
                Some(golden.instructions)
            } else {
                sync_points += 1;
                checkpoints.sync_points.locate(
                    run.tracee.registers,
                    run.instructions().saturating_add_signed(-self.lag),
                    reach,
                )
            };
            if let Some(position) = golden_position {
                self.lag = run.instructions().wrapping_sub(position) as i64;
            }
            if let AdvanceOutcome::Ended(termination) = run.step_over(translator)? {
                return Ok(LockstepProgress::Finished(FastForwardResult::Ended(termination)));
            }
        }
        Ok(LockstepProgress::Finished(FastForwardResult::Diverged))
    }

    fn diff_against_checkpoint(&self, run: &ExactRun, segment: usize) -> Result<Option<MemoryDiff>> {
        let since = &self.checkpoints.segments[self.origin_segment..segment];
        let here = &self.checkpoints.segments[segment];
        let Some(golden) = here.checkpoint.as_ref().filter(|_| self.next_call == here.first_call) else {
            return Ok(None);
        };
        run.memory_diff(golden, |page| since.iter().any(|segment| segment.touched.contains_page(page)))
    }
}
