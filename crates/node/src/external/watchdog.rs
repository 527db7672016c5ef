//! The process that carries out the undo journal once all other processes of a run have ended, even by `SIGKILL`.

use super::journal::ExternalNodeUndoJournal;
use anyhow::{Result, ensure};
use linux::cleanup::CleanupProcess;
use linux::process::Pid;
use std::fs::File;

/// A run's undo journal, and the process that carries it out after the run.
pub struct UndoWatchdog {
    pub journal: ExternalNodeUndoJournal,
    process: CleanupProcess,
    _lock: File,
}

impl UndoWatchdog {
    /// Makes the journal and forks the watchdog. The caller must have one thread.
    pub fn start() -> Result<Self> {
        let (journal, lock) = ExternalNodeUndoJournal::create()?;
        // An entry that fails stays in the journal, where `finish` or the next run reports it.
        let process = CleanupProcess::start(c"undo-watchdog", || drop(journal.replay(true)))?;
        Ok(Self { journal, process, _lock: lock })
    }

    pub fn pid(&self) -> Pid {
        self.process.pid
    }

    /// Lets the watchdog do its work, and waits for it. What it could not undo is tried once more, and then reported.
    pub fn finish(mut self) -> Result<()> {
        self.process.finish()?;
        let failed = self
            .journal
            .replay(true)
            .into_iter()
            .filter_map(|outcome| Some(format!("{} ({})", outcome.description, outcome.error?)));
        let failed = failed.collect::<Vec<_>>().join("; ");
        ensure!(failed.is_empty(), "this could not be undone: {failed}; see to it, and run: faultload clean");
        Ok(())
    }
}
