//! The golden run in stretches: what each touches, which system calls it makes, and the process as it was at its start.

use super::memory_budget::{CheckpointMemoryBudget, PROGRESS_STEPS};
use super::sync_points;
use super::sync_points::{BranchCounts, SyncPointIndex};
use anyhow::Result;
use std::fs;
use tracer::kernel::SyscallFootprint;
use tracer::run::{AdvanceOutcome, ExactRun, ProgramLauncher, Termination, UnforkableError};
use translator::{AccessedWordSet, StopCondition, Translator};

const MAX_SEGMENTS: u64 = 64;
/// In instructions. To leap over fewer would cost more than to execute them.
const MIN_SEGMENT_LENGTH: u64 = 1 << 20;

#[derive(Default)]
pub struct CheckpointIndex {
    /// Of the whole run, and of each stretch but the last.
    pub instructions: u64,
    pub segment_length: u64,
    pub segments: Vec<GoldenRunSegment>,
    pub calls: Vec<GoldenSyscall>,
    pub sync_points: SyncPointIndex,
}

pub struct GoldenRunSegment {
    /// The instructions and the calls that come before it.
    pub start: u64,
    pub first_call: usize,
    /// Missing where the process cannot be forked, or the copy would take too much memory.
    pub checkpoint: Option<ExactRun>,
    pub touched: AccessedWordSet,
}

pub struct GoldenSyscall {
    pub instructions: u64,
    /// `None` matches no call.
    pub digest: Option<[u8; 16]>,
}

/// Through such a file, any call can touch any memory.
fn has_own_memory_open(run: &ExactRun) -> Result<bool> {
    let mut open = fs::read_dir(format!("/proc/{}/fd", run.tracee.pid()))?.flatten();
    Ok(open.any(|entry| fs::read_link(entry.path()).is_ok_and(|name| name.ends_with("mem"))))
}

impl CheckpointIndex {
    pub fn is_worthwhile(instructions: u64) -> bool {
        instructions >= 4 * MIN_SEGMENT_LENGTH
    }

    /// `None` unless the run could be followed, and came out as the golden one.
    pub fn build(
        launcher: &ProgramLauncher,
        translator: &mut Translator,
        golden_termination: Termination,
        golden_instructions: u64,
        memory_budget: CheckpointMemoryBudget,
    ) -> Result<Option<Self>> {
        if !translator.start_tracking_accesses()? {
            return Ok(None);
        }
        let segment_length = golden_instructions.div_ceil(MAX_SEGMENTS).max(MIN_SEGMENT_LENGTH);
        let mut checkpoints = Self { instructions: golden_instructions, segment_length, ..Self::default() };
        let mut branches = Vec::new();
        let ending = checkpoints.record_segments(launcher, translator, &mut branches, memory_budget);
        translator.stop_tracking_accesses();
        if ending.as_ref().is_err_and(|error| error.is::<UnforkableError>())
            || ending? != Some((golden_termination, golden_instructions))
        {
            return Ok(None);
        }
        checkpoints.sync_points =
            SyncPointIndex::record(&mut launcher.start(translator, None)?, translator, sync_points::choose(&branches))?;
        Ok(Some(checkpoints))
    }

    /// Gives the ending, and the instructions up to it.
    fn record_segments(
        &mut self,
        launcher: &ProgramLauncher,
        translator: &mut Translator,
        branches: &mut Vec<BranchCounts>,
        mut memory_budget: CheckpointMemoryBudget,
    ) -> Result<Option<(Termination, u64)>> {
        let mut run = launcher.start(translator, None)?;
        let length = self.segment_length;
        let mut next_checkpoint = None;
        while run.instructions() <= self.instructions {
            let start = run.instructions();
            let first_call = self.calls.len();
            let signals_and_execs = (run.signals_handled, run.exec_count);
            let mut memory = Vec::new();
            let mut footprints_known = true;
            let progress = loop {
                match run.advance(
                    translator,
                    StopCondition { before_syscall: true, ..StopCondition::instructions(start + length) },
                )? {
                    AdvanceOutcome::BeforeSyscall => {}
                    other => break other,
                }
                let footprint = SyscallFootprint::for_next_syscall(&run.tracee);
                let before = run.tracee.registers;
                let digest = footprint.as_ref().map(|footprint| footprint.digest);
                self.calls.push(GoldenSyscall { instructions: run.instructions(), digest });
                footprints_known &= digest.is_some();
                memory.extend(footprint.unwrap_or_default().memory);
                if let ending @ AdvanceOutcome::Ended(_) = run.step_over(translator)? {
                    break ending;
                }
                let result = run.tracee.registers.rax;
                match before.rax as i64 {
                    libc::SYS_mremap => memory.push(result..result.saturating_add(before.rdx)),
                    libc::SYS_open | libc::SYS_openat if has_own_memory_open(&run)? => return Ok(None),
                    _ => {}
                }
            };
            let (mut touched, branch_counts) = translator.take_accesses()?;
            branches.push(branch_counts);
            memory.dedup();
            for range in memory {
                touched.add(range);
            }
            if !footprints_known
                || signals_and_execs != (run.signals_handled, run.exec_count)
                || !memory_budget.try_reserve_touches(&touched)
            {
                touched.add_all();
            }
            self.segments.push(GoldenRunSegment { start, first_call, checkpoint: next_checkpoint.take(), touched });
            if let AdvanceOutcome::Ended(termination) = progress {
                return Ok(Some((termination, run.instructions())));
            }
            let progress_steps = PROGRESS_STEPS * run.instructions() / self.instructions + 1;
            if memory_budget.try_reserve_checkpoint(&run, progress_steps)? {
                next_checkpoint = run.take_checkpoint()?;
                if let Some(checkpoint) = &mut next_checkpoint {
                    Translator::remove_shadow(&mut checkpoint.tracee)?;
                }
            }
        }
        Ok(None)
    }

    /// The index of the stretch that has the instruction after so many.
    pub fn segment_at(&self, instructions: u64) -> usize {
        self.segments.partition_point(|segment| segment.start <= instructions) - 1
    }

    /// The first stretch from `from` on that touches one of these words.
    pub fn first_segment_touching(&self, from: usize, words: &[(u64, u64)]) -> Option<usize> {
        let touches =
            |index: &usize| words.iter().any(|&(address, _)| self.segments[*index].touched.contains_word(address));
        (from..self.segments.len()).find(touches)
    }
}
