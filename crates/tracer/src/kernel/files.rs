//! System calls that open and change files. The real kernel makes them, in the run's own file tree.

use super::paths::{self, path_arguments};
use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext, procfs, random};
use anyhow::Result;
use libc::*;
use linux::PAGE_SIZE;
use linux::tracee::{SCRATCH, Tracee};
use nix::errno::Errno;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

/// The flags of which any one lets an `open` change its file.
const MODIFYING_OPEN_FLAGS: i32 = O_ACCMODE | O_CREAT | O_TRUNC;

/// Returns the `O_*` flags of a call that opens a file, or `None` for any other call.
pub fn read_open_flags(tracee: &Tracee, number: i64, arguments: &[u64; 6]) -> Option<i32> {
    if number == SYS_openat2 {
        // The flags are the first field of `struct open_how`.
        return tracee.read_words(arguments[2]).ok().map(|[flags]| flags as i32);
    }
    open_flags(number, arguments)
}

/// Returns the `O_*` flags of a call that has them among its arguments.
#[expect(non_upper_case_globals, reason = "the names of system calls")]
fn open_flags(number: i64, arguments: &[u64; 6]) -> Option<i32> {
    match number {
        SYS_open => Some(arguments[1] as i32),
        SYS_openat => Some(arguments[2] as i32),
        SYS_creat => Some(O_CREAT | O_WRONLY | O_TRUNC),
        _ => None,
    }
}

/// Whether a call may change the file system, and so needs a file tree that no other run shares.
pub fn changes_files(number: i64, arguments: &[u64; 6]) -> bool {
    #[rustfmt::skip]
    const READ_ONLY_CALLS: [i64; 12] = [
        SYS_stat, SYS_lstat, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_access, SYS_faccessat,
        SYS_faccessat2, SYS_readlink, SYS_readlinkat,
    ];
    match open_flags(number, arguments) {
        Some(flags) => flags & MODIFYING_OPEN_FLAGS != 0,
        None => !path_arguments(number).is_empty() && !READ_ONLY_CALLS.contains(&number),
    }
}

/// Whether a result is an error of a read-only mount, or of an overlay that refuses to copy up another user's file.
pub(super) fn may_be_sandbox_error(result: i64) -> bool {
    matches!(-result as i32, EROFS | EOVERFLOW | EACCES | EPERM)
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    pub(super) fn handle_open(&mut self) -> Result<SyscallDisposition> {
        let flags = read_open_flags(self.tracee, self.number, &self.arguments).unwrap_or_default();
        let found = match self.resolve_first_path(flags & O_NOFOLLOW == 0, false) {
            Err(error) if flags & O_CREAT == 0 => return Err(error),
            found => found.ok(),
        };
        // A named pipe of the host leads to a process outside the sandbox, even on a read-only mount.
        let leads_outside = |found: &paths::ResolvedSyscallFile| {
            (found.metadata.file_type().is_fifo()
                && found.name.is_absolute()
                && !self.tree.is_in_upper_layer(&found.name))
                || (found.name.starts_with("/proc") && found.name.ends_with("mem"))
        };
        if flags & O_PATH == 0 && found.as_ref().is_some_and(leads_outside) {
            return fail_with(Errno::EACCES);
        }
        // Opening a named pipe blocks until its other end is opened, and the tracer must not block.
        if let Some(pipe) = found.as_ref().filter(|found| found.metadata.file_type().is_fifo()) {
            if !self.is_timed() {
                return self.open_pipe(flags, pipe.name.is_absolute());
            }
            self.tracee.restore_syscall(self.number);
            return Ok(SyscallDisposition::PassThrough);
        }
        let fd = if flags & MODIFYING_OPEN_FLAGS != 0 { self.handle_file_change()? } else { self.execute()? };
        self.forget_locks_of(fd as i32);
        let Some(found) = found.filter(|_| fd >= 0 && flags & O_PATH == 0) else {
            return Ok(SyscallDisposition::Returns(fd));
        };
        if random::is_random_device(&found.name) {
            self.trace_reads()?;
        } else if found.name.starts_with("/proc") || (procfs::lists_cores(&found.name) && self.kernel.cores.is_some()) {
            if found.metadata.is_file() && !(self.is_timed() && found.name.starts_with("/proc")) {
                self.snapshot_proc_file(fd as i32, &found.name, flags & O_CLOEXEC)?;
            }
        } else if let Some(access_log) = self.access_log.as_mut().filter(|_| flags & O_TRUNC == 0) {
            access_log.opened.insert(found.name);
        }
        Ok(SyscallDisposition::Returns(fd))
    }

    /// Makes a call that changes files, and records its paths in a golden run's access log.
    pub(super) fn handle_file_change(&mut self) -> Result<i64> {
        let names: Vec<_> =
            path_arguments(self.number).iter().map(|&path| self.absolute_path(path)).collect::<Result<_>>()?;
        let mut result = self.execute()?;
        let renames = matches!(self.number, SYS_rename | SYS_renameat | SYS_renameat2);
        let flags = if self.number == SYS_renameat2 { self.arguments[4] as u32 } else { 0 };
        if let [from, to] = &names[..] {
            if renames
                && result == -i64::from(EXDEV)
                && flags & RENAME_EXCHANGE == 0
                && self.tree.is_on_one_mount(from, to)
            {
                result = self
                    .tree
                    .rename(from, to)
                    .map_or_else(|error| -i64::from(error.raw_os_error().unwrap_or(EXDEV)), |()| 0);
            }
            if result == 0 {
                self.kernel.inodes.transfer(from, to, renames);
            }
        }
        if result >= 0 {
            if matches!(self.number, SYS_unlink | SYS_unlinkat) {
                names.iter().for_each(|name| self.kernel.inodes.unlink(name));
            }
            names.iter().for_each(|name| self.record_writer(name));
        }
        match &mut self.access_log {
            Some(access_log) if may_be_sandbox_error(result) => {
                access_log.denied_writes.extend(names.iter().filter_map(|name| self.tree.resolve(name).ok()));
                access_log.denied_writes.extend(names);
            }
            // The new name of a rename comes first: it is in place by the time that the old one is gone.
            Some(access_log) if result >= 0 => access_log.modified.extend(names.into_iter().rev()),
            _ => {}
        }
        Ok(result)
    }

    /// Records, in a run that has a server, which side changes a path and the file that it may link to.
    pub(super) fn record_writer(&self, name: &Path) {
        if let Some(writer) = self.kernel.file_writer {
            self.tree.record_writer(name, writer);
            let follows_links =
                !matches!(self.number, SYS_symlink | SYS_symlinkat | SYS_rename | SYS_renameat | SYS_renameat2);
            if let Some(target) = self.tree.resolve(name).ok().filter(|_| follows_links) {
                self.tree.record_writer(&target, writer);
            }
        }
    }

    pub(super) fn handle_access(&mut self) -> Result<i64> {
        self.first_path()?;
        let result = self.execute()?;
        if result == -i64::from(EROFS) {
            let name = self.absolute_path(path_arguments(self.number)[0])?;
            if let Some(access_log) = &mut self.access_log {
                access_log.probed_writes.extend(self.tree.resolve(&name));
            }
        }
        Ok(result)
    }

    /// Answers `readlink`, and hides the real process id and the location of the file tree that links in `/proc`
    /// contain.
    pub(super) fn handle_readlink(&mut self) -> Result<i64> {
        let path = self.first_path()?;
        let buffer = if self.number == SYS_readlink { 1 } else { 2 };
        let (address, capacity) = (self.arguments[buffer], self.arguments[buffer + 1] as i32);
        if capacity <= 0 {
            return fail_with(Errno::EINVAL);
        }
        self.arguments[buffer] = SCRATCH;
        self.arguments[buffer + 1] = PAGE_SIZE;
        let mut target = vec![0; self.remote_syscall(self.number, &{ self.arguments })? as usize];
        self.tracee.read(SCRATCH, &mut target)?;
        let (process, thread) = (self.kernel.tasks.current_process_id(), self.kernel.tasks.current_thread_id());
        let target = match Path::new(OsStr::from_bytes(&target)) {
            _ if path == Path::new("/proc/self") => PathBuf::from(process.to_string()),
            _ if path == Path::new("/proc/thread-self") => format!("{process}/task/{thread}").into(),
            target if path.starts_with("/proc") || path.starts_with("/dev/fd") => {
                paths::normalize_link_target(target, self.tracee.pid())
            }
            target => target.into(),
        };
        let shown = &target.as_os_str().as_bytes()[..target.as_os_str().len().min(capacity as usize)];
        self.write_bytes(address, shown).map(|()| shown.len() as i64)
    }
}
