//! Exclusive locks on directories.

use crate::check_errno;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

/// An exclusive `flock` on a directory, which lasts until it is dropped.
///
/// It is taken with the system call itself. A preloaded library may turn the C library's `flock` into a lock on a range
/// of bytes, as on a network file system, and no directory can have an exclusive one of those.
pub struct DirectoryLock {
    _directory: File,
}

impl DirectoryLock {
    /// Waits until the directory can be locked.
    pub fn acquire(path: &Path) -> io::Result<Self> {
        Self::lock(path, libc::LOCK_EX)
    }

    /// Locks the directory, or fails if it is locked already.
    pub fn try_acquire(path: &Path) -> io::Result<Self> {
        Self::lock(path, libc::LOCK_EX | libc::LOCK_NB)
    }

    fn lock(path: &Path, operation: i32) -> io::Result<Self> {
        let directory = File::open(path)?;
        // SAFETY: the call takes two integers, and touches no memory.
        check_errno(unsafe { libc::syscall(libc::SYS_flock, directory.as_raw_fd(), operation) })?;
        Ok(Self { _directory: directory })
    }
}
