//! A process that cleans up after this one and all its later forks have ended, even by `SIGKILL`.

use crate::process::{self, Pid};
use anyhow::Result;
use nix::sys::signal::SigSet;
use std::ffi::CStr;
use std::io::{self, PipeWriter, Read};

/// A forked helper that waits for the rest of faultload to end, and then runs a cleanup function.
pub struct CleanupProcess {
    pub pid: Pid,
    /// The pipe whose closing, here and in every later fork, starts the cleanup.
    keepalive_pipe: Option<PipeWriter>,
}

impl CleanupProcess {
    /// Forks the helper under a new `name`. Returns once no signal to faultload's name, process group or terminal can
    /// reach it. The caller must have one thread.
    pub fn start(name: &CStr, work: impl FnOnce()) -> Result<Self> {
        let (mut keepalive_reader, keepalive_writer) = io::pipe()?;
        let (mut detached_reader, detached_writer) = io::pipe()?;
        let mut keepalive_writer = Some(keepalive_writer);
        let pid = process::fork(|| {
            drop(keepalive_writer.take());
            // None of these can fail in a fresh child, and the cleanup must run even if one did.
            let _ = (nix::unistd::setsid(), nix::sys::prctl::set_name(name), SigSet::all().thread_block());
            drop(detached_writer);
            let _ = keepalive_reader.read_to_end(&mut Vec::new());
            work();
            0
        })?;
        detached_reader.read_to_end(&mut Vec::new())?;
        Ok(Self { pid, keepalive_pipe: keepalive_writer })
    }

    /// Closes this process's end of the pipe, and waits until the cleanup is done.
    pub fn finish(&mut self) -> Result<()> {
        self.keepalive_pipe = None;
        process::wait(self.pid)?;
        Ok(())
    }
}
