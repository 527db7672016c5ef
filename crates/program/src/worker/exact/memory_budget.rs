//! Limits the memory that the checkpoints of a golden run take.
//!
//! Checkpoints are forks, so together they hold one image of the program, and each adds the pages that changed since
//! the previous one. Those changes may take as much as another image, plus a fixed base. The allowance is released in
//! proportion to the run's progress, so that early checkpoints cannot use it all. The checkpoints of all workers stay
//! within a quarter of the machine's memory.

use anyhow::Result;
use linux::process;
use linux::status::ProcStatus;
use tracer::run::ExactModeRun;
use translator::AccessedWordSet;

/// The allowance that the workers share, in addition to the one that grows with the program's size.
const SHARED_BASE_BYTES: u64 = 56 << 20;
/// The least that one worker gets in place of its part of [`SHARED_BASE_BYTES`].
const MIN_BASE_BYTES: u64 = 24 << 20;
/// The number of equal steps in which the allowance is released as the golden run proceeds.
pub const PROGRESS_STEPS: u64 = 64;
/// The number of bytes of memory that one byte of a page table maps.
const BYTES_PER_PAGE_TABLE_BYTE: u64 = 512;
/// The approximate size of one page's entry in an [`AccessedWordSet`].
const BYTES_PER_TOUCHED_PAGE: u64 = 100;

/// The memory that one checkpoint index may use, and the amount that it has used so far.
#[derive(Clone)]
pub struct CheckpointMemoryBudget {
    /// The part of the worker's allowance that does not depend on the program's size, in bytes.
    base: u64,
    /// This index's share of the machine's memory, in bytes.
    limit: u64,
    /// The number of indexes that share the worker's allowance, which is one for each model.
    index_count: u64,
    used: u64,
    /// The anonymous memory of the latest checkpoint, in bytes.
    resident: u64,
    /// The most anonymous memory that the program has been seen to have, in bytes.
    peak: u64,
    touched_pages: u64,
}

impl CheckpointMemoryBudget {
    /// Creates the budget of one index, where each of `workers` workers has `index_count` indexes.
    pub fn new(workers: u64, index_count: u64) -> Result<Self> {
        let base = (SHARED_BASE_BYTES / workers).max(MIN_BASE_BYTES);
        let limit = process::total_memory()? / 4 / workers / index_count;
        Ok(Self { base, limit, index_count, used: 0, resident: 0, peak: 0, touched_pages: 0 })
    }

    /// Reserves the memory to keep `run`, a fork of the latest checkpoint, as another checkpoint. Returns whether it
    /// fits. `progress_steps` says how far the run has come, out of [`PROGRESS_STEPS`].
    pub fn try_reserve_checkpoint(&mut self, run: &ExactModeRun, progress_steps: u64) -> Result<bool> {
        let sizes = ProcStatus::read(&format!("/proc/{}/smaps_rollup", run.tracee.pid()))?;
        let resident = sizes.size_in_bytes("Anonymous")?;
        let files = &run.files;
        self.peak = self.peak.max(resident);
        let changed = sizes.size_in_bytes("Private_Dirty")?.saturating_sub(resident.saturating_sub(self.resident));
        let stored = files.tree.used_bytes()? + files.stdout.metadata()?.len() + files.stderr.metadata()?.len();
        let page_tables = resident / BYTES_PER_PAGE_TABLE_BYTE;
        let used = self.used + page_tables + changed + stored;
        let released = (self.base + self.peak) / self.index_count / PROGRESS_STEPS * progress_steps;
        let fits = used <= released && used + self.peak <= self.limit;
        if fits {
            self.used = used;
            self.resident = resident;
        }
        Ok(fits)
    }

    /// Reserves the memory for one segment's set of accessed words. Returns whether it fits.
    pub fn try_reserve_touches(&mut self, touched: &AccessedWordSet) -> bool {
        let pages = self.touched_pages + touched.page_count().unwrap_or(0);
        let fits = pages * BYTES_PER_TOUCHED_PAGE <= (self.base + self.peak / 2).min(self.limit);
        if fits {
            self.touched_pages = pages;
        }
        fits
    }
}
