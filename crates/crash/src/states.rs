//! Builds the files of a recorded run as they are at any point, or in any crash state.

use crate::recorded_run::RecordedRun;
use crate::written_data::{CHUNK_BYTES, RecordedDataReader};
use anyhow::Result;
use disk::{CrashModel, DiskTree, FileKind, Spool, TreeEntry};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Returns the path at which the program sees an entry of a tree.
pub fn absolute_path(entry: &TreeEntry) -> PathBuf {
    Path::new("/").join(&entry.path)
}

/// Converts an absolute path to the form that the entries of a tree have.
pub fn tree_path(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// A recorded run with its data, and the model that gives its files in each state.
pub struct RecordedRunStates<'a> {
    pub run: &'a RecordedRun,
    pub data: &'a RecordedDataReader<'a>,
    pub model: CrashModel<'a>,
    /// The files that the run touches, before it and after it.
    pub before: DiskTree,
    pub after: DiskTree,
}

impl<'a> RecordedRunStates<'a> {
    pub fn new(run: &'a RecordedRun, data: &'a RecordedDataReader<'a>) -> Result<Self> {
        let mut model = CrashModel::new(&run.trace, data);
        let (before, after) = (model.tree_after(0)?, model.tree_after(run.end())?);
        Ok(Self { run, data, model, before, after })
    }

    pub fn kind(&self, entry: &TreeEntry) -> &'a FileKind {
        self.run.trace.kind(entry.file)
    }

    /// Whether two entries are of one kind, and hold the same bytes or link to the same path.
    pub fn hold_same_data(&self, first: &TreeEntry, second: &TreeEntry) -> bool {
        first.digest == second.digest && self.kind(first) == self.kind(second)
    }

    /// Calls `visit` with the offset and the bytes of each chunk of a file that is not a hole.
    pub fn for_each_chunk(&self, entry: &TreeEntry, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let size = entry.content.size();
        let mut buffer = vec![0; size.min(CHUNK_BYTES) as usize];
        let mut done = 0;
        for extent in entry.content.extents() {
            done = extent.offset.max(done);
            while done < extent.offset + extent.length {
                let chunk = &mut buffer[..(size - done).min(CHUNK_BYTES) as usize];
                entry.content.read_at(self.data, chunk, done)?;
                visit(done, chunk)?;
                done += chunk.len() as u64;
            }
        }
        Ok(())
    }

    /// Writes to `stdout` what the program had printed at a point of the run.
    pub fn write_printed(&self, point: usize, stdout: &File) -> Result<()> {
        let mut printed = Vec::new();
        for range in self.run.calls[..point].iter().filter_map(|call| call.printed) {
            let start = printed.len();
            printed.resize(start + range.length as usize, 0);
            self.data.read_exact_at(&mut printed[start..], range.offset)?;
        }
        Ok(stdout.write_all_at(&printed, 0)?)
    }
}
