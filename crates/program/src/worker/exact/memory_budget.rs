//! The memory that an atlas may take: one more image of the program, and as much again and a little for what changes.

use anyhow::Result;
use linux::process;
use linux::status::ProcStatus;
use tracer::run::ExactRun;
use translator::AccessedWordSet;

/// What the workers have between them for the changes of a small program, and the least that one has.
const BASE_BYTES: (u64, u64) = (56 << 20, 24 << 20);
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
        let (base, max) =
            ((BASE_BYTES.0 / workers).max(BASE_BYTES.1), process::total_memory()? / 4 / workers / index_count);
        Ok(Self { base, limit: max, index_count: index_count, used: 0, resident: 0, peak: 0, touched_pages: 0 })
    }

    /// Whether the run, a fork of the latest state, can be kept too. It has come so many 64ths of its way.
    pub fn try_reserve_checkpoint(&mut self, run: &ExactRun, progress_steps: u64) -> Result<bool> {
        let sizes = ProcStatus::read(&format!("/proc/{}/smaps_rollup", run.tracee.pid()))?;
        let (resident, files) = (sizes.size_in_bytes("Anonymous")?, &run.files);
        self.peak = self.peak.max(resident);
        let changed = sizes.size_in_bytes("Private_Dirty")?.saturating_sub(resident.saturating_sub(self.resident));
        let stored = files.tree.used_bytes()? + files.stdout.metadata()?.len() + files.stderr.metadata()?.len();
        // The first share is for page tables.
        let used = self.used + resident / 512 + changed + stored;
        let fits = used <= (self.base + self.peak) / self.index_count / 64 * progress_steps && used + self.peak <= self.limit;
        if fits {
            (self.used, self.resident) = (used, resident);
        }
        Ok(fits)
    }

    pub fn try_reserve_touches(&mut self, touched: &AccessedWordSet) -> bool {
        let pages = self.touched_pages + touched.page_count().unwrap_or(0);
        let fits = pages * BYTES_PER_TOUCHED_PAGE <= (self.base + self.peak / 2).min(self.limit);
        self.touched_pages = if fits { pages } else { self.touched_pages };
        fits
    }
}
