//! A process that tidies up after this one and all its later forks have ended, be it by `SIGKILL`.

use crate::process::{self, Pid};
use anyhow::Result;
use nix::sys::signal::SigSet;
use std::ffi::CStr;
use std::io::{self, PipeWriter, Read};

pub struct CleanupProcess {
    pub pid: Pid,
    /// It starts work when this is closed, here and in every later fork.
    keepalive_pipe: Option<PipeWriter>,
}

impl CleanupProcess {
    /// Returns once it is out of the way of what is sent to the tool by its name, its group or its terminal. The caller
    /// must have one thread.
    pub fn start(name: &CStr, work: impl FnOnce()) -> Result<Self> {
        let ((mut ended, alive), (mut is_safe, tell)) = (io::pipe()?, io::pipe()?);
        let mut alive = Some(alive);
        let pid = process::fork(|| {
            drop(alive.take());
            let _ = (nix::unistd::setsid(), nix::sys::prctl::set_name(name), SigSet::all().thread_block());
            drop(tell);
            let _ = ended.read_to_end(&mut Vec::new());
            work();
            0
        })?;
        is_safe.read_to_end(&mut Vec::new())?;
        Ok(Self { pid, keepalive_pipe: alive })
    }

    /// Waits for its work.
    pub fn finish(&mut self) -> Result<()> {
        self.keepalive_pipe = None;
        process::wait(self.pid)?;
        Ok(())
    }
}
