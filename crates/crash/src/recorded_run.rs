//! What one run of a program did to its files, in the form in which a results file keeps it.

use crate::written_data::RecordedData;
use disk::{DiskOperation, DiskTrace, FileId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The name of the call that stands for writes through a shared mapping.
pub const STORE_CALL: &str = "store";

/// The file operations of one run, with the calls that made them. A *point* of the run is a number of operations.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedRun {
    /// The operations. The last is a print, which stands for the program's exit.
    pub(crate) trace: DiskTrace,
    /// The call that made each operation, at the operation's index.
    pub(crate) calls: Vec<RecordedFileCall>,
    pub(crate) places: Vec<FileCallPlace>,
    /// The openings of files that the trace knows, in order.
    pub(crate) openings: Vec<FileOpening>,
    pub(crate) data: RecordedData,
}

/// The call that made one operation of a recorded run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecordedFileCall {
    /// The name of the system call, or else `print`, `exit` or [`STORE_CALL`].
    pub name: String,
    /// The call's files as the user would name them. The one that it changes or creates comes last.
    pub paths: Vec<String>,
    /// The index of the call's place among those of the run. The program's exit has none.
    pub place: Option<usize>,
    /// The files that the operation takes a name from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unnamed: Vec<FileId>,
    /// For a print, the bytes that it adds to stdout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub printed: Option<disk::SpoolRange>,
    /// Whether the operation and the one before it are stores whose order is not known.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unordered: bool,
}

/// The place in the program from which a call is made, as the columns of a row give it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FileCallPlace {
    pub site: String,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub object: Option<String>,
    pub address: Option<u64>,
    pub backtrace: String,
}

/// The opening of a regular file at some point of a recorded run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FileOpening {
    pub file: FileId,
    pub point: usize,
    pub can_read: bool,
    pub can_write: bool,
}

impl RecordedRun {
    /// The point at which the program has exited.
    pub(crate) fn end(&self) -> usize {
        self.calls.len()
    }

    pub(crate) fn operation(&self, index: usize) -> &DiskOperation {
        &self.trace.operations()[index]
    }

    pub(crate) fn place(&self, index: usize) -> Option<&FileCallPlace> {
        Some(&self.places[self.calls[index].place?])
    }

    /// Returns the file that an operation changes, makes, or takes a name from.
    pub(crate) fn subject(&self, index: usize) -> Option<FileId> {
        match *self.operation(index) {
            DiskOperation::Create { file, .. }
            | DiskOperation::Link { file, .. }
            | DiskOperation::SetMode { file, .. } => Some(file),
            ref operation => changed_file(operation).or(self.calls[index].unnamed.first().copied()),
        }
    }

    /// Returns the index of the first operation on each file.
    pub(crate) fn first_operations(&self) -> FxHashMap<FileId, usize> {
        (0..self.end()).rev().filter_map(|index| Some((self.subject(index)?, index))).collect()
    }

    /// Whether the run creates, changes or removes any file.
    pub fn changes_files(&self) -> bool {
        self.trace
            .operations()
            .iter()
            .any(|operation| !matches!(operation, DiskOperation::Print | DiskOperation::Sync(_)))
    }
}

/// Returns the file whose content or size an operation changes.
pub fn changed_file(operation: &DiskOperation) -> Option<FileId> {
    match *operation {
        DiskOperation::Write { file, .. }
        | DiskOperation::Truncate { file, .. }
        | DiskOperation::Allocate { file, .. } => Some(file),
        _ => None,
    }
}

impl RecordedFileCall {
    /// The file that the call changes or creates, or an empty string if it names none.
    pub fn path(&self) -> &str {
        self.paths.last().map_or("", String::as_str)
    }

    /// The directory of [`Self::path`], in words.
    pub fn directory(&self) -> String {
        match Path::new(self.path()).parent().filter(|parent| !parent.as_os_str().is_empty()) {
            Some(parent) => format!("the directory {}", parent.display()),
            None => "the working directory".into(),
        }
    }
}

impl std::fmt::Display for RecordedFileCall {
    /// Writes the call with its files, as in `rename(sum.new, sum)`.
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.paths.is_empty() {
            true => output.write_str(&self.name),
            false => write!(output, "{}({})", self.name, self.paths.join(", ")),
        }
    }
}

impl FileCallPlace {
    /// Names the place briefly, as in `save.c:14` or `gzip+0x4b2c`.
    pub fn label(&self) -> Option<String> {
        let object = self.object.as_deref().map(humanize::file_name);
        match (&self.file, self.line, &self.function) {
            (Some(file), Some(line), _) => Some(format!("{}:{line}", humanize::file_name(file))),
            (_, _, Some(function)) => Some(function.clone()),
            _ => Some(format!("{}+{:#x}", object?, self.address?)),
        }
    }
}
