//! System calls that move data through a pipe or a socket, and so may have to wait, in exact mode.
//!
//! The real call is made while the descriptor is non-blocking. No other thread runs meanwhile, so none can notice.

use super::blocking::{SyscallWait, SyscallWaitOutcome};
use super::{SyscallDisposition, SyscallHandlerContext};
use crate::clock_calls::{MICROSECOND, SECOND};
use anyhow::Result;
use libc::*;
use linux::process;
use linux::tracee::{SCRATCH, SCRATCH_SIZE};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{SockType, getsockopt, sockopt};
use scheduler::WakeCondition;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

/// The calls that may wait for the other end of a descriptor.
#[rustfmt::skip]
pub(super) const TRANSFER_SYSCALLS: [i64; 18] = [
    SYS_read, SYS_readv, SYS_preadv2, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_accept, SYS_accept4, SYS_write,
    SYS_writev, SYS_pwritev2, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_connect, SYS_sendfile, SYS_splice, SYS_tee,
];

const IOVEC_BYTES: usize = size_of::<iovec>();
/// Where the rest of a list of buffers is put for the real call, after room for a `msghdr`.
const REST_OF_BUFFERS: u64 = SCRATCH + SCRATCH_SIZE / 4;

/// A descriptor on which a call would wait, as a duplicate in the tracer.
struct BlockingDescriptor {
    file: File,
    flags: OFlag,
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    /// Makes one of the [`TRANSFER_SYSCALLS`].
    pub(super) fn handle_transfer(&mut self) -> Result<SyscallDisposition> {
        if self.is_timed() {
            return Ok(SyscallDisposition::PassThrough);
        }
        self.show_pending_signals()?;
        let descriptors = self.blocking_descriptors()?;
        let Some(first) = descriptors.first() else { return Ok(SyscallDisposition::PassThrough) };
        let done = self.progress();
        let wanted = if self.must_transfer_all(first) { self.skip_transferred(done)? } else { 0 };
        for descriptor in &descriptors {
            fcntl(&descriptor.file, FcntlArg::F_SETFL(descriptor.flags | OFlag::O_NONBLOCK))?;
        }
        let result = self.execute()?;
        for descriptor in &descriptors {
            fcntl(&descriptor.file, FcntlArg::F_SETFL(descriptor.flags))?;
        }
        let progress = done + result.max(0) as u64;
        // A write that fails may have raised `SIGPIPE`.
        self.kernel.may_have_real_signal |= result < 0;
        match result {
            // A connection on the sandbox's own network is accepted or refused without any help.
            _ if result == -i64::from(EINPROGRESS) => return self.execute().map(SyscallDisposition::Returns),
            _ if result == -i64::from(EAGAIN) || (result > 0 && progress < wanted) => {}
            _ if progress > 0 && done > 0 => return Ok(SyscallDisposition::Returns(progress as i64)),
            _ => return Ok(SyscallDisposition::Returns(result)),
        }
        let until = match self.number {
            SYS_connect | SYS_sendfile | SYS_splice | SYS_tee => WakeCondition::OtherThreadRan,
            _ => self.descriptors_ready(vec![(self.arguments[0] as i32, if self.sends() { POLLOUT } else { POLLIN })]),
        };
        self.kernel.has_delayed_write |= self.sends();
        let deadline = self.deadline(|call| Ok(call.socket_timeout(first)))?;
        Ok(match self.wait(SyscallWait { progress, ..SyscallWait::restartable(until, deadline) })? {
            SyscallWaitOutcome::Blocked => SyscallDisposition::Blocks,
            _ if progress > 0 => SyscallDisposition::Returns(progress as i64),
            outcome => outcome.disposition(-i64::from(EAGAIN)),
        })
    }

    fn sends(&self) -> bool {
        matches!(self.number, SYS_write | SYS_writev | SYS_pwritev2 | SYS_sendto | SYS_sendmsg | SYS_sendmmsg)
    }

    /// The call's `MSG_*` flags.
    fn message_flags(&self) -> i32 {
        match self.number {
            SYS_recvmsg | SYS_sendmsg => self.arguments[2] as i32,
            SYS_recvfrom | SYS_sendto | SYS_recvmmsg | SYS_sendmmsg => self.arguments[3] as i32,
            _ => 0,
        }
    }

    /// Lists the call's descriptors on which it could wait.
    fn blocking_descriptors(&self) -> Result<Vec<BlockingDescriptor>> {
        let indexes: &[usize] = match self.number {
            _ if self.message_flags() & MSG_DONTWAIT != 0 => &[],
            SYS_splice if self.arguments[5] as u32 & SPLICE_F_NONBLOCK != 0 => &[],
            SYS_sendfile | SYS_tee => &[0, 1],
            SYS_splice => &[0, 2],
            _ => &[0],
        };
        let mut descriptors = Vec::new();
        for &index in indexes {
            let file = match process::duplicate_descriptor(self.tracee.pid(), self.arguments[index] as i32) {
                Err(error) if error.raw_os_error() == Some(EBADF) => continue,
                duplicate => File::from(duplicate?),
            };
            if matches!(file.metadata()?.mode() & S_IFMT, S_IFREG | S_IFDIR | S_IFCHR | S_IFBLK) {
                continue;
            }
            let flags = OFlag::from_bits_retain(fcntl(&file, FcntlArg::F_GETFL)?);
            if !flags.intersects(OFlag::O_NONBLOCK | OFlag::O_PATH) {
                descriptors.push(BlockingDescriptor { file, flags });
            }
        }
        Ok(descriptors)
    }

    /// Whether the call goes on waiting after it has transferred a part of its bytes.
    fn must_transfer_all(&self, descriptor: &BlockingDescriptor) -> bool {
        match self.number {
            SYS_recvfrom | SYS_recvmsg => {
                self.message_flags() & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL
                    && getsockopt(&descriptor.file, sockopt::SockType) == Ok(SockType::Stream)
            }
            number => self.sends() && number != SYS_sendmmsg,
        }
    }

    /// Changes the arguments so that the real call leaves out the first `done` bytes. Returns the length of all.
    fn skip_transferred(&mut self, done: u64) -> Result<u64> {
        let [_, second, third, ..] = self.arguments;
        let has_header = matches!(self.number, SYS_sendmsg | SYS_recvmsg);
        let [list, count] = match self.number {
            SYS_writev | SYS_pwritev2 => [second, third],
            _ if has_header => self.read_words(second.wrapping_add(std::mem::offset_of!(msghdr, msg_iov) as u64))?,
            _ => {
                [self.arguments[1], self.arguments[2]] = [second.wrapping_add(done), third.saturating_sub(done)];
                return Ok(third);
            }
        };
        let buffers = self.read_bytes(list, count.min(UIO_MAXIOV as u64) as usize * IOVEC_BYTES)?;
        let (mut rest, mut total) = (Vec::new(), 0u64);
        for buffer in buffers.as_chunks().0.as_chunks::<2>().0 {
            let [start, length] = buffer.map(u64::from_ne_bytes);
            let skipped = done.saturating_sub(total).min(length);
            rest.extend([start.wrapping_add(skipped), length - skipped]);
            total = total.saturating_add(length);
        }
        if done > 0 {
            self.write_words(REST_OF_BUFFERS, &rest)?;
            // The address and any control data have gone with the first bytes.
            self.write_words(SCRATCH, &[0, 0, REST_OF_BUFFERS, count, 0, 0, 0])?;
            self.arguments[1] = if has_header { SCRATCH } else { REST_OF_BUFFERS };
        }
        Ok(total)
    }

    /// Returns the timeout that the program has set on a socket for this kind of call, in nanoseconds.
    fn socket_timeout(&self, descriptor: &BlockingDescriptor) -> Option<u64> {
        let timeout = match self.sends() || self.number == SYS_connect {
            true => getsockopt(&descriptor.file, sockopt::SendTimeout),
            false => getsockopt(&descriptor.file, sockopt::ReceiveTimeout),
        };
        let timeout = timeout.ok()?;
        let seconds = (timeout.tv_sec() as u64).min(u32::MAX.into());
        Some(seconds * SECOND + timeout.tv_usec() as u64 * MICROSECOND).filter(|&timeout| timeout != 0)
    }
}
