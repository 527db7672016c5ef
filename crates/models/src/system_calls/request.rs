//! Decodes a system call that is about to be made, and finds the files that it operates on.

use super::signatures::{SyscallFamily, SyscallSignature};
use crate::globs::PathGlobs;
use libc::*;
use linux::process::Pid;
use linux::status::ProcStatus;
use linux::tracee::Tracee;
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::time::TimeVal;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use tracer::kernel::{fd_path, proc_fd_link, read_open_flags};

/// The results with which a system call reports an error.
pub const ERROR_RESULTS: std::ops::Range<i64> = -4095..0;

/// The kind of object that a system call operates on, which decides how the call can fail.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum IoBackingKind {
    /// A file, a directory or a name on a disk.
    Disk,
    Pipe,
    Tcp,
    /// A virtual file, such as those in `/proc` and `/dev`, another kind of socket, or no file at all.
    Other,
    UnixStream,
    /// A UDP socket, or a Unix socket that keeps the boundaries of messages.
    Datagram,
    /// A file in `/dev/shm`, which can run out of space but has no disk that could fail.
    SharedMemory,
}

/// The device and inode numbers of a file, which identify it even if it is renamed.
pub type FileId = (u64, u64);

/// A system call at its entry, with its arguments resolved to files.
pub struct DecodedSyscall {
    pub signature: SyscallSignature,
    pub arguments: [u64; 6],
    /// The files that the call operates on. A rename or a hard link has two.
    pub paths: Vec<PathBuf>,
    pub medium: IoBackingKind,
    /// The flags with which the file was opened, or is being opened.
    pub flags: i32,
    /// Whether the call names its file by a path.
    pub by_path: bool,
    /// Whether the call is on a socket with a time limit for sending or receiving.
    pub has_timeout: bool,
    /// For `msync`, the position in the mapped file at which the call starts.
    pub mapped_offset: Option<u64>,
}

/// Returns the path through which the tracer reaches a file that a sandboxed process calls `path`.
pub fn path_in_process(pid: Pid, path: &Path) -> PathBuf {
    Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").unwrap_or(path))
}

pub fn file_id(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

impl IoBackingKind {
    pub fn of_path(name: &Path) -> Self {
        let is_stream = ["/dev/stdout", "/dev/stderr"].iter().any(|start| name.starts_with(start));
        let is_virtual = ["/proc", "/sys", "/dev"].iter().any(|start| name.starts_with(start)) && !is_stream;
        match name {
            _ if name.starts_with("/dev/shm") => Self::SharedMemory,
            _ if name.is_absolute() && !is_virtual => Self::Disk,
            _ => Self::Other,
        }
    }

    fn of_file(file: &Metadata, link: &Path, name: &Path) -> Self {
        let protocol = file.file_type().is_socket().then(|| xattr::get_deref(link, "system.sockprotoname").ok()?);
        match protocol.flatten().as_deref() {
            _ if file.file_type().is_fifo() => Self::Pipe,
            Some(b"UNIX-STREAM\0") => Self::UnixStream,
            Some(b"TCP\0" | b"TCPv6\0") => Self::Tcp,
            Some(b"UDP\0" | b"UDPv6\0" | b"UNIX\0") => Self::Datagram,
            _ => Self::of_path(name),
        }
    }

    /// Whether the object is a file or a directory that stores data, on a disk or in memory.
    pub fn is_file(self) -> bool {
        matches!(self, Self::Disk | Self::SharedMemory)
    }

    pub fn is_socket(self) -> bool {
        matches!(self, Self::Tcp | Self::UnixStream | Self::Datagram)
    }
}

impl DecodedSyscall {
    /// Decodes the call that a tracee is entering. A path or a descriptor that is invalid is left out, since the kernel
    /// will refuse it anyway.
    pub fn decode(tracee: &Tracee, signature: SyscallSignature) -> Self {
        let pid = tracee.pid();
        let arguments = tracee.registers.syscall_arguments();
        let flags = read_open_flags(tracee, signature.number, &arguments).unwrap_or(0);
        let mut request = Self {
            signature,
            arguments,
            paths: Vec::new(),
            medium: IoBackingKind::Other,
            flags,
            by_path: false,
            has_timeout: false,
            mapped_offset: None,
        };
        for (directory, path) in [("dirfd", "path"), ("new_dirfd", "new_path")] {
            let path = request.argument(path).and_then(|address| tracee.read_string(address).ok());
            if let Some(path) = path.filter(|path| !path.is_empty()) {
                let start =
                    fd_path(pid, request.argument(directory).map_or(AT_FDCWD, |fd| fd as i32)).unwrap_or_default();
                request.paths.push(start.join(OsString::from_vec(path)).components().collect());
            }
        }
        if let Some(name) = request.paths.first() {
            request.medium = IoBackingKind::of_path(name);
            request.by_path = true;
        } else if let Some((fd, file)) = request.descriptor().zip(request.file_metadata(tracee)) {
            request.paths.extend(fd_path(pid, fd));
            request.medium = request
                .paths
                .first()
                .map_or(IoBackingKind::Other, |name| IoBackingKind::of_file(&file, &proc_fd_link(pid, fd), name));
            request.flags = request.fdinfo_field(tracee, "flags", 8).unwrap_or(0) as i32;
            request.has_timeout = request.medium.is_socket() && request.blocks() && request.socket_has_timeout(tracee);
        } else if request.signature.number == SYS_msync {
            request.resolve_mapping(tracee);
        }
        request
    }

    /// Finds the file that has a shared mapping at the call's address.
    fn resolve_mapping(&mut self, tracee: &Tracee) {
        let address = self.arguments[0];
        let mappings = linux::maps::read(tracee.pid()).unwrap_or_default();
        let mapping = mappings.iter().find(|mapping| mapping.shared && mapping.range.contains(&address));
        if let Some((mapping, path)) = mapping.and_then(|mapping| Some((mapping, tracer::objects::mapped_file(mapping)?)))
            // Anonymous shared memory and removed files have names in the list of mappings too.
            && path_in_process(tracee.pid(), &path).is_file()
        {
            self.medium = IoBackingKind::of_path(&path);
            self.mapped_offset = Some(mapping.offset + (address - mapping.range.start));
            self.paths.push(path);
        }
    }

    /// Whether the call's socket has a time limit for it. If the socket cannot be inspected, it is taken to have none.
    fn socket_has_timeout(&self, tracee: &Tracee) -> bool {
        let socket = self.descriptor().and_then(|fd| linux::process::duplicate_descriptor(tracee.pid(), fd).ok());
        let timeout = socket.and_then(|socket| match self.family() {
            SyscallFamily::Read | SyscallFamily::Accept => getsockopt(&socket, sockopt::ReceiveTimeout).ok(),
            _ => getsockopt(&socket, sockopt::SendTimeout).ok(),
        });
        timeout.is_some_and(|timeout| timeout != TimeVal::new(0, 0))
    }

    /// Whether the call is `preadv2` or `pwritev2`, with one of these `RWF_*` flags.
    pub fn has_transfer_flag(&self, flags: i32) -> bool {
        [SYS_preadv2, SYS_pwritev2].contains(&self.signature.number) && self.arguments[5] as i32 & flags != 0
    }

    /// Whether the call is of the `send` or the `recv` kind, with one of these `MSG_*` flags.
    pub fn has_message_flag(&self, flags: i32) -> bool {
        [SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg]
            .contains(&self.signature.number)
            && self.argument("flags").is_some_and(|given| given as i32 & flags != 0)
    }

    /// Whether the call waits until its descriptor is ready.
    pub fn blocks(&self) -> bool {
        let splices_at_once = self.signature.number == SYS_splice && self.arguments[5] as u32 & SPLICE_F_NONBLOCK != 0;
        self.flags & O_NONBLOCK == 0
            && !self.has_message_flag(MSG_DONTWAIT)
            && !self.has_transfer_flag(RWF_NOWAIT)
            && !splices_at_once
    }

    /// Whether a call of the `Open` family creates its file if there is none.
    pub fn creates_file(&self) -> bool {
        self.flags & O_CREAT != 0 || self.flags & O_TMPFILE == O_TMPFILE
    }

    /// Whether the call waits for data to reach the disk, and reports it if that fails.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub fn waits_for_write_back(&self) -> bool {
        match self.signature.number {
            SYS_fsync | SYS_fdatasync | SYS_syncfs => true,
            SYS_msync => self.arguments[2] as i32 & MS_SYNC != 0,
            SYS_sync_file_range => {
                self.arguments[3] as u32 & (SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WAIT_AFTER) != 0
            }
            _ => false,
        }
    }

    /// Returns the signal that the kernel sends to the calling thread when the call fails with `errno`, if any.
    pub fn signal_with(&self, errno: i32) -> Option<i32> {
        (errno == EPIPE && !self.has_message_flag(MSG_NOSIGNAL) && self.medium != IoBackingKind::Datagram)
            .then_some(SIGPIPE)
    }

    /// Whether a result means that the call did what it should. A non-blocking `connect` says so with `EINPROGRESS`.
    pub fn is_success(&self, result: i64) -> bool {
        !ERROR_RESULTS.contains(&result)
            || (self.family() == SyscallFamily::Connect && result == -i64::from(EINPROGRESS))
    }

    pub fn family(&self) -> SyscallFamily {
        self.signature.family
    }

    /// Returns the value of the parameter that has this name in the call's signature.
    pub fn argument(&self, name: &str) -> Option<u64> {
        Some(self.arguments[self.signature.position(name)?])
    }

    pub(super) fn descriptor(&self) -> Option<i32> {
        self.argument("fd").or(self.argument("dirfd")).map(|fd| fd as i32)
    }

    pub(super) fn file_metadata(&self, tracee: &Tracee) -> Option<Metadata> {
        fs::metadata(proc_fd_link(tracee.pid(), self.descriptor().filter(|&fd| fd >= 0)?)).ok()
    }

    /// Reads a field of the descriptor's `fdinfo` file, which works even in a container that forbids `pidfd_getfd`.
    pub(super) fn fdinfo_field(&self, tracee: &Tracee, field: &str, radix: u32) -> Option<u64> {
        ProcStatus::read(&format!("/proc/{}/fdinfo/{}", tracee.pid(), self.descriptor()?))
            .ok()?
            .number(field, radix)
            .ok()
    }

    /// Whether one of the call's files matches the patterns, or there are no patterns.
    pub fn matches_paths(&self, paths: &PathGlobs) -> bool {
        paths.is_empty() || self.paths.iter().any(|name| paths.matches(name))
    }

    /// Returns the identity of the file behind the call's descriptor or mapping, if that file is on a disk.
    pub fn file_id(&self, tracee: &Tracee) -> Option<FileId> {
        let found = match self.mapped_offset {
            _ if self.medium != IoBackingKind::Disk => None,
            Some(_) => fs::metadata(path_in_process(tracee.pid(), self.paths.first()?)).ok(),
            None => self.file_metadata(tracee),
        };
        found.as_ref().map(file_id)
    }
}
