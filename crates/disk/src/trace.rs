//! The record of what one run did to its files, in terms of inodes and directory entries.

use crate::spool::SpoolRange;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

/// The greatest size of a file on Linux.
const MAX_FILE_SIZE: u64 = i64::MAX as u64;

/// An inode of a [`DiskTrace`]: a file, a directory or a symbolic link, apart from its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId(pub u32);

impl FileId {
    /// The top directory, which every trace has.
    pub const ROOT: Self = Self(0);

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EntryName {
    pub directory: FileId,
    pub name: OsString,
}

/// The type of an inode.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum FileKind {
    Regular,
    Directory,
    /// A symbolic link; holds its target.
    Symlink(PathBuf),
}

/// What a call asks to have on the disk before it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SyncScope {
    /// `fsync` of a file or a directory.
    File(FileId),
    /// `fdatasync`.
    Data(FileId),
    /// `msync` with `MS_SYNC`, or the end of a write with `O_SYNC` or `O_DSYNC`.
    Range { file: FileId, offset: u64, length: u64 },
    /// `sync_file_range`, or `msync` with `MS_ASYNC`. These flush neither metadata nor the disk's cache, and so promise
    /// nothing.
    Writeback(FileId),
    /// `sync` or `syncfs`.
    Everything,
}

/// The effect of a call that succeeded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskOperation {
    /// A file, directory or symbolic link is made. A file that is opened with `O_TMPFILE` has no entry.
    Create {
        file: FileId,
        entry: Option<EntryName>,
    },
    Link {
        file: FileId,
        entry: EntryName,
    },
    /// `unlink` or `rmdir`.
    Remove {
        entry: EntryName,
    },
    Rename {
        from: EntryName,
        to: EntryName,
    },
    /// `renameat2` with `RENAME_EXCHANGE`.
    Exchange {
        first: EntryName,
        second: EntryName,
    },
    SetMode {
        file: FileId,
        mode: u32,
    },
    /// Bytes are written, by a call or through a shared mapping.
    Write {
        file: FileId,
        offset: u64,
        data: SpoolRange,
    },
    /// `truncate`, or `open` with `O_TRUNC`.
    Truncate {
        file: FileId,
        size: u64,
    },
    /// `fallocate`. It `zeroes` the range if it is given `FALLOC_FL_PUNCH_HOLE` or `FALLOC_FL_ZERO_RANGE`.
    Allocate {
        file: FileId,
        offset: u64,
        length: u64,
        keeps_size: bool,
        zeroes: bool,
    },
    Sync(SyncScope),
    /// The outside world learns of the run's progress, from its output or its exit.
    Print,
}

/// The reason why an operation does not fit the trace so far.
#[derive(Debug, PartialEq)]
pub enum TraceError {
    UnknownFile(FileId),
    NotADirectory(FileId),
    NotARegularFile(FileId),
    MissingEntry(EntryName),
    ExistingEntry(EntryName),
    TooLarge(FileId),
}

impl fmt::Display for TraceError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::UnknownFile(file) => write!(formatter, "file {} is not in the trace", file.0),
            Self::NotADirectory(file) => write!(formatter, "file {} is not a directory", file.0),
            Self::NotARegularFile(file) => write!(formatter, "file {} is not a regular file", file.0),
            Self::MissingEntry(entry) => write!(formatter, "{} does not exist", entry.name.display()),
            Self::ExistingEntry(entry) => write!(formatter, "{} exists already", entry.name.display()),
            Self::TooLarge(file) => write!(formatter, "file {} is larger than Linux allows", file.0),
        }
    }
}

impl std::error::Error for TraceError {}

/// An inode as it was when it entered the trace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TracedFile {
    pub kind: FileKind,
    pub mode: u32,
    pub content: SpoolRange,
}

/// The part of a trace from which the rest follows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TraceRecord {
    pub files: Vec<TracedFile>,
    /// The names from before the run.
    pub existing_entries: Vec<(EntryName, FileId)>,
    pub operations: Vec<DiskOperation>,
}

/// The files that a run found, all of which count as synced, and the operations that it made, in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "TraceRecord", try_from = "TraceRecord")]
pub struct DiskTrace {
    pub(crate) record: TraceRecord,
    /// The names after the last operation.
    entries: BTreeMap<EntryName, FileId>,
    /// The size of each file after the last operation.
    sizes: Vec<u64>,
}

impl Default for DiskTrace {
    fn default() -> Self {
        Self::new()
    }
}

impl DiskTrace {
    /// Makes a trace that has only the empty directory [`FileId::ROOT`].
    pub fn new() -> Self {
        let root = TracedFile { kind: FileKind::Directory, mode: 0o755, content: SpoolRange::default() };
        let record = TraceRecord { files: vec![root], existing_entries: Vec::new(), operations: Vec::new() };
        Self { record, entries: BTreeMap::new(), sizes: vec![0] }
    }

    /// Adds an empty inode without a name.
    pub fn new_file(&mut self, kind: FileKind, mode: u32) -> FileId {
        self.record.files.push(TracedFile { kind, mode, content: SpoolRange::default() });
        self.sizes.push(0);
        FileId(self.sizes.len() as u32 - 1)
    }

    /// Declares a name from before the run, at any time before the first operation on that name.
    pub fn add_existing(&mut self, entry: EntryName, file: FileId) {
        self.entries.insert(entry.clone(), file);
        self.record.existing_entries.push((entry, file));
    }

    /// Declares a file's bytes from before the run, at any time before the first change to them.
    pub fn set_existing_content(&mut self, file: FileId, data: SpoolRange) {
        self.record.files[file.index()].content = data;
        self.sizes[file.index()] = data.length;
    }

    /// Appends an operation, and returns its index. An error leaves the trace as it was.
    pub fn push(&mut self, operation: DiskOperation) -> Result<usize, TraceError> {
        self.apply(&operation)?;
        self.record.operations.push(operation);
        Ok(self.record.operations.len() - 1)
    }

    /// Returns the file that a name has after the last operation.
    pub fn lookup(&self, entry: &EntryName) -> Option<FileId> {
        self.entries.get(entry).copied()
    }

    /// Returns a file's size after the last operation.
    pub fn size(&self, file: FileId) -> u64 {
        self.sizes[file.index()]
    }

    pub fn kind(&self, file: FileId) -> &FileKind {
        &self.record.files[file.index()].kind
    }

    pub fn operations(&self) -> &[DiskOperation] {
        &self.record.operations
    }

    fn apply(&mut self, operation: &DiskOperation) -> Result<(), TraceError> {
        match *operation {
            DiskOperation::Create { file, entry: Some(ref entry) } | DiskOperation::Link { file, ref entry } => {
                self.known_kind(file)?;
                self.require_directory(entry.directory)?;
                if self.entries.contains_key(entry) {
                    return Err(TraceError::ExistingEntry(entry.clone()));
                }
                self.entries.insert(entry.clone(), file);
            }
            DiskOperation::Remove { ref entry } => {
                self.named_file(entry)?;
                self.entries.remove(entry);
            }
            DiskOperation::Rename { ref from, ref to } => {
                let file = self.named_file(from)?;
                self.require_directory(to.directory)?;
                // A rename between two names of one file does nothing.
                if self.entries.insert(to.clone(), file) != Some(file) {
                    self.entries.remove(from);
                }
            }
            DiskOperation::Exchange { ref first, ref second } => {
                let (first_file, second_file) = (self.named_file(first)?, self.named_file(second)?);
                self.entries.extend([(first.clone(), second_file), (second.clone(), first_file)]);
            }
            DiskOperation::Write { file, offset, data } => {
                self.resize(file, offset.saturating_add(data.length), |old, end| match data.length {
                    0 => old,
                    _ => old.max(end),
                })?
            }
            DiskOperation::Truncate { file, size } => self.resize(file, size, |_, end| end)?,
            DiskOperation::Allocate { file, offset, length, keeps_size, .. } => self.resize(
                file,
                offset.saturating_add(length),
                |old, end| if keeps_size { old } else { old.max(end) },
            )?,
            DiskOperation::Create { file, entry: None }
            | DiskOperation::SetMode { file, .. }
            | DiskOperation::Sync(
                SyncScope::File(file)
                | SyncScope::Data(file)
                | SyncScope::Range { file, .. }
                | SyncScope::Writeback(file),
            ) => {
                self.known_kind(file)?;
            }
            DiskOperation::Sync(SyncScope::Everything) | DiskOperation::Print => {}
        }
        Ok(())
    }

    /// Sets a file's size for an operation that reaches up to `end`. `new_size` is given the old size and `end`.
    fn resize(&mut self, file: FileId, end: u64, new_size: impl Fn(u64, u64) -> u64) -> Result<(), TraceError> {
        if *self.known_kind(file)? != FileKind::Regular {
            return Err(TraceError::NotARegularFile(file));
        }
        if end > MAX_FILE_SIZE {
            return Err(TraceError::TooLarge(file));
        }
        self.sizes[file.index()] = new_size(self.size(file), end);
        Ok(())
    }

    fn known_kind(&self, file: FileId) -> Result<&FileKind, TraceError> {
        self.record.files.get(file.index()).map(|traced| &traced.kind).ok_or(TraceError::UnknownFile(file))
    }

    fn require_directory(&self, file: FileId) -> Result<(), TraceError> {
        if *self.known_kind(file)? == FileKind::Directory { Ok(()) } else { Err(TraceError::NotADirectory(file)) }
    }

    fn named_file(&self, entry: &EntryName) -> Result<FileId, TraceError> {
        self.lookup(entry).ok_or_else(|| TraceError::MissingEntry(entry.clone()))
    }
}

impl From<DiskTrace> for TraceRecord {
    fn from(trace: DiskTrace) -> Self {
        trace.record
    }
}

impl TryFrom<TraceRecord> for DiskTrace {
    type Error = TraceError;

    fn try_from(TraceRecord { files, existing_entries, operations }: TraceRecord) -> Result<Self, TraceError> {
        let sizes = files.iter().map(|file| file.content.length).collect();
        let record = TraceRecord { files, existing_entries: Vec::new(), operations: Vec::new() };
        let mut trace = Self { record, entries: BTreeMap::new(), sizes };
        trace.require_directory(FileId::ROOT)?;
        for (entry, file) in existing_entries {
            trace.require_directory(entry.directory)?;
            trace.known_kind(file)?;
            trace.add_existing(entry, file);
        }
        for operation in operations {
            trace.push(operation)?;
        }
        Ok(trace)
    }
}
