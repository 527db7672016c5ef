//! A system call that has stopped for the tracer, and the operations that its handlers share.

use super::{CloneRequest, GoldenSandboxAccessLog, VirtualKernel};
use crate::termination::ProgramTermination;
use anyhow::Result;
use linux::tracee::Tracee;
use nix::errno::Errno;
use sandbox::OverlayTree;
use scheduler::BlockedSyscall;
use std::ops::Range;

/// How a traced system call is to be completed, as the virtual kernel has decided.
pub enum SyscallDisposition {
    /// The call returns this value, or this negated error number.
    Returns(i64),
    /// The call cannot finish yet, and the task table has its thread as blocked.
    Blocks,
    /// A signal has interrupted the call, which is to be made again afterwards.
    Restarts,
    /// The call succeeds, and another thread is to run.
    Yields,
    /// The call creates a thread or a process.
    Clones(CloneRequest),
    /// The call ends its thread, but not its process.
    ExitsThread,
    /// The call ends its process with this status.
    ExitsProcess(u8),
    /// The call returns `value` after changing the mappings in `range`, which may now be `executable`.
    Remapped { value: i64, range: Range<u64>, executable: bool },
    /// The real kernel is to run the call in place, because it may block or never return.
    PassThrough,
    /// The real kernel is to run the call in place with these arguments. The original ones are restored when it
    /// returns.
    PassThroughWith([u64; 6]),
    /// The call ends the run.
    Terminates(ProgramTermination),
}

/// A system call that has stopped for the tracer, with all that is needed to answer it.
pub struct SyscallHandlerContext<'a> {
    pub kernel: &'a mut VirtualKernel,
    pub tracee: &'a mut Tracee,
    pub tree: &'a OverlayTree,
    /// The record of what the program accesses, which only a golden run keeps.
    pub access_log: Option<&'a mut GoldenSandboxAccessLog>,
    pub number: i64,
    pub arguments: [u64; 6],
    /// How the call was left when it last could not finish, if this is not its first attempt.
    pub earlier_attempt: Option<BlockedSyscall>,
}

/// An error number that a system call is to return to the program, as opposed to a failure of the tracer.
#[derive(Debug)]
pub(super) struct EmulatedSyscallErrno(pub Errno);

impl std::fmt::Display for EmulatedSyscallErrno {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for EmulatedSyscallErrno {}

/// Ends the handling of a system call with an error for the program.
pub(super) fn fail_with<T>(errno: Errno) -> Result<T> {
    Err(EmulatedSyscallErrno(errno).into())
}

impl SyscallHandlerContext<'_> {
    pub(super) fn is_timed(&self) -> bool {
        self.kernel.wall_clock.is_some()
    }

    /// Makes the call in the tracee with the current [`arguments`](Self::arguments), and returns its raw result.
    pub(super) fn execute(&mut self) -> Result<i64> {
        self.tracee.syscall(self.number, &self.arguments)
    }

    /// Makes another system call in the tracee. If that fails, the traced call fails with the same error.
    pub(super) fn remote_syscall(&mut self, number: i64, arguments: &[u64]) -> Result<i64> {
        match self.tracee.syscall(number, arguments)? {
            errno @ -4095..0 => fail_with(Errno::from_raw(-errno as i32)),
            value => Ok(value),
        }
    }

    pub(super) fn read_words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        self.tracee.read_words(address).or_else(fail_with)
    }

    pub(super) fn read_bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.tracee.read(address, &mut bytes).or_else(fail_with)?;
        Ok(bytes)
    }

    pub(super) fn write_words(&mut self, address: u64, words: &[u64]) -> Result<()> {
        self.tracee.write_words(address, words).or_else(fail_with)
    }

    /// Writes a result that the program may decline by passing a null pointer.
    pub(super) fn write_words_unless_null(&mut self, address: u64, words: &[u64]) -> Result<()> {
        if address == 0 { Ok(()) } else { self.write_words(address, words) }
    }

    pub(super) fn write_bytes(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.tracee.write(address, bytes).or_else(fail_with)
    }

    /// Handles a call that needs timed mode. It ends a golden run. In a faulted run, which only the fault has brought
    /// here, the call fails with `errno`.
    pub(super) fn unsupported(&mut self, what: &'static str, errno: Errno) -> Result<SyscallDisposition> {
        self.kernel.unsupported_feature.get_or_insert(what);
        if self.access_log.is_some() {
            Ok(SyscallDisposition::Terminates(ProgramTermination::Unsupported(what)))
        } else {
            fail_with(errno)
        }
    }

    /// Fails a call that the sandbox does not offer with `ENOSYS`, and records it in a golden run's access log.
    pub(super) fn unknown_syscall(&mut self) -> Result<i64> {
        if let Some(access_log) = &mut self.access_log {
            access_log.unknown_syscalls.insert(self.number);
        }
        fail_with(Errno::ENOSYS)
    }
}
