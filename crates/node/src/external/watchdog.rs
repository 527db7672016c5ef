//! The process that carries out the journal when all the others of a run have ended, be it by `SIGKILL`.

use super::journal::UndoJournal;
use anyhow::{Result, ensure};
use linux::cleanup::CleanupProcess;
use std::fs::File;

pub struct UndoWatchdog {
    pub journal: UndoJournal,
    survivor: CleanupProcess,
    _lock: File,
}

impl UndoWatchdog {
    /// The caller must have one thread.
    pub fn start() -> Result<Self> {
        let (journal, lock) = UndoJournal::create()?;
        let survivor = CleanupProcess::start(c"undo-watchdog", || drop(journal.replay(true)))?;
        Ok(Self { journal, survivor, _lock: lock })
    }

    /// Waits for its work. Whatever it could not do is tried once more, and then told.
    pub fn finish(mut self) -> Result<()> {
        self.survivor.finish()?;
        let failed =
            self.journal.replay(true).into_iter().filter_map(|it| Some(format!("{} ({})", it.description, it.error?)));
        let failed = failed.collect::<Vec<_>>().join("; ");
        ensure!(failed.is_empty(), "this could not be undone: {failed}; see to it, and run: faultload clean");
        Ok(())
    }
}
