//! Decodes a system call that is about to be made, and finds the files that it operates on.

use super::signatures::{SyscallFamily, SyscallSignature};
use crate::globs::PathGlobs;
use libc::{AT_FDCWD, O_APPEND};
use linux::status::ProcStatus;
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use tracer::kernel::{fd_path, open_flags, proc_fd_link};

/// The kind of object that a system call operates on, which decides how the call can fail.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum IoBackingKind {
    /// A file, a directory or a name on a disk.
    Disk,
    /// A pipe or a Unix stream socket.
    Pipe,
    Tcp,
    /// A virtual file, such as those in `/proc` and `/dev`, another kind of socket, or no file at all.
    Other,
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
}

/// The state of a file before a write, with which the write can be undone as if it had never reached the disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct WriteUndoRecord {
    /// The length of the file before the write.
    length: u64,
    /// The position at which the write starts.
    offset: u64,
    /// The file's previous content at `offset`, up to 4 KiB of it.
    old: Vec<u8>,
}

fn medium_of_path(name: &Path) -> IoBackingKind {
    let is_stream = ["/dev/shm", "/dev/stdout", "/dev/stderr"].iter().any(|start| name.starts_with(start));
    let is_virtual = ["/proc", "/sys", "/dev"].iter().any(|start| name.starts_with(start)) && !is_stream;
    if name.is_absolute() && !is_virtual { IoBackingKind::Disk } else { IoBackingKind::Other }
}

fn medium_of_file(file: &Metadata, link: &Path, name: &Path) -> IoBackingKind {
    let protocol = file.file_type().is_socket().then(|| xattr::get_deref(link, "system.sockprotoname").ok()?);
    match protocol.flatten().as_deref() {
        _ if file.file_type().is_fifo() => IoBackingKind::Pipe,
        Some(b"UNIX-STREAM\0") => IoBackingKind::Pipe,
        Some(b"TCP\0" | b"TCPv6\0") => IoBackingKind::Tcp,
        _ => medium_of_path(name),
    }
}

impl DecodedSyscall {
    /// Decodes the call that a tracee is entering. A path or a descriptor that is invalid is left out, since the kernel
    /// will refuse it anyway.
    pub fn decode(tracee: &Tracee, signature: SyscallSignature) -> Self {
        let pid = tracee.pid();
        let arguments = tracee.registers.syscall_arguments();
        let flags = open_flags(signature.number, &arguments).unwrap_or(0);
        let mut request =
            Self { signature, arguments, paths: Vec::new(), medium: IoBackingKind::Other, flags, by_path: false };
        for (directory, path) in [("dirfd", "path"), ("new_dirfd", "new_path")] {
            let path = request.argument(path).and_then(|address| tracee.read_string(address).ok());
            if let Some(path) = path.filter(|path| !path.is_empty()) {
                let start =
                    fd_path(pid, request.argument(directory).map_or(AT_FDCWD, |fd| fd as i32)).unwrap_or_default();
                request.paths.push(start.join(OsString::from_vec(path)).components().collect());
            }
        }
        if let Some(name) = request.paths.first() {
            request.medium = medium_of_path(name);
            request.by_path = true;
        } else if let Some((fd, file)) = request.descriptor().zip(request.file_metadata(tracee)) {
            request.paths.extend(fd_path(pid, fd));
            request.medium = request
                .paths
                .first()
                .map_or(IoBackingKind::Other, |name| medium_of_file(&file, &proc_fd_link(pid, fd), name));
            request.flags = request.fdinfo_field(tracee, "flags", 8).unwrap_or(0) as i32;
        }
        request
    }

    pub fn family(&self) -> SyscallFamily {
        self.signature.family
    }

    /// Returns the value of the parameter that has this name in the call's signature.
    pub fn argument(&self, name: &str) -> Option<u64> {
        Some(self.arguments[self.signature.position(name)?])
    }

    fn descriptor(&self) -> Option<i32> {
        self.argument("fd").or(self.argument("dirfd")).map(|fd| fd as i32)
    }

    fn file_metadata(&self, tracee: &Tracee) -> Option<Metadata> {
        fs::metadata(proc_fd_link(tracee.pid(), self.descriptor().filter(|&fd| fd >= 0)?)).ok()
    }

    /// Reads a field of the descriptor's `fdinfo` file, which works even in a container that forbids `pidfd_getfd`.
    fn fdinfo_field(&self, tracee: &Tracee, field: &str, radix: u32) -> Option<u64> {
        ProcStatus::read(&format!("/proc/{}/fdinfo/{}", tracee.pid(), self.descriptor()?))
            .ok()?
            .number(field, radix)
            .ok()
    }

    /// Whether one of the call's files matches the patterns, or there are no patterns.
    pub fn matches_paths(&self, paths: &PathGlobs) -> bool {
        paths.is_empty() || self.paths.iter().any(|name| paths.matches(name))
    }

    /// Returns the identity of the file behind the call's descriptor, if that file is on a disk.
    pub fn file_id(&self, tracee: &Tracee) -> Option<FileId> {
        let found = self.file_metadata(tracee).filter(|_| self.medium == IoBackingKind::Disk)?;
        Some((found.dev(), found.ino()))
    }

    /// Saves what is needed to undo this call, which must be a write to a file on a disk.
    pub fn write_undo(&self, tracee: &Tracee) -> Option<WriteUndoRecord> {
        const MAX_SAVED_BYTES: u64 = 4096;
        let length = self.file_metadata(tracee)?.len();
        let offset = match self.argument("offset").filter(|&offset| offset != u64::MAX) {
            _ if self.flags & O_APPEND != 0 => length,
            Some(offset) => offset,
            None => self.fdinfo_field(tracee, "pos", 10)?,
        };
        let mut old = vec![0; length.saturating_sub(offset).min(MAX_SAVED_BYTES) as usize];
        if !old.is_empty() {
            File::open(proc_fd_link(tracee.pid(), self.descriptor()?)).ok()?.read_exact_at(&mut old, offset).ok()?;
        }
        Some(WriteUndoRecord { length, offset, old })
    }
}

impl WriteUndoRecord {
    /// Undoes the write in the file that the tracee has open as `fd`.
    pub fn apply(&self, tracee: &Tracee, fd: i32) -> std::io::Result<()> {
        let file = File::options().write(true).open(proc_fd_link(tracee.pid(), fd))?;
        let length = file.metadata()?.len().min(self.length);
        file.set_len(length)?;
        file.write_all_at(&self.old[..self.old.len().min(length.saturating_sub(self.offset) as usize)], self.offset)
    }
}
