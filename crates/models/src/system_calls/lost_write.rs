//! Takes back a write, as if its data had never reached the disk.

use super::request::{DecodedSyscall, path_in_process};
use libc::{O_APPEND, O_NOFOLLOW, RWF_APPEND, SYS_sendfile};
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use tracer::SerializableOsString;
use tracer::kernel::proc_fd_link;

/// The most bytes of a file's previous content that are saved for one write.
pub const MAX_SAVED_BYTES: u64 = 4096;

/// The state of a file before a write, with which the write can be undone as if it had never reached the disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct WriteUndoRecord {
    /// The length of the file before the write.
    length: u64,
    /// The position at which the write starts.
    offset: u64,
    /// The file's previous content at `offset`, up to [`MAX_SAVED_BYTES`] of it.
    old: Vec<u8>,
    /// The path of the file, if the call that reports the loss has no descriptor for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    path: Option<SerializableOsString>,
}

impl WriteUndoRecord {
    /// Saves what is needed to undo the call that a tracee is entering, which must be a write to a file on a disk.
    pub fn before_write(request: &DecodedSyscall, tracee: &Tracee) -> Option<Self> {
        let length = request.file_metadata(tracee)?.len();
        // The offset that `sendfile` points to is that of its source.
        let offset_at = request.argument("offset_at").filter(|_| request.signature.number != SYS_sendfile);
        let pointed_offset = offset_at.and_then(|address| Some(tracee.read_words::<1>(address).ok()?[0]));
        let offset = match request.argument("offset").filter(|&offset| offset != u64::MAX).or(pointed_offset) {
            _ if request.flags & O_APPEND != 0 || request.has_transfer_flag(RWF_APPEND) => length,
            Some(offset) => offset,
            None => request.fdinfo_field(tracee, "pos", 10)?,
        };
        let mut old = vec![0; length.saturating_sub(offset).min(MAX_SAVED_BYTES) as usize];
        if !old.is_empty() {
            File::open(proc_fd_link(tracee.pid(), request.descriptor()?)).ok()?.read_exact_at(&mut old, offset).ok()?;
        }
        Some(Self { length, offset, old, path: None })
    }

    /// Creates the record of stores through a mapping, which replaced the bytes `old` at `offset`.
    pub fn for_stores(offset: u64, old: &[u8]) -> Self {
        Self { length: u64::MAX, offset, old: old.into(), path: None }
    }

    /// Makes the record find its file by a path, and not by the descriptor of the call that reports the loss.
    pub fn at_path(self, path: &Path) -> Self {
        Self { path: Some(SerializableOsString::new(path)), ..self }
    }

    /// Whether the file is found by its path, and so need not be open.
    pub fn has_path(&self) -> bool {
        self.path.is_some()
    }

    /// Whether the write starts within a range of the file.
    pub fn starts_in(&self, range: &Range<u64>) -> bool {
        range.contains(&self.offset)
    }

    /// Undoes the write. Unless the record has a path, its file is the one that the tracee has open as `fd`.
    pub fn apply(&self, tracee: &Tracee, fd: i32) -> io::Result<()> {
        let mut options = File::options();
        options.write(true);
        let file = match &self.path {
            Some(path) => match options.custom_flags(O_NOFOLLOW).open(path_in_process(tracee.pid(), path.path())) {
                // An earlier fault of the same run has kept the file from being there, so the data is gone already.
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                opened => opened?,
            },
            None => options.open(proc_fd_link(tracee.pid(), fd))?,
        };
        let length = file.metadata()?.len().min(self.length);
        file.set_len(length)?;
        file.write_all_at(&self.old[..self.old.len().min(length.saturating_sub(self.offset) as usize)], self.offset)
    }
}
