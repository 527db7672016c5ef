//! Finds, from a recorded run alone, the contents that count as a whole version of each file, and the files that take
//! the place of one that the run removes.
//!
//! A program does not say when a file is complete. Its content counts as whole where the program has evidently finished with
//! it: before the file is emptied, opened for writing again or loses a name, and at the end of the run. So does content
//! that is synced, in a file that is synced again later as a log is, and content just before the same bytes are overwritten
//! once more.

use crate::recorded_run::{RecordedRun, changed_file};
use crate::states::RecordedRunStates;
use anyhow::Result;
use disk::{DiskOperation, FileId, SyncScope, TreeEntry};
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
    pub is_emptied: bool,
    /// The whole versions that it has under any name, the oldest first.
    pub versions: Vec<FileVersion>,
    last_sync: Option<usize>,
}

/// The whole versions of the files of a recorded run.
pub struct WholeFileVersions {
    pub files: FxHashMap<FileId, FileLifeHistory>,
    /// The versions at each path that existed before the run, apart from the one that it had then.
    pub at_old_paths: FxHashMap<PathBuf, Vec<FileVersion>>,
}

fn synced_file(operation: &DiskOperation) -> Option<FileId> {
    match *operation {
        DiskOperation::Sync(SyncScope::File(file) | SyncScope::Data(file) | SyncScope::Range { file, .. }) => {
            Some(file)
        }
        _ => None,
    }
}

fn read_histories(run: &RecordedRun) -> FxHashMap<FileId, FileLifeHistory> {
    let mut files = FxHashMap::<_, FileLifeHistory>::default();
    for (index, (operation, call)) in run.trace.operations().iter().zip(&run.calls).enumerate() {
        if let Some(file) = changed_file(operation) {
            let history = files.entry(file).or_default();
            history.changes.push(index);
            history.is_emptied |= matches!(operation, DiskOperation::Truncate { size: 0, .. });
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
fn whole_points(run: &RecordedRun, files: &FxHashMap<FileId, FileLifeHistory>) -> BTreeMap<usize, FxHashSet<FileId>> {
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
            let is_rewritten = match *operation {
                DiskOperation::Write { offset, data, .. } => {
                    last_writes.insert(file, (offset, data.length)) == Some((offset, data.length))
                }
                DiskOperation::Truncate { size, .. } => size == 0,
                _ => false,
            };
            let is_log = synced.remove(&file) && files[&file].last_sync > Some(index);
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
        for (point, files) in whole_points(states.run, &versions.files) {
            let tree = states.model.tree_after(point)?;
            // A program that empties a file in order to fill it later has not finished with it.
            let is_whole = |entry: &&TreeEntry| {
                files.contains(&entry.file)
                    && (entry.content.size() > 0 || *states.kind(entry) != disk::FileKind::Regular)
            };
            tree.entries.iter().filter(is_whole).for_each(|entry| versions.add(states, entry, point));
        }
        states.after.entries.iter().for_each(|entry| versions.add(states, entry, states.run.end()));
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

    /// Lists the files that may hold the data of one that the run reads and then removes, each with the point from which
    /// it does. They are those that the run writes in between, or else the first that it writes afterwards.
    pub fn replacements(
        &self,
        run: &RecordedRun,
        removed: FileId,
        holds_data: impl Fn(FileId) -> bool,
    ) -> Vec<(FileId, usize)> {
        let Some(&FileLifeHistory { first_read: Some(read), last_unnamed: Some(removal), .. }) =
            self.files.get(&removed)
        else {
            return Vec::new();
        };
        let writes = |indices: std::ops::Range<usize>| {
            let written = indices.filter_map(|index| Some((changed_file(run.operation(index))?, index + 1)));
            written.filter(|&(file, _)| file != removed && holds_data(file))
        };
        let last_writes: BTreeMap<_, _> = writes(read..removal).map(|(file, point)| (file.0, point)).collect();
        match last_writes.is_empty() {
            true => writes(removal..run.end()).take(1).collect(),
            false => last_writes.into_iter().map(|(file, point)| (FileId(file), point)).collect(),
        }
    }
}
