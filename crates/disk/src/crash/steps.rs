//! Splits the operations of a trace into atomic steps. The steps are the same for every file system.

use crate::rules::{BLOCK_SIZE, SECTOR_SIZE};
use crate::trace::{DiskOperation, DiskTrace, EntryName, FileId};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// About how many writes of a trace are split into pieces. A longer trace has only every so many split.
const MAX_TORN_WRITES: usize = 4096;

/// The position of a step among all the steps of a trace.
pub type StepIndex = u32;

/// A change to one directory entry, which is named by its index in [`StepList::entries`].
#[derive(Clone, Copy)]
pub struct EntryChange {
    pub entry: u32,
    pub old: Option<FileId>,
    pub new: Option<FileId>,
}

/// A change that reaches the disk whole or not at all.
pub enum Change {
    /// One or two entries change. A rename has its target first. `created` is the inode that this makes, if any.
    Names {
        entries: Box<[EntryChange]>,
        created: Option<FileId>,
    },
    Mode {
        file: FileId,
        mode: u32,
    },
    /// A range gets the bytes at the offset `source` of the spool, or zeros. The first `overwritten` of its bytes lie
    /// within the file's earlier size.
    Data {
        file: FileId,
        offset: u64,
        length: u64,
        overwritten: u64,
        source: Option<u64>,
    },
    /// The size grows to take in the data of the step before.
    Grow {
        file: FileId,
        size: u64,
    },
    /// A call sets the size.
    Resize {
        file: FileId,
        size: u64,
        shrinks: bool,
    },
}

impl Change {
    /// Returns the file whose bytes or size change.
    pub fn changed_content(&self) -> Option<FileId> {
        match *self {
            Self::Data { file, .. } | Self::Grow { file, .. } | Self::Resize { file, .. } => Some(file),
            Self::Names { .. } | Self::Mode { .. } => None,
        }
    }
}

/// A directory entry that exists at some time in the trace.
pub struct KnownEntry<'a> {
    pub name: &'a EntryName,
    /// The file that it named before the run.
    pub initial: Option<FileId>,
}

/// The steps of a whole trace.
pub struct StepList<'a> {
    pub changes: Vec<Change>,
    pub entries: Vec<KnownEntry<'a>>,
    /// For each crash point, the number of steps before it.
    starts: Vec<StepIndex>,
}

impl<'a> StepList<'a> {
    /// Splits each operation, and each write into at most `max_pieces`.
    pub fn new(trace: &'a DiskTrace, max_pieces: usize) -> Self {
        let mut splitter = StepSplitter {
            list: Self { changes: Vec::new(), entries: Vec::new(), starts: vec![0] },
            entry_indices: FxHashMap::default(),
            named_files: Vec::new(),
            sizes: trace.record.files.iter().map(|file| file.content.length).collect(),
        };
        for (name, file) in &trace.record.existing_entries {
            let entry = splitter.entry_index(name);
            splitter.list.entries[entry].initial = Some(*file);
            splitter.named_files[entry] = Some(*file);
        }
        let is_write = |operation: &&DiskOperation| matches!(operation, DiskOperation::Write { .. });
        let stride = trace.operations().iter().filter(is_write).count() / MAX_TORN_WRITES + 1;
        let mut writes = 0usize;
        for operation in trace.operations() {
            splitter.split(operation, if writes.is_multiple_of(stride) { max_pieces } else { 1 });
            writes += usize::from(is_write(&operation));
            splitter.list.starts.push(splitter.list.changes.len() as StepIndex);
        }
        splitter.list
    }

    pub fn change(&self, step: StepIndex) -> &Change {
        &self.changes[step as usize]
    }

    /// Counts the steps of the operations before a crash point.
    pub fn count_before(&self, crash_point: usize) -> StepIndex {
        self.starts[crash_point]
    }

    pub fn of_operation(&self, operation: usize) -> Range<StepIndex> {
        self.starts[operation]..self.starts[operation + 1]
    }

    pub fn operation_of(&self, step: StepIndex) -> usize {
        self.starts.partition_point(|&start| start <= step) - 1
    }

    pub fn operation_count(&self) -> usize {
        self.starts.len() - 1
    }
}

/// A [`StepList`] under construction, with the names and sizes that its steps lead to.
struct StepSplitter<'a> {
    list: StepList<'a>,
    entry_indices: FxHashMap<&'a EntryName, usize>,
    /// The file that each entry names.
    named_files: Vec<Option<FileId>>,
    sizes: Vec<u64>,
}

impl<'a> StepSplitter<'a> {
    fn entry_index(&mut self, name: &'a EntryName) -> usize {
        *self.entry_indices.entry(name).or_insert_with(|| {
            self.list.entries.push(KnownEntry { name, initial: None });
            self.named_files.push(None);
            self.named_files.len() - 1
        })
    }

    fn lookup(&mut self, name: &'a EntryName) -> Option<FileId> {
        let entry = self.entry_index(name);
        self.named_files[entry]
    }

    fn split(&mut self, operation: &'a DiskOperation, max_pieces: usize) {
        match *operation {
            DiskOperation::Create { file, ref entry } => {
                self.set_names(entry.iter().map(|name| (name, Some(file))), Some(file))
            }
            DiskOperation::Link { file, ref entry } => self.set_names([(entry, Some(file))], None),
            DiskOperation::Remove { ref entry } => self.set_names([(entry, None)], None),
            DiskOperation::Rename { ref from, ref to } => {
                let moved = self.lookup(from);
                if moved != self.lookup(to) {
                    self.set_names([(to, moved), (from, None)], None);
                }
            }
            DiskOperation::Exchange { ref first, ref second } => {
                let (first_file, second_file) = (self.lookup(first), self.lookup(second));
                if first_file != second_file {
                    self.set_names([(first, second_file), (second, first_file)], None);
                }
            }
            DiskOperation::SetMode { file, mode } => self.list.changes.push(Change::Mode { file, mode }),
            DiskOperation::Write { file, offset, data } => {
                self.write(file, offset..offset + data.length, Some(data.offset), max_pieces)
            }
            DiskOperation::Truncate { file, size } => self.resize(file, size, max_pieces),
            DiskOperation::Allocate { file, offset, length, keeps_size, zeroes } => {
                let (size, end) = (self.sizes[file.index()], offset + length);
                if zeroes {
                    self.write(file, offset..end.min(size), None, max_pieces);
                }
                if !keeps_size {
                    self.resize(file, size.max(end), max_pieces);
                }
            }
            DiskOperation::Sync(_) | DiskOperation::Print => {}
        }
    }

    fn set_names(&mut self, names: impl IntoIterator<Item = (&'a EntryName, Option<FileId>)>, created: Option<FileId>) {
        let change = |(name, new)| {
            let entry = self.entry_index(name);
            EntryChange { entry: entry as u32, old: std::mem::replace(&mut self.named_files[entry], new), new }
        };
        let entries = names.into_iter().map(change).collect();
        self.list.changes.push(Change::Names { entries, created });
    }

    fn write(&mut self, file: FileId, range: Range<u64>, source: Option<u64>, max_pieces: usize) {
        if range.is_empty() {
            return;
        }
        let old_size = self.sizes[file.index()];
        let mut offset = range.start;
        for end in piece_ends(&range, max_pieces) {
            let (length, overwritten) = (end - offset, old_size.clamp(offset, end) - offset);
            let source = source.map(|start| start + (offset - range.start));
            self.list.changes.push(Change::Data { file, offset, length, overwritten, source });
            // Pages are written back whole, so a size on the disk never lies within one unless a write ended there.
            if end > old_size && (end == range.end || end.is_multiple_of(BLOCK_SIZE)) {
                self.list.changes.push(Change::Grow { file, size: end });
            }
            offset = end;
        }
        self.sizes[file.index()] = old_size.max(range.end);
    }

    fn resize(&mut self, file: FileId, size: u64, max_pieces: usize) {
        let old_size = self.sizes[file.index()];
        if size != old_size {
            self.list.changes.push(Change::Resize { file, size, shrinks: size < old_size });
        }
        // The rest of the last block is cleared in the page cache, and that page can be written back first.
        self.write(file, size..old_size.min(size.next_multiple_of(BLOCK_SIZE)), None, max_pieces);
        self.sizes[file.index()] = size;
    }
}

/// Returns the ends of the pieces of a write. It is cut at every sector if `max_pieces` allows. Otherwise it is cut at
/// evenly spread boundaries, which are those of blocks if it crosses any.
fn piece_ends(range: &Range<u64>, max_pieces: usize) -> impl Iterator<Item = u64> + use<> {
    let boundaries = |unit: u64| (range.end - 1) / unit - range.start / unit;
    let max_cuts = max_pieces as u64 - 1;
    let is_cut_at_sectors = boundaries(SECTOR_SIZE as u64) <= max_cuts || boundaries(BLOCK_SIZE) == 0;
    let unit = if is_cut_at_sectors { SECTOR_SIZE as u64 } else { BLOCK_SIZE };
    let (first_unit, units) = (range.start / unit, boundaries(unit) + 1);
    let pieces = units.min(max_cuts + 1);
    (1..pieces).map(move |piece| (first_unit + piece * units / pieces) * unit).chain([range.end])
}
