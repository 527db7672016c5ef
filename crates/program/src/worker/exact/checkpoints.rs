//! Checkpoints of the golden run, and an index of the memory that it accesses between them.
//!
//! The golden run is cut into up to 64 segments of equal length. For each, the index records the words that
//! instructions and system calls read or write, and keeps a checkpoint: a stopped process in the state at the segment's
//! start. It also records a digest of each system call. [`fast_forward`](super::fast_forward) uses all three.
//!
//! The index errs towards executing. A segment whose accesses are not fully known counts as touching every word, and a
//! checkpoint that cannot be forked or does not fit in memory is left out. Building the index takes one run with access
//! tracking, and one more for the [`sync_points`].

use super::memory_budget::{CheckpointMemoryBudget, PROGRESS_STEPS};
use super::sync_points;
use super::sync_points::{BranchCounts, GoldenComparisonVisitMap};
use anyhow::Result;
use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use tracer::kernel::SyscallFootprint;
use tracer::run::{ExactModeRun, ExactRunStopReason, ProgramLauncher, ProgramTermination, UnforkableError};
use translator::{AccessedWordSet, Translator, TranslatorStopCondition};

const MAX_SEGMENTS: u64 = 64;
/// The shortest segment, in instructions. Skipping fewer would cost more than executing them.
const MIN_SEGMENT_LENGTH: u64 = 1 << 20;

/// The golden run's checkpoints, with the memory accesses and system calls between them.
#[derive(Default)]
pub struct CheckpointIndex {
    /// The number of instructions in the golden run.
    pub instructions: u64,
    /// The number of instructions in each segment but the last.
    pub segment_length: u64,
    pub segments: Vec<GoldenRunSegment>,
    pub calls: Vec<GoldenSyscall>,
    pub sync_points: GoldenComparisonVisitMap,
}

/// A span of the golden run's instructions, with the checkpoint at its start and the memory that it accesses.
pub struct GoldenRunSegment {
    /// The number of instructions before the segment.
    pub start: u64,
    /// The number of system calls before the segment.
    pub first_call: usize,
    /// A stopped process in the state at the segment's start. The first segment has none, and neither has one at which
    /// the process cannot be forked or would take too much memory.
    pub checkpoint: Option<ExactModeRun>,
    /// The words of memory that the segment reads or writes.
    pub touched: AccessedWordSet,
}

/// A system call of the golden run, against which a faulted run's call is compared.
pub struct GoldenSyscall {
    /// The number of instructions before the call.
    pub instructions: u64,
    /// The digest from the call's [`SyscallFootprint`]. It is `None` if the footprint is unknown, and then no call
    /// matches.
    pub digest: Option<[u8; 16]>,
}

/// Whether the run may have `/proc/PID/mem` open, through which a system call can access any memory.
fn has_own_memory_open(run: &ExactModeRun) -> Result<bool> {
    let mut open = fs::read_dir(format!("/proc/{}/fd", run.tracee.pid()))?.flatten();
    Ok(open.any(|entry| fs::read_link(entry.path()).is_ok_and(|name| name.ends_with("mem"))))
}

/// Counts the events so far whose accesses to memory are not tracked: signal frames, execs and exits of threads.
fn count_untracked_events(run: &ExactModeRun) -> u64 {
    let tasks = &run.kernel.tasks;
    run.signals_handled + tasks.images_created() + u64::from(tasks.threads_created()) - tasks.thread_count() as u64
}

impl CheckpointIndex {
    /// Whether a golden run of this length has enough segments for fast-forwarding to skip some.
    pub fn is_worthwhile(instructions: u64) -> bool {
        instructions >= 4 * MIN_SEGMENT_LENGTH
    }

    /// Builds the index by repeating the golden run. Returns `None` if accesses cannot be tracked, or if the run
    /// differs from the golden run in its termination or its length.
    pub fn build(
        launcher: &ProgramLauncher,
        translator: &mut Translator,
        golden_termination: ProgramTermination,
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
        checkpoints.sync_points = GoldenComparisonVisitMap::record(
            &mut launcher.start(translator, None)?,
            translator,
            sync_points::choose(&branches),
        )?;
        Ok(Some(checkpoints))
    }

    /// Runs the program and records its segments, and each one's branch counts in `branches`. Returns its termination
    /// and instruction count, or `None` if it outruns the golden run or opens its own memory as a file.
    fn record_segments(
        &mut self,
        launcher: &ProgramLauncher,
        translator: &mut Translator,
        branches: &mut Vec<BranchCounts>,
        mut memory_budget: CheckpointMemoryBudget,
    ) -> Result<Option<(ProgramTermination, u64)>> {
        let mut run = launcher.start(translator, None)?;
        let length = self.segment_length;
        let mut next_checkpoint = None;
        // The memory that each thread's latest system call accesses, if that is known.
        let mut latest_calls = BTreeMap::<_, Option<Vec<Range<u64>>>>::new();
        while run.instructions() <= self.instructions {
            let start = run.instructions();
            let first_call = self.calls.len();
            let untracked_events = count_untracked_events(&run);
            // A call that is still blocked accesses its memory in the segment in which it returns.
            let tasks = &run.kernel.tasks;
            latest_calls.retain(|&thread, _| tasks.thread(thread).is_some_and(|thread| thread.blocked.is_some()));
            let mut memory: Vec<_> = latest_calls.values().flatten().flatten().cloned().collect();
            let mut footprints_known = latest_calls.values().all(Option::is_some);
            let progress = loop {
                match run.advance(
                    translator,
                    TranslatorStopCondition {
                        before_syscall: true,
                        ..TranslatorStopCondition::instructions(start + length)
                    },
                )? {
                    ExactRunStopReason::BeforeSyscall => {}
                    ExactRunStopReason::SyscallReturned => continue,
                    other => break other,
                }
                let footprint = SyscallFootprint::for_next_syscall(&run.tracee);
                let before = run.tracee.registers;
                let digest = footprint.as_ref().map(|footprint| footprint.digest);
                self.calls.push(GoldenSyscall { instructions: run.instructions(), digest });
                footprints_known &= digest.is_some();
                let accessed = footprint.map(|footprint| footprint.memory);
                memory.extend(accessed.iter().flatten().cloned());
                latest_calls.insert(run.kernel.tasks.current_thread_id(), accessed);
                if let ending @ ExactRunStopReason::Ended(_) = run.execute_syscall(translator)? {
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
                || untracked_events != count_untracked_events(&run)
                || !memory_budget.try_reserve_touches(&touched)
            {
                touched.add_all();
            }
            self.segments.push(GoldenRunSegment { start, first_call, checkpoint: next_checkpoint.take(), touched });
            if let ExactRunStopReason::Ended(termination) = progress {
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

    /// Returns the index of the segment that a run is in after this many instructions.
    pub fn segment_at(&self, instructions: u64) -> usize {
        self.segments.partition_point(|segment| segment.start <= instructions) - 1
    }

    /// Returns the index of the first segment, from `from` on, that accesses one of `words`, which are addresses with
    /// values.
    pub fn first_segment_touching(&self, from: usize, words: &[(u64, u64)]) -> Option<usize> {
        let touches =
            |index: &usize| words.iter().any(|&(address, _)| self.segments[*index].touched.contains_word(address));
        (from..self.segments.len()).find(touches)
    }
}
