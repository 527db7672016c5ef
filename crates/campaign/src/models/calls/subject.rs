//! A system call that is about to be made, and the file that it is about.

use super::signatures::{Family, Signature};
use crate::globs::Globs;
use crate::kernel::{link_to, name_of, open_flags};
use libc::{AT_FDCWD, O_APPEND};
use linux::status::Status;
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Medium {
    /// A file, a directory or a name on a disk.
    Disk,
    /// A pipe, or a local socket that is like one.
    Pipe,
    Tcp,
    /// What the kernel makes up, such as `/proc` and `/dev/null`, or no file at all.
    Other,
}

pub struct Request {
    pub signature: Signature,
    pub arguments: [u64; 6],
    /// Two for a rename or a link.
    pub names: Vec<PathBuf>,
    pub medium: Medium,
    /// Those that the file is, or is being, opened with.
    pub flags: i32,
    /// Whether the call names its file by a path.
    pub by_path: bool,
}

/// How to take a write back: what a disk holds that never got it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Loss {
    length: u64,
    offset: u64,
    /// The start of what it wrote over.
    old: Vec<u8>,
}

fn medium_at(name: &Path) -> Medium {
    let is_stream = ["/dev/shm", "/dev/stdout", "/dev/stderr"].iter().any(|start| name.starts_with(start));
    let is_made_up = ["/proc", "/sys", "/dev"].iter().any(|start| name.starts_with(start)) && !is_stream;
    if name.is_absolute() && !is_made_up { Medium::Disk } else { Medium::Other }
}

fn medium_of(file: &Metadata, link: &Path, name: &Path) -> Medium {
    let protocol = file.file_type().is_socket().then(|| xattr::get_deref(link, "system.sockprotoname").ok()?);
    match protocol.flatten().as_deref() {
        _ if file.file_type().is_fifo() => Medium::Pipe,
        Some(b"UNIX-STREAM\0") => Medium::Pipe,
        Some(b"TCP\0" | b"TCPv6\0") => Medium::Tcp,
        _ => medium_at(name),
    }
}

impl Request {
    pub fn of(tracee: &Tracee, signature: Signature) -> Self {
        let (pid, arguments) = (tracee.pid(), tracee.registers.call_arguments());
        let flags = open_flags(signature.number, &arguments).unwrap_or(0);
        let mut request =
            Self { signature, arguments, names: Vec::new(), medium: Medium::Other, flags, by_path: false };
        for (directory, path) in [("dirfd", "path"), ("new_dirfd", "new_path")] {
            let path = request.argument(path).and_then(|address| tracee.read_string(address).ok());
            if let Some(path) = path.filter(|path| !path.is_empty()) {
                let start =
                    name_of(pid, request.argument(directory).map_or(AT_FDCWD, |fd| fd as i32)).unwrap_or_default();
                request.names.push(start.join(OsString::from_vec(path)).components().collect());
            }
        }
        if let Some(name) = request.names.first() {
            (request.medium, request.by_path) = (medium_at(name), true);
        } else if let Some((fd, file)) = request.descriptor().zip(request.file(tracee)) {
            request.names.extend(name_of(pid, fd));
            request.medium =
                request.names.first().map_or(Medium::Other, |name| medium_of(&file, &link_to(pid, fd), name));
            request.flags = request.state(tracee, "flags", 8).unwrap_or(0) as i32;
        }
        request
    }

    pub fn family(&self) -> Family {
        self.signature.family
    }

    pub fn argument(&self, name: &str) -> Option<u64> {
        Some(self.arguments[self.signature.position(name)?])
    }

    fn descriptor(&self) -> Option<i32> {
        self.argument("fd").or(self.argument("dirfd")).map(|fd| fd as i32)
    }

    fn file(&self, tracee: &Tracee) -> Option<Metadata> {
        fs::metadata(link_to(tracee.pid(), self.descriptor().filter(|&fd| fd >= 0)?)).ok()
    }

    /// Of the open file. `/proc` tells it even in a container that forbids borrowing the descriptor.
    fn state(&self, tracee: &Tracee, field: &str, radix: u32) -> Option<u64> {
        Status::read(&format!("/proc/{}/fdinfo/{}", tracee.pid(), self.descriptor()?)).ok()?.number(field, radix).ok()
    }

    pub fn is_among(&self, paths: &Globs) -> bool {
        paths.is_empty() || self.names.iter().any(|name| paths.matches(name))
    }

    /// What tells its file from all others, whatever it is renamed to.
    pub fn identity(&self, tracee: &Tracee) -> Option<(u64, u64)> {
        let found = self.file(tracee).filter(|_| self.medium == Medium::Disk)?;
        Some((found.dev(), found.ino()))
    }

    /// For a write to a disk.
    pub fn loss(&self, tracee: &Tracee) -> Option<Loss> {
        const KEPT: u64 = 4096;
        let length = self.file(tracee)?.len();
        let offset = match self.argument("offset").filter(|&offset| offset != u64::MAX) {
            _ if self.flags & O_APPEND != 0 => length,
            Some(offset) => offset,
            None => self.state(tracee, "pos", 10)?,
        };
        let mut old = vec![0; length.saturating_sub(offset).min(KEPT) as usize];
        if !old.is_empty() {
            File::open(link_to(tracee.pid(), self.descriptor()?)).ok()?.read_exact_at(&mut old, offset).ok()?;
        }
        Some(Loss { length, offset, old })
    }
}

impl Loss {
    pub fn apply(&self, tracee: &Tracee, fd: i32) -> std::io::Result<()> {
        let file = File::options().write(true).open(link_to(tracee.pid(), fd))?;
        let length = file.metadata()?.len().min(self.length);
        file.set_len(length)?;
        file.write_all_at(&self.old[..self.old.len().min(length.saturating_sub(self.offset) as usize)], self.offset)
    }
}
