//! A system call that has stopped for the tracer, and the operations that its handlers share.

use super::{GoldenAccessLog, VirtualKernel};
use crate::termination::Termination;
use anyhow::Result;
use linux::tracee::Tracee;
use nix::errno::Errno;
use sandbox::OverlayTree;
use std::ops::Range;

pub enum SyscallDisposition {
    /// A value, or a negated error number.
    Returns(i64),
    /// Returns, and may have made a signal ready.
    Signalled(i64),
    /// Returns after changing the mappings in a range, perhaps so that code can run there.
    Remapped {
        value: i64,
        range: Range<u64>,
        executable: bool,
    },
    /// The real kernel is to run it where it was made, as it may wait, or never return.
    PassThrough,
    /// The same, with these arguments for as long as it lasts.
    PassThroughWith([u64; 6]),
    Terminates(Termination),
}

/// One traced system call.
pub struct TracedSyscall<'a> {
    pub kernel: &'a mut VirtualKernel,
    pub tracee: &'a mut Tracee,
    pub tree: &'a OverlayTree,
    /// Only a golden run keeps one.
    pub access_log: Option<&'a mut GoldenAccessLog>,
    pub number: i64,
    pub arguments: [u64; 6],
}

/// An error for the program, as opposed to one of the tool's own.
#[derive(Debug)]
pub(super) struct SyscallErrno(pub Errno);

impl std::fmt::Display for SyscallErrno {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for SyscallErrno {}

pub(super) fn fail_with<T>(errno: Errno) -> Result<T> {
    Err(SyscallErrno(errno).into())
}

impl TracedSyscall<'_> {
    pub(super) fn is_timed(&self) -> bool {
        self.kernel.wall_clock.is_some()
    }

    /// Makes the call as it stands in [`arguments`](Self::arguments), and returns its raw result.
    pub(super) fn execute(&mut self) -> Result<i64> {
        self.tracee.syscall(self.number, &self.arguments)
    }

    /// Makes some call in the tracee. Its error becomes this call's.
    pub(super) fn remote_syscall(&mut self, number: i64, arguments: &[u64]) -> Result<i64> {
        match self.tracee.syscall(number, arguments)? {
            errno @ -4095..0 => fail_with(Errno::from_raw(-errno as i32)),
            value => Ok(value),
        }
    }

    pub(super) fn read_words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        self.tracee.read_words(address).or_else(fail_with)
    }

    pub(super) fn write_words(&mut self, address: u64, words: &[u64]) -> Result<()> {
        self.tracee.write_words(address, words).or_else(fail_with)
    }

    /// For a result that the caller may leave out by passing NULL.
    pub(super) fn write_words_unless_null(&mut self, address: u64, words: &[u64]) -> Result<()> {
        if address == 0 { Ok(()) } else { self.write_words(address, words) }
    }

    pub(super) fn write_bytes(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.tracee.write(address, bytes).or_else(fail_with)
    }

    /// Ends a golden run. A run that only a fault has brought here is told that the call failed.
    pub(super) fn unsupported(&mut self, what: &'static str, errno: Errno) -> Result<SyscallDisposition> {
        self.kernel.unsupported_feature.get_or_insert(what);
        if self.access_log.is_some() {
            Ok(SyscallDisposition::Terminates(Termination::Unsupported(what)))
        } else {
            fail_with(errno)
        }
    }

    pub(super) fn unknown_syscall(&mut self) -> Result<i64> {
        if let Some(access_log) = &mut self.access_log {
            access_log.unknown_syscalls.insert(self.number);
        }
        fail_with(Errno::ENOSYS)
    }
}
