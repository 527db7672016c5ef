//! The memory that an atlas may take: one more image of the program, and as much again and a little for what changes.

use crate::run::Run;
use anyhow::Result;
use clock::Touched;
use linux::process;
use linux::status::Status;

/// What the workers have between them for the changes of a small program, and the least that one has.
const BASE: (u64, u64) = (56 << 20, 24 << 20);
/// About what a page takes in a set of touches.
const TOUCHED_PAGE: u64 = 100;

#[derive(Clone)]
pub struct Room {
    base: u64,
    /// Of the machine's memory.
    most: u64,
    sharers: u64,
    used: u64,
    /// Of the latest state, and the most so far.
    resident: u64,
    peak: u64,
    touched_pages: u64,
}

impl Room {
    /// Each worker has `sharers` atlases.
    pub fn new(workers: u64, sharers: u64) -> Result<Self> {
        let (base, most) = ((BASE.0 / workers).max(BASE.1), process::total_memory()? / 4 / workers / sharers);
        Ok(Self { base, most, sharers, used: 0, resident: 0, peak: 0, touched_pages: 0 })
    }

    /// Whether the run, a fork of the latest state, can be kept too. It has come so many 64ths of its way.
    pub fn admits_state(&mut self, run: &Run, progress: u64) -> Result<bool> {
        let sizes = Status::read(&format!("/proc/{}/smaps_rollup", run.tracee.pid()))?;
        let (resident, files) = (sizes.size("Anonymous")?, &run.files);
        self.peak = self.peak.max(resident);
        let changed = sizes.size("Private_Dirty")?.saturating_sub(resident.saturating_sub(self.resident));
        let stored = files.tree.used()? + files.stdout.metadata()?.len() + files.stderr.metadata()?.len();
        // The first share is for page tables.
        let used = self.used + resident / 512 + changed + stored;
        let fits = used <= (self.base + self.peak) / self.sharers / 64 * progress && used + self.peak <= self.most;
        if fits {
            (self.used, self.resident) = (used, resident);
        }
        Ok(fits)
    }

    pub fn admits_touches(&mut self, touched: &Touched) -> bool {
        let pages = self.touched_pages + touched.pages().unwrap_or(0);
        let fits = pages * TOUCHED_PAGE <= (self.base + self.peak / 2).min(self.most);
        self.touched_pages = if fits { pages } else { self.touched_pages };
        fits
    }
}
