//! Decodes the system calls that change files or make them durable.

use libc::*;
use linux::tracee::Tracee;
use sandbox::OverlayTree;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use tracer::kernel::{fd_path, read_open_flags};

/// The calls that [`FileRequest::decode`] knows, with their names.
#[rustfmt::skip]
pub const FILE_CALLS: [(i64, &str); 42] = [
    (SYS_open, "open"), (SYS_openat, "openat"), (SYS_openat2, "openat2"), (SYS_creat, "creat"),
    (SYS_write, "write"), (SYS_writev, "writev"), (SYS_pwrite64, "pwrite64"), (SYS_pwritev, "pwritev"),
    (SYS_pwritev2, "pwritev2"), (SYS_sendfile, "sendfile"), (SYS_splice, "splice"),
    (SYS_copy_file_range, "copy_file_range"),
    (SYS_truncate, "truncate"), (SYS_ftruncate, "ftruncate"), (SYS_fallocate, "fallocate"),
    (SYS_mkdir, "mkdir"), (SYS_mkdirat, "mkdirat"), (SYS_mknod, "mknod"), (SYS_mknodat, "mknodat"),
    (SYS_symlink, "symlink"), (SYS_symlinkat, "symlinkat"), (SYS_link, "link"), (SYS_linkat, "linkat"),
    (SYS_unlink, "unlink"), (SYS_unlinkat, "unlinkat"), (SYS_rmdir, "rmdir"),
    (SYS_rename, "rename"), (SYS_renameat, "renameat"), (SYS_renameat2, "renameat2"),
    (SYS_chmod, "chmod"), (SYS_fchmod, "fchmod"), (SYS_fchmodat, "fchmodat"), (SYS_fchmodat2, "fchmodat2"),
    (SYS_setxattr, "setxattr"), (SYS_lsetxattr, "lsetxattr"), (SYS_fsetxattr, "fsetxattr"),
    (SYS_fsync, "fsync"), (SYS_fdatasync, "fdatasync"), (SYS_sync_file_range, "sync_file_range"),
    (SYS_sync, "sync"), (SYS_syncfs, "syncfs"), (SYS_msync, "msync"),
];

const ACCESS_LIST_ATTRIBUTE: &str = "system.posix_acl_access";

/// The way in which a call names a file that exists.
pub enum FileReference {
    Descriptor(i32),
    /// An absolute path with no symbolic link before its last component.
    Path(PathBuf),
}

/// How much of a file a call makes durable.
#[derive(Clone, Copy)]
pub enum FileSyncKind {
    DataAndMetadata,
    Data,
    /// The call starts writing, and promises nothing.
    Writeback,
}

/// What a system call is about to do to files. Paths are absolute, with no symbolic link before their last component.
pub enum FileRequest {
    Open {
        flags: i32,
    },
    /// A write at `offset`, or else at the descriptor's position. `flags` are the `RWF_*` flags.
    Write {
        fd: i32,
        offset: Option<u64>,
        flags: i32,
    },
    Truncate {
        file: FileReference,
        size: u64,
    },
    Allocate {
        fd: i32,
        mode: i32,
        offset: u64,
        length: u64,
    },
    /// The making of a directory, a symbolic link or a node.
    Make {
        path: PathBuf,
    },
    Link {
        file: FileReference,
        path: PathBuf,
    },
    Remove {
        path: PathBuf,
    },
    Rename {
        from: PathBuf,
        to: PathBuf,
        exchanges: bool,
    },
    /// A change of permissions, by `chmod` or by an access control list.
    SetMode {
        file: FileReference,
    },
    Sync {
        fd: i32,
        kind: FileSyncKind,
    },
    SyncEverything,
    SyncMapping {
        address: u64,
        length: u64,
    },
}

/// Reads the paths of the call that a thread is entering, as that thread would resolve them.
struct PathArgumentReader<'a> {
    tracee: &'a Tracee,
    tree: &'a OverlayTree,
}

impl PathArgumentReader<'_> {
    fn text(&self, address: u64) -> Option<PathBuf> {
        Some(OsString::from_vec(self.tracee.read_string(address).ok()?).into())
    }

    fn absolute(&self, directory: u64, path: &Path) -> Option<PathBuf> {
        let start =
            if path.is_absolute() { PathBuf::new() } else { fd_path(self.tracee.pid(), directory as i32).ok()? };
        Some(start.join(path).components().collect())
    }

    /// Resolves all but the last component of a path.
    fn entry(&self, directory: u64, address: u64) -> Option<PathBuf> {
        let path = self.absolute(directory, &self.text(address)?)?;
        Some(self.resolve(path.parent()?)?.join(path.file_name()?))
    }

    /// Resolves a whole path. A path through a descriptor's link in `/proc` means something only to its own process.
    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        match through_descriptor(path) {
            Some((fd, rest)) => self.tree.resolve(&fd_path(self.tracee.pid(), fd).ok()?.join(rest)).ok(),
            None => self.tree.resolve(path).ok(),
        }
    }

    /// Resolves the file of a call that has the flag `AT_EMPTY_PATH`, or could have it.
    fn file(&self, directory: u64, address: u64, follows_links: bool) -> Option<FileReference> {
        let path = self.text(address)?;
        match through_descriptor(&path) {
            _ if path.as_os_str().is_empty() => Some(FileReference::Descriptor(directory as i32)),
            _ if !follows_links => self.entry(directory, address).map(FileReference::Path),
            Some((fd, rest)) if rest.as_os_str().is_empty() => Some(FileReference::Descriptor(fd)),
            _ => self.resolve(&self.absolute(directory, &path)?).map(FileReference::Path),
        }
    }
}

/// Splits a path such as `/proc/self/fd/3/name` into the descriptor and what follows it.
fn through_descriptor(path: &Path) -> Option<(i32, &Path)> {
    let starts = ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"];
    let mut rest = starts.iter().find_map(|start| path.strip_prefix(start).ok())?.components();
    Some((rest.next()?.as_os_str().to_str()?.parse().ok()?, rest.as_path()))
}

impl FileRequest {
    /// Decodes the call that a thread is entering. Returns `None` if it has no bearing on files, or is bound to fail.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub fn decode(tracee: &Tracee, tree: &OverlayTree) -> Option<Self> {
        const CWD: u64 = AT_FDCWD as u64;
        let (number, arguments) = (tracee.registers.syscall_number(), tracee.registers.syscall_arguments());
        let [first, second, third, fourth, fifth, sixth] = arguments;
        let paths = PathArgumentReader { tracee, tree };
        let fd = first as i32;
        let has_flag = |flags: u64, flag: i32| flags as i32 & flag != 0;
        Some(match number {
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat => {
                Self::Open { flags: read_open_flags(tracee, number, &arguments)? }
            }
            SYS_write | SYS_writev | SYS_sendfile => Self::Write { fd, offset: None, flags: 0 },
            SYS_pwrite64 | SYS_pwritev => Self::Write { fd, offset: Some(fourth), flags: 0 },
            SYS_pwritev2 => Self::Write { fd, offset: (fourth != u64::MAX).then_some(fourth), flags: sixth as i32 },
            SYS_splice | SYS_copy_file_range => {
                let offset = if fourth == 0 { None } else { Some(tracee.read_words::<1>(fourth).ok()?[0]) };
                Self::Write { fd: third as i32, offset, flags: 0 }
            }
            SYS_truncate => Self::Truncate { file: paths.file(CWD, first, true)?, size: second },
            SYS_ftruncate => Self::Truncate { file: FileReference::Descriptor(fd), size: second },
            SYS_fallocate => Self::Allocate { fd, mode: second as i32, offset: third, length: fourth },
            SYS_mkdir | SYS_mknod => Self::Make { path: paths.entry(CWD, first)? },
            SYS_mkdirat | SYS_mknodat => Self::Make { path: paths.entry(first, second)? },
            SYS_symlink => Self::Make { path: paths.entry(CWD, second)? },
            SYS_symlinkat => Self::Make { path: paths.entry(second, third)? },
            SYS_link => Self::Link { file: paths.file(CWD, first, false)?, path: paths.entry(CWD, second)? },
            SYS_linkat => Self::Link {
                file: paths.file(first, second, has_flag(fifth, AT_SYMLINK_FOLLOW))?,
                path: paths.entry(third, fourth)?,
            },
            SYS_unlink | SYS_rmdir => Self::Remove { path: paths.entry(CWD, first)? },
            SYS_unlinkat => Self::Remove { path: paths.entry(first, second)? },
            SYS_rename => {
                Self::Rename { from: paths.entry(CWD, first)?, to: paths.entry(CWD, second)?, exchanges: false }
            }
            SYS_renameat | SYS_renameat2 => Self::Rename {
                from: paths.entry(first, second)?,
                to: paths.entry(third, fourth)?,
                exchanges: number == SYS_renameat2 && has_flag(fifth, RENAME_EXCHANGE as i32),
            },
            SYS_setxattr | SYS_lsetxattr | SYS_fsetxattr if paths.text(second)? != Path::new(ACCESS_LIST_ATTRIBUTE) => {
                return None;
            }
            SYS_chmod | SYS_setxattr | SYS_lsetxattr => Self::SetMode { file: paths.file(CWD, first, true)? },
            SYS_fchmod | SYS_fsetxattr => Self::SetMode { file: FileReference::Descriptor(fd) },
            SYS_fchmodat | SYS_fchmodat2 => Self::SetMode { file: paths.file(first, second, true)? },
            SYS_fsync => Self::Sync { fd, kind: FileSyncKind::DataAndMetadata },
            SYS_fdatasync => Self::Sync { fd, kind: FileSyncKind::Data },
            SYS_sync_file_range => Self::Sync { fd, kind: FileSyncKind::Writeback },
            SYS_sync | SYS_syncfs => Self::SyncEverything,
            // On Linux, `msync` without this flag does nothing.
            SYS_msync if has_flag(third, MS_SYNC) => Self::SyncMapping { address: first, length: second },
            _ => return None,
        })
    }

    /// The descriptor through which the call changes or syncs a file.
    pub fn descriptor(&self) -> Option<i32> {
        match *self {
            Self::Write { fd, .. }
            | Self::Allocate { fd, .. }
            | Self::Sync { fd, .. }
            | Self::Truncate { file: FileReference::Descriptor(fd), .. } => Some(fd),
            _ => None,
        }
    }
}
