//! The memory that an atlas may take: one more image of the program, and as much again and a little for what changes.

use anyhow::Result;
use linux::process;
use linux::status::ProcStatus;
use tracer::run::ExactRun;
use translator::AccessedWordSet;

/// The allowance that the workers share, in addition to the one that grows with the program's size.
const SHARED_BASE_BYTES: u64 = 56 << 20;
/// The least that one worker gets in place of its part of [`SHARED_BASE_BYTES`].
const MIN_BASE_BYTES: u64 = 24 << 20;
/// The number of equal steps in which the allowance is released as the golden run proceeds.
pub const PROGRESS_STEPS: u64 = 64;
/// The number of bytes of memory that one byte of a page table maps.
const BYTES_PER_PAGE_TABLE_BYTE: u64 = 512;
/// About what a page takes in a set of touches.
const BYTES_PER_TOUCHED_PAGE: u64 = 100;

#[derive(Clone)]
pub struct CheckpointMemoryBudget {
    base: u64,
    /// Of the machine's memory.
    limit: u64,
    index_count: u64,
    used: u64,
    /// Of the latest state, and the most so far.
    resident: u64,
    peak: u64,
    touched_pages: u64,
}

impl CheckpointMemoryBudget {
    /// Each worker has `sharers` atlases.
    pub fn new(workers: u64, index_count: u64) -> Result<Self> {
        let base = (SHARED_BASE_BYTES / workers).max(MIN_BASE_BYTES);
        let limit = process::total_memory()? / 4 / workers / index_count;
        Ok(Self { base, limit, index_count, used: 0, resident: 0, peak: 0, touched_pages: 0 })
    }

    /// Whether the run, a fork of the latest state, can be kept too. It has come so many 64ths of its way.
    pub fn try_reserve_checkpoint(&mut self, run: &ExactRun, progress_steps: u64) -> Result<bool> {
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

    pub fn try_reserve_touches(&mut self, touched: &AccessedWordSet) -> bool {
        let pages = self.touched_pages + touched.page_count().unwrap_or(0);
        let fits = pages * BYTES_PER_TOUCHED_PAGE <= (self.base + self.peak / 2).min(self.limit);
        if fits {
            self.touched_pages = pages;
        }
        fits
    }
}
