//! Opening a named pipe in exact mode, which waits until its other end is open.

use super::{SyscallDisposition, SyscallHandlerContext};
use anyhow::Result;
use libc::*;
use linux::{descriptors, process};
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, tee};
use scheduler::WakeCondition;
use std::os::fd::OwnedFd;

/// Whether any process has opened a pipe for writing since this end was opened for reading.
fn has_had_writer(reader: &OwnedFd) -> Result<bool> {
    // An empty pipe gives the end of the file unless it has a writer, and hangs up once its writer has left.
    let (_scratch_reader, scratch) = std::io::pipe()?;
    Ok(tee(reader, &scratch, 1, SpliceFFlags::SPLICE_F_NONBLOCK) != Ok(0) || descriptors::ready_events(reader, 0)? != 0)
}

impl SyscallHandlerContext<'_> {
    /// Opens the pipe that the call names. `flags` are the call's.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub(super) fn open_pipe(&mut self, flags: i32, is_named: bool) -> Result<SyscallDisposition> {
        let may_wait = is_named && flags & (O_NONBLOCK | O_PATH) == 0 && flags & O_ACCMODE != O_RDWR;
        let index = match self.number {
            SYS_open if may_wait => 1,
            SYS_openat if may_wait => 2,
            _ => return self.execute().map(SyscallDisposition::Returns),
        };
        self.arguments[index] |= O_NONBLOCK as u64;
        // A reader keeps its descriptor while it waits, since that is what lets a writer proceed.
        let descriptor = match self.progress().checked_sub(1) {
            Some(descriptor) => descriptor as i64,
            None => self.execute()?,
        };
        if descriptor == -i64::from(ENXIO) {
            return self.wait_until(WakeCondition::OtherThreadRan);
        } else if descriptor < 0 {
            return Ok(SyscallDisposition::Returns(descriptor));
        }
        let pipe = process::duplicate_descriptor(self.tracee.pid(), descriptor as i32)?;
        if flags & O_ACCMODE == O_WRONLY || has_had_writer(&pipe)? {
            fcntl(&pipe, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags)))?;
            return Ok(SyscallDisposition::Returns(descriptor));
        }
        let disposition = self.wait_until(WakeCondition::OtherThreadRan)?;
        match &mut self.kernel.tasks.current_thread_mut().blocked {
            Some(call) => call.progress = descriptor as u64 + 1,
            None => self.tracee.close_all(&[descriptor as i32])?,
        }
        Ok(disposition)
    }
}
