//! Lists the open descriptors of a run's processes, and opens their files again for a fork.

use super::UnforkableError;
use super::files::{SandboxedRunFiles, copy_to_memfd};
use super::kernel_objects::{self, SocketPairCopier};
use crate::kernel::{ChannelTable, fd_path, proc_fd_link};
use anyhow::{Result, ensure};
use libc::*;
use linux::memory::{is_sealed, proc_fd_path};
use linux::process::{self, Pid};
use linux::status::ProcStatus;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// An open file descriptor of a traced process, with what is needed to open its file again in the same way.
pub(super) struct OpenDescriptor {
    pub pid: Pid,
    pub number: i32,
    pub flags: i32,
    pub name: PathBuf,
    pub metadata: Metadata,
    /// The content of the descriptor's file in `/proc/PID/fdinfo`.
    pub info: ProcStatus,
    /// Whether the file is in memory or was removed, so that no path in a tree leads to it.
    unlinked: bool,
}

fn file_id(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

pub(super) fn list_descriptors(pid: Pid) -> Result<Vec<OpenDescriptor>> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let number = entry?.file_name().to_string_lossy().parse()?;
        let link = proc_fd_link(pid, number);
        let info = ProcStatus::read(&format!("/proc/{pid}/fdinfo/{number}"))?;
        Ok(OpenDescriptor {
            pid,
            number,
            flags: info.number("flags", 8)? as i32,
            name: fd_path(pid, number)?,
            unlinked: fs::read_link(&link)?.as_os_str().as_bytes().ends_with(b" (deleted)"),
            metadata: fs::metadata(&link)?,
            info,
        })
    };
    fs::read_dir(format!("/proc/{pid}/fd"))?.map(describe).collect()
}

impl OpenDescriptor {
    pub fn can_modify_tree(&self) -> bool {
        self.flags & O_ACCMODE != O_RDONLY && self.metadata.is_file() && !self.unlinked && self.name.is_absolute()
    }

    /// Whether the descriptor is of a pipe, a socket or another object that is in no file system.
    pub fn is_kernel_object(&self) -> bool {
        !self.unlinked && !self.name.is_absolute()
    }

    /// Returns a descriptor in the tracer for the same open file.
    pub fn duplicate(&self) -> io::Result<File> {
        process::duplicate_descriptor(self.pid, self.number).map(File::from)
    }

    fn is_duplicate_of(&self, other: &Self) -> io::Result<bool> {
        Ok(file_id(&self.metadata) == file_id(&other.metadata)
            && self.name == other.name
            && process::same_open_file((self.pid, self.number), (other.pid, other.number))?)
    }

    /// Opens `path` with this descriptor's flags and at its position.
    fn reopen(&self, path: &Path) -> Result<File> {
        let access = self.flags & O_ACCMODE;
        let other_flags = self.flags & !(O_ACCMODE | O_NOFOLLOW | O_TMPFILE);
        let mut file =
            File::options().read(access != O_WRONLY).write(access != O_RDONLY).custom_flags(other_flags).open(path)?;
        if let position @ 1.. = self.info.number("pos", 10)? {
            file.seek(SeekFrom::Start(position))?;
        }
        Ok(file)
    }

    /// Creates a copy of a pipe, or of a file that has no path.
    fn copy_backing_file(&self) -> Result<File> {
        let link = proc_fd_link(self.pid, self.number);
        if self.metadata.file_type().is_fifo() {
            return kernel_objects::copy_pipe(&File::options().read(true).custom_flags(O_NONBLOCK).open(link)?);
        }
        let old = File::open(link)?;
        // The program might still seal an in-memory file of its own, or link one that it created with `O_TMPFILE`.
        ensure!(
            self.name.is_absolute() && self.flags & O_TMPFILE != O_TMPFILE && self.metadata.is_file(),
            UnforkableError
        );
        if is_sealed(&old) { Ok(old) } else { copy_to_memfd(&self.name.to_string_lossy(), &old) }
    }
}

/// The open files that replace those of a forked run.
pub(super) struct DescriptorCopies {
    pub files: Vec<File>,
    /// For each descriptor, the index of the file that replaces it.
    pub sources: Vec<usize>,
}

impl DescriptorCopies {
    /// Opens the files of these descriptors, which are of the run with the files `old`, again within `new`. Duplicates
    /// stay duplicates, also across processes.
    pub fn new(
        descriptors: &[OpenDescriptor],
        [old, new]: [&SandboxedRunFiles; 2],
        channels: &mut ChannelTable,
    ) -> Result<Self> {
        let mut backing_files = FxHashMap::default();
        for (old, new) in [(&old.stdout, &new.stdout), (&old.stderr, &new.stderr)] {
            backing_files.insert(file_id(&old.metadata()?), new.try_clone()?);
        }
        let mut sockets = SocketPairCopier::default();
        let mut copies = Self { files: Vec::new(), sources: Vec::new() };
        let mut originals: Vec<&OpenDescriptor> = Vec::new();
        for descriptor in descriptors {
            let mut duplicate = None;
            for (index, original) in originals.iter().enumerate() {
                if duplicate.is_none() && descriptor.is_duplicate_of(original)? {
                    duplicate = Some(index);
                }
            }
            copies.sources.push(duplicate.unwrap_or(originals.len()));
            if duplicate.is_some() {
                continue;
            }
            let OpenDescriptor { name, metadata, unlinked, .. } = descriptor;
            let kind = metadata.file_type();
            let copy = if *unlinked || (kind.is_fifo() && !name.is_absolute()) {
                descriptor.reopen(&match backing_files.entry(file_id(metadata)) {
                    Entry::Occupied(copy) => proc_fd_path(copy.get()),
                    Entry::Vacant(slot) => proc_fd_path(slot.insert(descriptor.copy_backing_file()?)),
                })?
            } else if descriptor.is_kernel_object() {
                let copy = match kind.is_socket() {
                    true => sockets.copy(descriptor, descriptors, channels)?,
                    false => kernel_objects::copy_event_source(descriptor)?,
                };
                fcntl(&copy, FcntlArg::F_SETFL(OFlag::from_bits_retain(descriptor.flags)))?;
                copy
            } else {
                ensure!(!name.starts_with("/proc") && !kind.is_fifo() && !kind.is_symlink(), UnforkableError);
                descriptor.reopen(&new.tree.outer_path(name))?
            };
            if descriptor.is_kernel_object() && (kind.is_fifo() || kind.is_socket()) {
                channels.replace(metadata.ino(), copy.metadata()?.ino());
            }
            originals.push(descriptor);
            copies.files.push(copy);
        }
        Ok(copies)
    }
}
