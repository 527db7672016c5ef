//! What the files behind a call's paths and descriptors are called, in terms that are the same in every run.

use super::{Call, PID, refuse};
use anyhow::Result;
use libc::*;
use linux::PAGE;
use linux::process::Pid;
use linux::tracee::SCRATCH;
use nix::errno::Errno;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// A path among a call's arguments, by position. Without a directory it starts at the working directory, and without
/// a path it is the descriptor's own file.
#[derive(Clone, Copy)]
pub(super) struct PathArgument {
    pub directory: Option<usize>,
    pub path: Option<usize>,
}

const fn plain(path: usize) -> PathArgument {
    PathArgument { directory: None, path: Some(path) }
}

const fn at(directory: usize) -> PathArgument {
    PathArgument { directory: Some(directory), path: Some(directory + 1) }
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
pub(super) fn path_arguments(number: i64) -> &'static [PathArgument] {
    match number {
        SYS_open | SYS_creat | SYS_stat | SYS_lstat | SYS_statfs | SYS_access | SYS_readlink | SYS_truncate
        | SYS_unlink | SYS_mkdir | SYS_rmdir | SYS_mknod | SYS_chmod | SYS_chown | SYS_lchown | SYS_utime
        | SYS_utimes | SYS_setxattr | SYS_lsetxattr | SYS_removexattr | SYS_lremovexattr => const { &[plain(0)] },
        SYS_openat | SYS_newfstatat | SYS_statx | SYS_faccessat | SYS_faccessat2 | SYS_readlinkat | SYS_unlinkat
        | SYS_mkdirat | SYS_mknodat | SYS_fchmodat | SYS_fchmodat2 | SYS_fchownat | SYS_utimensat | SYS_futimesat => {
            const { &[at(0)] }
        }
        SYS_fstat | SYS_fstatfs | SYS_fchmod | SYS_fchown | SYS_fsetxattr | SYS_fremovexattr => {
            &[PathArgument { directory: Some(0), path: None }]
        }
        SYS_rename | SYS_link => const { &[plain(0), plain(1)] },
        SYS_renameat | SYS_renameat2 | SYS_linkat => const { &[at(0), at(2)] },
        SYS_symlink => const { &[plain(1)] },
        SYS_symlinkat => const { &[at(1)] },
        _ => &[],
    }
}

/// The link in `/proc` to a descriptor, or to the working directory for `AT_FDCWD`.
pub fn link_to(pid: Pid, fd: i32) -> PathBuf {
    if fd == AT_FDCWD { format!("/proc/{pid}/cwd") } else { format!("/proc/{pid}/fd/{fd}") }.into()
}

/// What a descriptor's file is called in its tree. The tool's files in memory are named for the paths they stand for.
pub fn name_of(pid: Pid, fd: i32) -> io::Result<PathBuf> {
    Ok(tidy(&fs::read_link(link_to(pid, fd))?, pid))
}

pub(super) fn tidy(target: &Path, pid: Pid) -> PathBuf {
    let bytes = target.as_os_str().as_bytes();
    let bytes = bytes.strip_suffix(b" (deleted)").unwrap_or(bytes);
    let name = sandbox::inner_path(Path::new(OsStr::from_bytes(bytes.strip_prefix(b"/memfd:").unwrap_or(bytes))));
    match (name.strip_prefix(format!("/proc/{pid}")), name.to_str().and_then(|name| name.split_once(":["))) {
        (Ok(rest), _) => Path::new("/proc").join(PID.to_string()).iter().chain(rest).collect(),
        (_, Some((kind @ ("pipe" | "socket"), _))) => format!("{kind}:[1]").into(),
        _ => name,
    }
}

pub(super) struct Found {
    pub name: PathBuf,
    pub metadata: Metadata,
}

impl Call<'_> {
    fn directory_of(&self, argument: PathArgument) -> u64 {
        argument.directory.map_or(AT_FDCWD as u64, |index| self.arguments[index])
    }

    pub(super) fn path_of(&self, argument: PathArgument) -> Result<PathBuf> {
        match argument.path.map(|index| self.arguments[index]) {
            None | Some(0) if argument.directory.is_some() => Ok(PathBuf::new()),
            address => Ok(OsString::from_vec(self.tracee.read_string(address.unwrap_or(0)).or_else(refuse)?).into()),
        }
    }

    /// The call's first path. If it names the process by the id that it was told, the call is pointed at the real one.
    pub(super) fn first_path(&mut self) -> Result<PathBuf> {
        let argument = path_arguments(self.number)[0];
        let path = self.path_of(argument)?;
        if let (Ok(rest), Some(index)) = (path.strip_prefix(format!("/proc/{PID}")), argument.path) {
            let real: PathBuf = Path::new(&format!("/proc/{}", self.tracee.pid())).iter().chain(rest).collect();
            self.arguments[index] = SCRATCH + 2 * PAGE;
            self.put(self.arguments[index], &[real.as_os_str().as_bytes(), b"\0"].concat())?;
        }
        Ok(path)
    }

    /// The absolute form of a path, with the links in its directory resolved where they can be.
    pub(super) fn absolute(&self, argument: PathArgument) -> Result<PathBuf> {
        let start = name_of(self.tracee.pid(), self.directory_of(argument) as i32).unwrap_or_default();
        let path: PathBuf = start.join(self.path_of(argument)?).components().collect();
        let resolved = || Some(self.tree.resolve(path.parent()?).ok()?.join(path.file_name()?));
        Ok(resolved().unwrap_or(path))
    }

    pub(super) fn open_file(&self, fd: u64) -> Result<Found> {
        let (pid, fd) = (self.tracee.pid(), fd as i32);
        let found = || Ok::<_, io::Error>(Found { name: name_of(pid, fd)?, metadata: fs::metadata(link_to(pid, fd))? });
        found().or_else(|_| refuse(Errno::EBADF))
    }

    /// Looks up the call's first path as the process itself would, without really opening it.
    pub(super) fn find(&mut self, follow: bool, empty_means_descriptor: bool) -> Result<Found> {
        let argument = path_arguments(self.number)[0];
        let (directory, path) = (self.directory_of(argument), self.first_path()?);
        let Some(index) = argument.path.filter(|_| !(empty_means_descriptor && path.as_os_str().is_empty())) else {
            return self.open_file(directory);
        };
        let flags = O_PATH | if follow { 0 } else { O_NOFOLLOW };
        let fd = self.remote(SYS_openat, &[directory, self.arguments[index], flags as u64])? as u64;
        let found = self.open_file(fd);
        self.tracee.must_call(SYS_close, &[fd])?;
        found.and_then(|found| if self.tree.fails_to_hide(&found.name) { refuse(Errno::ENOENT) } else { Ok(found) })
    }
}
