//! The process that carries out the journal when all the others of a run have ended, be it by `SIGKILL`.

use super::journal::Journal;
use anyhow::{Result, ensure};
use linux::process::{self, Pid};
use nix::sys::signal::SigSet;
use std::fs::File;
use std::io::{self, PipeWriter, Read};

pub struct Watchdog {
    pub journal: Journal,
    pid: Pid,
    /// It starts work when this is closed, here and in every later fork.
    alive: Option<PipeWriter>,
    _lock: File,
}

impl Watchdog {
    /// The caller must have one thread.
    pub fn start() -> Result<Self> {
        let ((journal, lock), (mut ended, alive)) = (Journal::create()?, io::pipe()?);
        let (mut alive, (mut is_safe, tell)) = (Some(alive), io::pipe()?);
        let pid = process::fork(|| {
            drop(alive.take());
            // Out of the way of what is sent to the tool by its name, its group or its terminal.
            let _ = (nix::unistd::setsid(), nix::sys::prctl::set_name(c"undo-watchdog"), SigSet::all().thread_block());
            drop(tell);
            let _ = ended.read_to_end(&mut Vec::new());
            journal.replay(true);
            0
        })?;
        is_safe.read_to_end(&mut Vec::new())?;
        Ok(Self { journal, pid, alive, _lock: lock })
    }

    /// Waits for its work. Whatever it could not do is tried once more, and then told.
    pub fn finish(self) -> Result<()> {
        drop(self.alive);
        process::wait(self.pid)?;
        let failed =
            self.journal.replay(true).into_iter().filter_map(|it| Some(format!("{} ({})", it.what, it.error?)));
        let failed = failed.collect::<Vec<_>>().join("; ");
        ensure!(failed.is_empty(), "this could not be undone: {failed}; see to it, and run: faultload clean");
        Ok(())
    }
}
