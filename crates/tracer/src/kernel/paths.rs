//! Resolves the paths and descriptors of a system call to file names that are the same in every run.

use super::SyscallHandlerContext;
use super::syscall::fail_with;
use anyhow::Result;
use libc::*;
use linux::PAGE_SIZE;
use linux::process::Pid;
use linux::tracee::SCRATCH;
use nix::errno::Errno;
use scheduler::MAIN_PID;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// The positions of a path and of its directory descriptor among a system call's arguments. Without a directory the
/// path is relative to the working directory. Without a path the call is about the descriptor's own file.
#[derive(Clone, Copy)]
pub(super) struct SyscallPathArgumentIndices {
    pub directory: Option<usize>,
    pub path: Option<usize>,
}

const fn cwd_relative(path: usize) -> SyscallPathArgumentIndices {
    SyscallPathArgumentIndices { directory: None, path: Some(path) }
}

const fn dirfd_relative(directory: usize) -> SyscallPathArgumentIndices {
    SyscallPathArgumentIndices { directory: Some(directory), path: Some(directory + 1) }
}

/// Lists the arguments by which a system call names files.
#[expect(non_upper_case_globals, reason = "the names of system calls")]
pub(super) fn path_arguments(number: i64) -> &'static [SyscallPathArgumentIndices] {
    match number {
        SYS_open | SYS_creat | SYS_stat | SYS_lstat | SYS_statfs | SYS_access | SYS_readlink | SYS_truncate
        | SYS_unlink | SYS_mkdir | SYS_rmdir | SYS_mknod | SYS_chmod | SYS_chown | SYS_lchown | SYS_utime
        | SYS_utimes | SYS_setxattr | SYS_lsetxattr | SYS_removexattr | SYS_lremovexattr => {
            const { &[cwd_relative(0)] }
        }
        SYS_openat | SYS_openat2 | SYS_newfstatat | SYS_statx | SYS_faccessat | SYS_faccessat2 | SYS_readlinkat
        | SYS_unlinkat | SYS_mkdirat | SYS_mknodat | SYS_fchmodat | SYS_fchmodat2 | SYS_fchownat | SYS_utimensat
        | SYS_futimesat => const { &[dirfd_relative(0)] },
        SYS_fstat | SYS_fstatfs | SYS_fchmod | SYS_fchown | SYS_fsetxattr | SYS_fremovexattr => {
            &[SyscallPathArgumentIndices { directory: Some(0), path: None }]
        }
        SYS_rename | SYS_link => const { &[cwd_relative(0), cwd_relative(1)] },
        SYS_renameat | SYS_renameat2 | SYS_linkat => const { &[dirfd_relative(0), dirfd_relative(2)] },
        SYS_symlink => const { &[cwd_relative(1)] },
        SYS_symlinkat => const { &[dirfd_relative(1)] },
        _ => &[],
    }
}

/// The link in `/proc` to a descriptor, or to the working directory for `AT_FDCWD`.
pub fn proc_fd_link(pid: Pid, fd: i32) -> PathBuf {
    if fd == AT_FDCWD { format!("/proc/{pid}/cwd") } else { format!("/proc/{pid}/fd/{fd}") }.into()
}

/// Returns the path of a descriptor's file as the sandboxed program sees it. faultload's in-memory files are named
/// after the paths that they stand for.
pub fn fd_path(pid: Pid, fd: i32) -> io::Result<PathBuf> {
    Ok(normalize_link_target(&fs::read_link(proc_fd_link(pid, fd))?, pid))
}

/// Removes from the target of a link in `/proc` what differs between runs: the tree's location, the process id, and the
/// numbers of pipes and sockets.
pub(super) fn normalize_link_target(target: &Path, pid: Pid) -> PathBuf {
    let bytes = target.as_os_str().as_bytes();
    let bytes = bytes.strip_suffix(b" (deleted)").unwrap_or(bytes);
    let name = sandbox::inner_path(Path::new(OsStr::from_bytes(bytes.strip_prefix(b"/memfd:").unwrap_or(bytes))));
    match (name.strip_prefix(format!("/proc/{pid}")), name.to_str().and_then(|name| name.split_once(":["))) {
        (Ok(rest), _) => Path::new("/proc").join(MAIN_PID.to_string()).iter().chain(rest).collect(),
        (_, Some((kind @ ("pipe" | "socket"), _))) => format!("{kind}:[1]").into(),
        _ => name,
    }
}

/// The file that a system call's path or descriptor refers to, with its path inside the sandbox.
pub(super) struct ResolvedSyscallFile {
    pub name: PathBuf,
    pub metadata: Metadata,
}

impl SyscallHandlerContext<'_> {
    fn dirfd_argument(&self, argument: SyscallPathArgumentIndices) -> u64 {
        argument.directory.map_or(AT_FDCWD as u64, |index| self.arguments[index])
    }

    pub(super) fn read_path(&self, argument: SyscallPathArgumentIndices) -> Result<PathBuf> {
        match argument.path.map(|index| self.arguments[index]) {
            None | Some(0) if argument.directory.is_some() => Ok(PathBuf::new()),
            address => Ok(OsString::from_vec(self.tracee.read_string(address.unwrap_or(0)).or_else(fail_with)?).into()),
        }
    }

    /// Reads the call's first path. If it names a process or a thread in `/proc` by its virtual id, the call is
    /// redirected to the real process.
    pub(super) fn first_path(&mut self) -> Result<PathBuf> {
        let argument = path_arguments(self.number)[0];
        let path = self.read_path(argument)?;
        if let (Some(real), Some(index)) = (self.real_proc_path(&path), argument.path) {
            self.arguments[index] = SCRATCH + 2 * PAGE_SIZE;
            self.write_bytes(self.arguments[index], &[real.as_os_str().as_bytes(), b"\0"].concat())?;
        }
        Ok(path)
    }

    /// Returns the absolute form of a path argument, with the symbolic links in its directory resolved where possible.
    pub(super) fn absolute_path(&self, argument: SyscallPathArgumentIndices) -> Result<PathBuf> {
        let start = fd_path(self.tracee.pid(), self.dirfd_argument(argument) as i32).unwrap_or_default();
        let path: PathBuf = start.join(self.read_path(argument)?).components().collect();
        let resolved = || Some(self.tree.resolve(path.parent()?).ok()?.join(path.file_name()?));
        Ok(resolved().unwrap_or(path))
    }

    pub(super) fn resolve_fd(&self, fd: u64) -> Result<ResolvedSyscallFile> {
        let (pid, fd) = (self.tracee.pid(), fd as i32);
        let found = || {
            Ok::<_, io::Error>(ResolvedSyscallFile {
                name: fd_path(pid, fd)?,
                metadata: fs::metadata(proc_fd_link(pid, fd))?,
            })
        };
        found().or_else(|_| fail_with(Errno::EBADF))
    }

    /// Looks up the call's first path as the process itself would, without really opening it.
    pub(super) fn resolve_first_path(
        &mut self,
        follow: bool,
        empty_means_descriptor: bool,
    ) -> Result<ResolvedSyscallFile> {
        let argument = path_arguments(self.number)[0];
        let directory = self.dirfd_argument(argument);
        let path = self.first_path()?;
        let Some(index) = argument.path.filter(|_| !(empty_means_descriptor && path.as_os_str().is_empty())) else {
            return self.resolve_fd(directory);
        };
        let flags = O_PATH | if follow { 0 } else { O_NOFOLLOW };
        let fd = if self.number == SYS_openat2 {
            // The lookup must follow the call's own rules, such as `RESOLVE_IN_ROOT`.
            let [_, _, rules] = self.read_words(self.arguments[2])?;
            self.write_words(SCRATCH, &[flags as u64, 0, rules])?;
            let size = size_of::<open_how>() as u64;
            self.remote_syscall(SYS_openat2, &[directory, self.arguments[index], SCRATCH, size])?
        } else {
            self.remote_syscall(SYS_openat, &[directory, self.arguments[index], flags as u64])?
        } as u64;
        let found = self.resolve_fd(fd);
        self.tracee.checked_syscall(SYS_close, &[fd])?;
        found.and_then(
            |found| if self.tree.is_hidden_but_present(&found.name) { fail_with(Errno::ENOENT) } else { Ok(found) },
        )
    }
}
