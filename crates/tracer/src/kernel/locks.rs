//! System calls that lock files, in exact mode. The locks are kept in the task table.
//!
//! Closing a descriptor does not stop for the tracer. So a lock is known by the descriptors that hold it, which are
//! checked when the lock is in another's way.

use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext, fd_path};
use anyhow::Result;
use libc::*;
use linux::process;
use nix::errno::Errno;
use scheduler::{FileLock, FileLockHolder, FileLockOwner, WakeCondition};
use std::ops::Range;

impl SyscallHandlerContext<'_> {
    pub(super) fn handle_lock(&mut self) -> Result<SyscallDisposition> {
        let [descriptor, command, details, ..] = self.arguments;
        let found = self.resolve_fd(descriptor)?;
        let (descriptor, command) = (descriptor as i32, command as i32);
        let is_flock = self.number == SYS_flock;
        let (kind, range, waits) = match command {
            _ if is_flock => {
                let kinds = [(LOCK_SH, F_RDLCK), (LOCK_EX, F_WRLCK), (LOCK_UN, F_UNLCK)];
                let kind = kinds.into_iter().find(|&(operation, _)| operation == command & !LOCK_NB);
                (kind.map_or(-1, |(_, kind)| kind), 0..u64::MAX, command & LOCK_NB == 0)
            }
            F_SETLK | F_SETLKW | F_GETLK | F_OFD_SETLK | F_OFD_SETLKW | F_OFD_GETLK => {
                let (kind, range) = self.read_record_lock(details, found.metadata.len())?;
                (kind, range, matches!(command, F_SETLKW | F_OFD_SETLKW))
            }
            _ => return fail_with(Errno::EINVAL),
        };
        if !matches!(kind, F_RDLCK | F_WRLCK | F_UNLCK) {
            return fail_with(Errno::EINVAL);
        }
        let file = self.kernel.inodes.number_for(&found.name);
        let process = self.kernel.tasks.current_process_id();
        let owner = match is_flock || matches!(command, F_OFD_SETLK | F_OFD_SETLKW | F_OFD_GETLK) {
            true => self.open_file_owner(file, descriptor)?,
            false => FileLockOwner::Process(process),
        };
        let lock = FileLock { file, owner, is_flock, range, is_exclusive: kind == F_WRLCK };
        if kind == F_UNLCK && (is_flock || !matches!(command, F_GETLK | F_OFD_GETLK)) {
            self.kernel.tasks.locks.unlock(&lock);
            return Ok(SyscallDisposition::Returns(0));
        }
        match self.conflicting_lock(&lock) {
            conflict if !is_flock && matches!(command, F_GETLK | F_OFD_GETLK) => {
                self.write_conflict(details, conflict)?
            }
            Some(_) if waits => return self.wait_until(WakeCondition::OtherThreadRan),
            Some(_) => return fail_with(Errno::EAGAIN),
            None => {
                self.kernel.tasks.locks.add_holder(FileLockHolder { file, owner, process, descriptor });
                self.kernel.tasks.locks.lock(lock);
            }
        }
        Ok(SyscallDisposition::Returns(0))
    }

    /// Reads the kind and the range of bytes of a `struct flock`, for a file of this size.
    fn read_record_lock(&mut self, address: u64, size: u64) -> Result<(i32, Range<u64>)> {
        let [kind_and_origin, start, length, _] = self.read_words(address)?;
        let origin = match i32::from((kind_and_origin >> 16) as i16) {
            SEEK_SET => 0,
            SEEK_CUR => self.remote_syscall(SYS_lseek, &[self.arguments[0], 0, SEEK_CUR as u64])?,
            SEEK_END => size as i64,
            _ => return fail_with(Errno::EINVAL),
        };
        let (start, length) = (origin.saturating_add(start as i64), length as i64);
        let [first, end] =
            if length < 0 { [start.saturating_add(length), start] } else { [start, start.saturating_add(length)] };
        if first < 0 {
            return fail_with(Errno::EINVAL);
        }
        Ok(((kind_and_origin as i16).into(), first as u64..if length == 0 { u64::MAX } else { end as u64 }))
    }

    /// Answers `F_GETLK` in the `struct flock` at `address`.
    fn write_conflict(&mut self, address: u64, conflict: Option<FileLock>) -> Result<()> {
        let Some(FileLock { owner, range, is_exclusive, .. }) = conflict else {
            return self.write_bytes(address, &(F_UNLCK as i16).to_ne_bytes());
        };
        let kind = if is_exclusive { F_WRLCK } else { F_RDLCK };
        let length = if range.end == u64::MAX { 0 } else { range.end - range.start };
        let process = if let FileLockOwner::Process(id) = owner { id } else { u32::MAX };
        self.write_words(address, &[kind as u64, range.start, length, process.into()])
    }

    /// Returns the owner that stands for the open file of a descriptor. Every duplicate of that descriptor, in any
    /// process, then holds the owner's locks.
    fn open_file_owner(&mut self, file: u64, descriptor: i32) -> Result<FileLockOwner> {
        let own = (self.tracee.pid(), descriptor);
        let mut duplicates = Vec::new();
        for (&process, &pid) in &self.kernel.real_pids {
            let names = std::fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|entry| entry.file_name());
            for other in names.filter_map(|name| name.to_str()?.parse().ok()) {
                if process::same_open_file(own, (pid, other))? {
                    duplicates.push((process, other));
                }
            }
        }
        let locks = &mut self.kernel.tasks.locks;
        let is_for_open_file = |holder: &&FileLockHolder| {
            holder.file == file
                && matches!(holder.owner, FileLockOwner::OpenFile(_))
                && duplicates.contains(&(holder.process, holder.descriptor))
        };
        let known = locks.holders().iter().find(is_for_open_file).map(|holder| holder.owner);
        let owner = known.unwrap_or_else(|| locks.new_open_file());
        for (process, descriptor) in duplicates {
            locks.add_holder(FileLockHolder { file, owner, process, descriptor });
        }
        Ok(owner)
    }

    fn conflicting_lock(&mut self, wanted: &FileLock) -> Option<FileLock> {
        let super::VirtualKernel { tasks, real_pids, inodes, .. } = self.kernel;
        tasks.locks.conflict(wanted)?;
        tasks.locks.retain_holders(|holder| {
            fd_path(real_pids[&holder.process], holder.descriptor)
                .is_ok_and(|name| inodes.number_for(&name) == holder.file)
        });
        tasks.locks.conflict(wanted).cloned()
    }

    /// Notes that the current process has opened a descriptor, and so has closed any earlier one with that number.
    pub(super) fn forget_locks_of(&mut self, descriptor: i32) {
        let reused = (self.kernel.tasks.current_process_id(), descriptor);
        self.kernel.tasks.locks.retain_holders(|holder| (holder.process, holder.descriptor) != reused);
    }
}
