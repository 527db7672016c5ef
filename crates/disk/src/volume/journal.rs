//! The changes of metadata that a power loss can still undo.

use std::collections::VecDeque;
use std::ffi::OsString;

/// The most changes that are remembered. Older ones count as saved, as if the kernel had committed them by itself.
const MAX_CHANGES: usize = 1 << 16;
/// The most blocks of deleted and truncated files that the remembered changes may keep in memory.
const MAX_RETAINED_BLOCKS: u64 = 1 << 16;

/// A directory entry as it was before a change.
#[derive(Clone)]
pub struct PreviousEntry {
    pub directory: u64,
    pub name: OsString,
    /// The inode that it named. The change holds a reference to it.
    pub inode: Option<u64>,
}

/// A change that is saved or undone as a whole.
#[derive(Clone)]
pub enum MetadataChange {
    Names(Vec<PreviousEntry>),
    /// A file gets a size, whether or not its bytes are saved.
    Size {
        inode: u64,
        size: u64,
    },
}

impl MetadataChange {
    pub fn previous_entries(&self) -> &[PreviousEntry] {
        match self {
            Self::Names(entries) => entries,
            Self::Size { .. } => &[],
        }
    }
}

/// The unsaved changes, oldest first. A position in the journal is a count of all the changes that it has had.
#[derive(Default)]
pub struct MetadataJournal {
    /// Each change, with the number of blocks that it keeps in memory.
    changes: VecDeque<(MetadataChange, u64)>,
    /// The position up to which changes are saved.
    start: u64,
    retained_blocks: u64,
}

impl MetadataJournal {
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.changes.len() as u64
    }

    pub fn push(&mut self, change: MetadataChange, retained_blocks: u64) {
        self.retained_blocks += retained_blocks;
        self.changes.push_back((change, retained_blocks));
    }

    /// Removes the oldest change, if it lies before `position` or the journal holds too much.
    pub fn pop_before(&mut self, position: u64) -> Option<MetadataChange> {
        let is_too_large = self.changes.len() > MAX_CHANGES || self.retained_blocks > MAX_RETAINED_BLOCKS;
        let (change, blocks) = self.changes.pop_front_if(|_| self.start < position || is_too_large)?;
        self.start += 1;
        self.retained_blocks -= blocks;
        Some(change)
    }

    /// Removes the changes to one directory's entries, and the earlier changes to the same names, wherever they stand.
    pub fn extract_directory(&mut self, directory: u64) -> Vec<MetadataChange> {
        let mut needed_names = rustc_hash::FxHashSet::default();
        let mut extracted = Vec::new();
        for (change, blocks) in std::mem::take(&mut self.changes).into_iter().rev() {
            let names = || change.previous_entries().iter().map(|entry| (entry.directory, entry.name.clone()));
            if names().any(|name| name.0 == directory || needed_names.contains(&name)) {
                needed_names.extend(names());
                self.retained_blocks -= blocks;
                extracted.push(change);
            } else {
                self.changes.push_front((change, blocks));
            }
        }
        extracted
    }

    /// Returns the changes, oldest first.
    pub fn into_changes(self) -> Vec<MetadataChange> {
        self.changes.into_iter().map(|(change, _)| change).collect()
    }
}
