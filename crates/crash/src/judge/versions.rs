//! Finds, from a recorded run alone, the contents that count as a whole version of each file, and the files that take
//! the place of one that the run removes.
//!
//! A program does not say when a file is complete. Its content counts as whole where the program has evidently finished with
//! it: before the file is emptied, opened for writing again or loses a name, and at the end of the run. So does content
//! that is synced, in a file that is synced again later as a log is, unless the program is in the middle of writing over its
//! old content. So does content just before the same bytes are overwritten once more.

use crate::recorded_run::{RecordedRun, changed_file};
use crate::states::RecordedRunStates;
use anyhow::Result;
use disk::{DiskOperation, FileId, FileKind, SyncScope, TreeEntry};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// A content that a file has at some point of the run, and that counts as whole.
#[derive(Clone)]
pub struct FileVersion {
    pub entry: TreeEntry,
    pub point: usize,
    /// Whether the file is changed later, so that more bytes may follow these.
    pub may_grow: bool,
}

/// What the run does to one file.
#[derive(Default)]
pub struct FileLifeHistory {
    /// The indices of the operations that change the content.
    pub changes: Vec<usize>,
    pub first_read: Option<usize>,
    /// The index of the last operation that takes a name from the file.
    pub last_unnamed: Option<usize>,
    /// The indices of the operations that truncate the file to nothing.
    pub emptyings: Vec<usize>,
    /// The whole versions that it has under any name, the oldest first.
    pub versions: Vec<FileVersion>,
    last_sync: Option<usize>,
}

impl FileLifeHistory {
    /// The index of the operation that empties the file, if nothing is written to it afterwards.
    pub fn emptied_for_good(&self) -> Option<usize> {
        self.emptyings.last().copied().filter(|emptying| self.changes.last() == Some(emptying))
    }

    /// Whether the run throws away the file's old content without having opened it for reading.
    pub fn is_emptied_unread(&self) -> bool {
        self.emptyings.first().is_some_and(|&emptying| self.first_read.is_none_or(|read| read > emptying))
    }

    /// Whether at a point the file has been emptied, and has only a part of what is written to it next.
    pub fn is_being_refilled(&self, point: usize) -> bool {
        let next_change = self.changes.get(self.changes.partition_point(|&change| change < point));
        self.emptyings.first().is_some_and(|&emptying| emptying < point)
            && next_change.is_some_and(|next| self.emptyings.binary_search(next).is_err())
    }
}

/// The whole versions of the files of a recorded run.
pub struct WholeFileVersions {
    pub files: FxHashMap<FileId, FileLifeHistory>,
    /// The versions at each path that existed before the run, apart from the one that it had then.
    pub at_old_paths: FxHashMap<PathBuf, Vec<FileVersion>>,
}

/// Whether an entry is a file without content. That is no version of anything: the program will fill it later, or has
/// moved its data elsewhere.
pub fn is_empty_file(states: &RecordedRunStates, entry: &TreeEntry) -> bool {
    entry.content.size() == 0 && *states.kind(entry) == FileKind::Regular
}

fn synced_file(operation: &DiskOperation) -> Option<FileId> {
    match *operation {
        DiskOperation::Sync(SyncScope::File(file) | SyncScope::Data(file) | SyncScope::Range { file, .. }) => {
            Some(file)
        }
        _ => None,
    }
}

pub fn read_histories(run: &RecordedRun) -> FxHashMap<FileId, FileLifeHistory> {
    let mut files = FxHashMap::<_, FileLifeHistory>::default();
    for (index, (operation, call)) in run.trace.operations().iter().zip(&run.calls).enumerate() {
        if let Some(file) = changed_file(operation) {
            let history = files.entry(file).or_default();
            history.changes.push(index);
            history.emptyings.extend(matches!(operation, DiskOperation::Truncate { size: 0, .. }).then_some(index));
        }
        if let Some(file) = synced_file(operation) {
            files.entry(file).or_default().last_sync = Some(index);
        }
        for &file in &call.unnamed {
            files.entry(file).or_default().last_unnamed = Some(index);
        }
    }
    for opening in run.openings.iter().filter(|opening| opening.can_read) {
        files.entry(opening.file).or_default().first_read.get_or_insert(opening.point);
    }
    files
}

/// Lists the points at which files that have been changed or moved are whole.
fn whole_points(
    states: &RecordedRunStates,
    files: &FxHashMap<FileId, FileLifeHistory>,
) -> BTreeMap<usize, FxHashSet<FileId>> {
    let run = states.run;
    let old_sizes: FxHashMap<_, _> = states.before.entries.iter().map(|old| (old.file, old.content.size())).collect();
    let mut points = BTreeMap::<_, FxHashSet<_>>::new();
    // The files that have changed since they were last whole, and those among them that have been synced since.
    let (mut changed, mut synced) = (FxHashSet::default(), FxHashSet::default());
    let mut last_writes = FxHashMap::default();
    let mut reopenings = run.openings.iter().filter(|opening| opening.can_write).peekable();
    for (index, (operation, call)) in run.trace.operations().iter().zip(&run.calls).enumerate() {
        let mut whole = call.unnamed.clone();
        whole.extend(
            std::iter::from_fn(|| reopenings.next_if(|opening| opening.point <= index)).map(|opening| opening.file),
        );
        if let Some(file) = changed_file(operation) {
            let mut continues_overwrite = false;
            let is_rewritten = match *operation {
                DiskOperation::Write { offset, data, .. } => {
                    let last_write = last_writes.insert(file, (offset, data.length));
                    continues_overwrite = last_write.is_some_and(|(start, length)| start + length == offset)
                        && old_sizes.get(&file).is_some_and(|&size| offset < size);
                    last_write == Some((offset, data.length))
                }
                DiskOperation::Truncate { size, .. } => size == 0,
                _ => false,
            };
            let is_log = synced.remove(&file) && files[&file].last_sync > Some(index) && !continues_overwrite;
            whole.extend((is_rewritten || is_log).then_some(file));
        }
        for file in whole.into_iter().filter(|file| changed.remove(file)) {
            points.entry(index).or_default().insert(file);
        }
        synced.extend(synced_file(operation));
        changed.extend(changed_file(operation));
        match *operation {
            DiskOperation::Create { file, .. } | DiskOperation::Link { file, .. } => changed.extend([file]),
            DiskOperation::Rename { .. } => changed.extend(call.unnamed.first()),
            DiskOperation::Exchange { .. } => changed.extend(&call.unnamed),
            _ => {}
        }
    }
    points
}

impl WholeFileVersions {
    pub fn find(states: &mut RecordedRunStates) -> Result<Self> {
        let mut versions = Self { files: read_histories(states.run), at_old_paths: FxHashMap::default() };
        for (point, files) in whole_points(states, &versions.files) {
            let tree = states.model.tree_after(point)?;
            let is_whole = |entry: &&TreeEntry| files.contains(&entry.file) && !is_empty_file(states, entry);
            tree.entries.iter().filter(is_whole).for_each(|entry| versions.add(states, entry, point));
        }
        for entry in states.after.entries.iter().filter(|entry| !is_empty_file(states, entry)) {
            versions.add(states, entry, states.run.end());
        }
        Ok(versions)
    }

    fn add(&mut self, states: &RecordedRunStates, entry: &TreeEntry, point: usize) {
        let history = self.files.entry(entry.file).or_default();
        let may_grow = history.changes.last().is_some_and(|&last| last >= point);
        let version = FileVersion { entry: entry.clone(), point, may_grow };
        if states.before.get(&entry.path).is_some() {
            self.at_old_paths.entry(entry.path.clone()).or_default().push(version.clone());
        }
        history.versions.push(version);
    }

    /// Lists the files that may hold the data of one that the run reads and then removes or empties, each with the point
    /// from which it does. They are those that the run writes in between, or else the first that it writes afterwards
    /// and that `is_kept`.
    pub fn replacements(
        &self,
        run: &RecordedRun,
        removed: FileId,
        holds_data: impl Fn(FileId) -> bool,
        is_kept: impl Fn(FileId) -> bool,
    ) -> Vec<(FileId, usize)> {
        let history = &self.files[&removed];
        let (Some(read), Some(removal)) = (history.first_read, history.emptied_for_good().or(history.last_unnamed))
        else {
            return Vec::new();
        };
        let writes = |indices: std::ops::Range<usize>| {
            let written = indices.filter_map(|index| Some((changed_file(run.operation(index))?, index + 1)));
            written.filter(|&(file, _)| file != removed && holds_data(file))
        };
        let last_writes: BTreeMap<_, _> = writes(read..removal).map(|(file, point)| (file.0, point)).collect();
        match last_writes.is_empty() {
            true => writes(removal..run.end()).filter(|&(file, _)| is_kept(file)).take(1).collect(),
            false => last_writes.into_iter().map(|(file, point)| (FileId(file), point)).collect(),
        }
    }
}
