//! Fast-forwards a faulted run over the segments of the golden run that do not touch the corrupted memory.
//!
//! Suppose that a run has the golden run's registers, has made the same system calls, and differs only in a few words
//! of memory. It then behaves as the golden run does until one of those words is accessed. So it can be replaced with a
//! fork of the last checkpoint before that access, with the words written in. If no segment accesses them, the run will
//! end as the golden run does, and need not be executed at all.
//!
//! A run that differs in more than that "waits": it executes under the translator to the start of the next segment, and
//! is compared with the checkpoint there. If it has taken a longer or shorter path, its system calls and the sync
//! points tell where that start is. The run leaves the fast path when a system call differs from the golden run's, or
//! when it has waited for longer than has paid off in earlier runs. These choices affect only speed, never an outcome.

use super::budget::HangBudget;
use super::checkpoints::CheckpointIndex;
use anyhow::Result;
use std::time::Duration;
use tracer::kernel::SyscallFootprint;
use tracer::run::{ExactModeRun, ExactRunStopReason, MemoryDiff, ProgramTermination};
use translator::{DecodedX86Instruction, Translator, TranslatorStopCondition};

/// The most consecutive segments that a run executes without a jump before fast-forwarding is given up.
const MAX_WAIT_SEGMENTS: usize = 16;
/// The cost of comparing a run with a checkpoint, as a fraction of a segment's native execution time.
const COMPARISON_COST: f64 = 0.15;
/// The time that it takes to stop a run before a system call, and to compare that call with the golden run's.
const CALL_COMPARISON_TIME: Duration = Duration::from_micros(30);
/// The number of sync points within one segment at which a run is taken to have left the golden path for good.
const MAX_SYNC_POINTS_PER_SEGMENT: u32 = 200;
/// Until this many runs have been made, and once in this many afterwards, a run waits for [`MAX_WAIT_SEGMENTS`].
const EXPLORATION_PERIOD: u64 = 16;
/// The cost that such runs may have before any has gained something, in native segment times.
const INITIAL_EXPLORATION_COST: f64 = 128.0;
/// What each run adds to that allowance, which is about one percent of its own cost.
const EXPLORATION_COST_PER_RUN: f64 = 0.3;
/// The distance from a run's expected position, in segments, within which a visit of a sync point can match.
const SYNC_REACH_SEGMENTS: u64 = 8;

/// The state in which fast-forwarding leaves a faulted run.
pub enum FaultedRunFastForwardResult {
    /// Nothing that the fault changed is accessed again, so the run would end as the golden run does.
    Converged,
    /// The run has terminated.
    Ended(ProgramTermination),
    /// The golden run cannot predict the rest, so the run has to be executed from where it is.
    Diverged,
}

/// The costs and gains of fast-forwarding in earlier runs, which decide how long a run waits for a chance to jump.
pub struct FastForwardStats {
    /// The extra cost of executing a segment under the translator and comparing it, in native segment times.
    segment_cost: f64,
    /// For each number of segments waited, how often a run has waited for at least that many.
    executed: [u64; MAX_WAIT_SEGMENTS + 1],
    /// For each number of segments waited, the total number of segments that were skipped after such a wait.
    saved: [u64; MAX_WAIT_SEGMENTS + 1],
    runs: u64,
    /// The number of segments that have been executed beyond the limit that seemed best.
    explored: u64,
    /// The limit that seemed best when the latest run began.
    best_limit: usize,
}

impl FastForwardStats {
    /// Starts empty statistics for a golden run that makes this many system calls.
    pub fn new(budget: &HangBudget, calls: usize) -> Self {
        let call_cost = calls as f64 * CALL_COMPARISON_TIME.div_duration_f64(budget.native_time());
        Self::with_segment_cost(budget.slowdown.max(1.0) - 1.0 + COMPARISON_COST + call_cost)
    }

    fn with_segment_cost(segment_cost: f64) -> Self {
        Self { segment_cost, executed: [0; _], saved: [0; _], runs: 0, explored: 0, best_limit: 0 }
    }

    /// Returns the number of segments that the next run may wait: the limit that would have gained the most so far. A
    /// few runs get the largest limit, so that longer waits are measured too, for as long as that costs little or pays.
    fn next_wait_limit(&mut self) -> usize {
        self.runs += 1;
        let gain = |up_to| {
            (1..=up_to)
                .map(|at: usize| self.saved[at] as f64 - self.segment_cost * self.executed[at] as f64)
                .sum::<f64>()
        };
        let best = (0..=MAX_WAIT_SEGMENTS).rev().max_by(|&one, &other| gain(one).total_cmp(&gain(other))).unwrap_or(0);
        let saved = self.saved[1..].iter().sum::<u64>() as f64;
        let allowance = INITIAL_EXPLORATION_COST + EXPLORATION_COST_PER_RUN * self.runs as f64 + saved;
        let is_exploring = (self.runs < EXPLORATION_PERIOD || self.runs.is_multiple_of(EXPLORATION_PERIOD))
            && self.segment_cost * self.explored as f64 <= allowance;
        self.best_limit = best;
        if is_exploring { MAX_WAIT_SEGMENTS } else { best }
    }

    /// Records that a run executes another segment, which makes `waited` in a row.
    fn count_wait(&mut self, waited: usize) {
        self.executed[waited] += 1;
        self.explored += u64::from(waited > self.best_limit);
    }
}

/// The position of a faulted run relative to the golden run, while the run is being fast-forwarded.
pub struct FastForwardCursor<'a> {
    checkpoints: &'a mut CheckpointIndex,
    stats: &'a mut FastForwardStats,
    /// The index of the segment in which the run was last forked from a fault-free process.
    origin_segment: usize,
    /// The index of the golden system call that the run must make next.
    next_call: usize,
    /// An estimate of how many more instructions than the golden run this run has taken to reach the same point.
    lag: i64,
}

/// The result of executing a faulted run towards the start of the next segment.
enum FastForwardProgress {
    /// The run has reached the point that probably corresponds to the start of this segment.
    AtSegment(usize),
    Finished(FaultedRunFastForwardResult),
}

impl<'a> FastForwardCursor<'a> {
    /// Starts to follow a run that was forked after `forked_at` instructions, and has made no system call since.
    pub fn new(checkpoints: &'a mut CheckpointIndex, stats: &'a mut FastForwardStats, forked_at: u64) -> Self {
        let origin_segment = checkpoints.segment_at(forked_at);
        let next_call = checkpoints.calls.partition_point(|call| call.instructions < forked_at);
        Self { checkpoints, stats, origin_segment, next_call, lag: 0 }
    }

    /// Fast-forwards the run for as long as possible. `diff` holds the words in which it differs from the golden run at
    /// this instruction, if it is known to differ in nothing else.
    pub fn run(
        &mut self,
        run: &mut ExactModeRun,
        translator: &mut Translator,
        mut diff: Option<MemoryDiff>,
    ) -> Result<FaultedRunFastForwardResult> {
        let mut at = self.checkpoints.segment_at(run.instructions());
        let mut waited = 0;
        let wait_limit = self.stats.next_wait_limit();
        loop {
            if let Some(words) = diff {
                let Some(touching) = self.checkpoints.first_segment_touching(at, &words) else {
                    self.stats.saved[waited] += (self.checkpoints.segments.len() - at) as u64;
                    run.fast_forwarded |= !words.is_empty();
                    return Ok(FaultedRunFastForwardResult::Converged);
                };
                // A jump costs about as much as executing a segment, so it must land at least two segments ahead.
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
                return Ok(FaultedRunFastForwardResult::Diverged);
            }
            waited += 1;
            self.stats.count_wait(waited);
            match self.run_to_next_segment(run, translator)? {
                FastForwardProgress::AtSegment(segment) => at = segment,
                FastForwardProgress::Finished(result) => return Ok(result),
            }
            diff = self.diff_against_checkpoint(run, at)?;
        }
    }

    /// Executes the run to the start of the next segment, as long as it makes the golden run's system calls.
    fn run_to_next_segment(
        &mut self,
        run: &mut ExactModeRun,
        translator: &mut Translator,
    ) -> Result<FastForwardProgress> {
        let checkpoints = &*self.checkpoints;
        let mut sync_points = 0;
        let reach = SYNC_REACH_SEGMENTS * checkpoints.segment_length;
        // While the lag is below the golden run's length, a run that ends as the golden run does is within the hang
        // budget.
        while sync_points < MAX_SYNC_POINTS_PER_SEGMENT && self.lag < checkpoints.instructions as i64 {
            let golden_position = run.instructions().saturating_add_signed(-self.lag);
            let next = checkpoints.segment_at(golden_position).max(self.origin_segment) + 1;
            let Some(end) = checkpoints.segments.get(next).map(|segment| segment.start.saturating_add_signed(self.lag))
            else {
                break;
            };
            match run.advance(
                translator,
                TranslatorStopCondition {
                    before_syscall: true,
                    before_sync_point: true,
                    ..TranslatorStopCondition::instructions(end)
                },
            )? {
                ExactRunStopReason::Ended(termination) => {
                    return Ok(FastForwardProgress::Finished(FaultedRunFastForwardResult::Ended(termination)));
                }
                ExactRunStopReason::Reached => return Ok(FastForwardProgress::AtSegment(next)),
                ExactRunStopReason::BeforeSyscall | ExactRunStopReason::SyscallReturned => {}
            }
            let golden_position = if DecodedX86Instruction::decode_next(&run.tracee)?.is_system_call() {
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
            if let ExactRunStopReason::Ended(termination) = run.step_over(translator)? {
                return Ok(FastForwardProgress::Finished(FaultedRunFastForwardResult::Ended(termination)));
            }
        }
        Ok(FastForwardProgress::Finished(FaultedRunFastForwardResult::Diverged))
    }

    /// Returns the words in which the run differs from the checkpoint of `segment`. Returns `None` if there is no
    /// checkpoint, or if the two differ in more than a few words of memory.
    fn diff_against_checkpoint(&self, run: &ExactModeRun, segment: usize) -> Result<Option<MemoryDiff>> {
        let since = &self.checkpoints.segments[self.origin_segment..segment];
        let here = &self.checkpoints.segments[segment];
        let Some(golden) = here.checkpoint.as_ref().filter(|_| self.next_call == here.first_call) else {
            return Ok(None);
        };
        run.memory_diff(golden, |page| since.iter().any(|segment| segment.touched.contains_page(page)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the segments that 1,000 runs execute in all, if each would save 30 after waiting for `needed`.
    fn segments_executed(needed: usize) -> u64 {
        let mut stats = FastForwardStats::with_segment_cost(2.0);
        for _ in 0..1000 {
            let limit = stats.next_wait_limit();
            (1..=limit.min(needed)).for_each(|waited| stats.count_wait(waited));
            if needed <= limit {
                stats.saved[needed] += 30;
            }
        }
        stats.executed.iter().sum()
    }

    #[test]
    fn runs_wait_only_where_that_pays() {
        assert_eq!(segments_executed(5), 5000);
        assert!(segments_executed(usize::MAX) < 250);
    }
}
