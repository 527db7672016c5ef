//! Builds the files of a crash state. It is fastest if crash points come in order.

use super::content::FileContent;
use super::digest::{ContentDigest, ContentHasher, mix};
use super::order::PersistenceOrder;
use super::steps::{Change, StepIndex, StepList};
use crate::spool::{Spool, SpoolRange};
use crate::trace::{DiskTrace, FileId};
use std::ffi::OsStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// About how many copies of a file's content are kept, for going back to an earlier crash point.
const MAX_CHECKPOINTS: usize = 16;
/// The fewest steps between two such copies.
const MIN_CHECKPOINT_INTERVAL: usize = 64;

/// A name in a [`DiskTree`], with what it names.
#[derive(Clone, Debug)]
pub struct TreeEntry {
    /// The path from [`FileId::ROOT`].
    pub path: PathBuf,
    /// The inode, which hard links share. [`DiskTrace::kind`] gives its type.
    pub file: FileId,
    pub mode: u32,
    pub content: Rc<FileContent>,
    pub digest: ContentDigest,
}

/// All that can be reached from the root directory in one state.
#[derive(Clone, Debug, Default)]
pub struct DiskTree {
    /// The entries in the order of their paths, so a directory precedes what is in it.
    pub entries: Vec<TreeEntry>,
}

impl DiskTree {
    pub fn get(&self, path: &Path) -> Option<&TreeEntry> {
        let position = self.entries.binary_search_by(|entry| entry.path.as_path().cmp(path)).ok()?;
        Some(&self.entries[position])
    }
}

/// The steps that are on the disk: all before a crash point but the missing ones.
#[derive(Clone, Copy)]
pub struct StepsOnDisk<'a> {
    pub crash_point: usize,
    /// The missing steps, in order.
    pub missing: &'a [StepIndex],
    pub shows_garbage: bool,
}

/// A file's content after the first so many of its steps.
#[derive(Clone)]
struct ContentSnapshot {
    applied: usize,
    content: Rc<FileContent>,
    digest: Option<ContentDigest>,
}

impl ContentSnapshot {
    fn new(initial: SpoolRange) -> Self {
        Self { applied: 0, content: Rc::new(FileContent::new(initial)), digest: None }
    }

    /// Brings the snapshot to the state after the first `count` of a file's steps. It goes back by way of
    /// `checkpoints`, which are in order and begin with the initial content, and adds to them on its way forward.
    fn move_to(&mut self, list: &StepList, steps: &[StepIndex], count: usize, checkpoints: &mut Vec<Self>) {
        let interval = (steps.len() / MAX_CHECKPOINTS).max(MIN_CHECKPOINT_INTERVAL);
        let nearest = &checkpoints[(count / interval).min(checkpoints.len() - 1)];
        if !(nearest.applied..=count).contains(&self.applied) {
            self.clone_from(nearest);
        }
        for &step in &steps[self.applied..count] {
            Rc::make_mut(&mut self.content).apply(list.change(step));
            (self.applied, self.digest) = (self.applied + 1, None);
            if self.applied == checkpoints.len() * interval {
                checkpoints.push(self.clone());
            }
        }
    }
}

/// What the builder knows of one inode.
struct FileHistory {
    kind_hash: u64,
    /// The steps that change its content.
    steps: Vec<StepIndex>,
    /// For each of those steps, the crash point from which it and all before it are durable on every file system.
    settled_from: Vec<usize>,
    /// The content with nothing missing.
    latest: ContentSnapshot,
    /// The content that no crash can undo, from which the other states are replayed.
    settled: ContentSnapshot,
    checkpoints: Vec<ContentSnapshot>,
    /// For a directory, the indices of its entries, in the order of their names.
    entries: Vec<usize>,
}

/// An entry as the walk of a state meets it.
struct VisitedEntry {
    entry: usize,
    /// The number of directories above it, without the root.
    depth: usize,
    file: FileId,
    mode: u32,
    content: Rc<FileContent>,
    digest: ContentDigest,
}

/// Builds the trees of one trace's states.
pub struct TreeBuilder<'a> {
    pub hasher: ContentHasher<'a>,
    files: Vec<FileHistory>,
    initial_modes: Vec<u32>,
    name_hashes: Vec<u64>,
    /// The steps that change names or modes.
    metadata_steps: Vec<StepIndex>,
}

fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl<'a> TreeBuilder<'a> {
    /// `weakest` is the order of the file system whose syncs save least.
    pub fn new(trace: &DiskTrace, spool: &'a dyn Spool, list: &StepList, weakest: &PersistenceOrder) -> Self {
        let traced = &trace.record.files;
        let mut files = Vec::from_iter(traced.iter().map(|file| FileHistory {
            kind_hash: hash_of(&file.kind),
            steps: Vec::new(),
            settled_from: Vec::new(),
            latest: ContentSnapshot::new(file.content),
            settled: ContentSnapshot::new(file.content),
            checkpoints: vec![ContentSnapshot::new(file.content)],
            entries: Vec::new(),
        }));
        let mut metadata_steps = Vec::new();
        for (step, change) in (0..).zip(&list.changes) {
            let Some(file) = change.changed_content() else {
                metadata_steps.push(step);
                continue;
            };
            let file = &mut files[file.index()];
            file.steps.push(step);
            if let Some(durable_from) = weakest.step(step).durable_from()
                && file.settled_from.len() + 1 == file.steps.len()
            {
                file.settled_from.push(durable_from.max(file.settled_from.last().copied().unwrap_or(0)));
            }
        }
        let mut by_name = Vec::from_iter(0..list.entries.len());
        by_name.sort_by_key(|&entry| list.entries[entry].name);
        for entry in by_name {
            files[list.entries[entry].name.directory.index()].entries.push(entry);
        }
        Self {
            hasher: ContentHasher::new(spool),
            files,
            initial_modes: traced.iter().map(|file| file.mode).collect(),
            name_hashes: list.entries.iter().map(|entry| hash_of(&entry.name.name)).collect(),
            metadata_steps,
        }
    }

    pub fn tree(&mut self, list: &StepList, on_disk: StepsOnDisk) -> io::Result<DiskTree> {
        let mut entries = Vec::new();
        let mut names: Vec<&OsStr> = Vec::new();
        for VisitedEntry { entry, depth, file, mode, content, digest } in self.walk(list, on_disk)? {
            names.truncate(depth);
            names.push(&list.entries[entry].name.name);
            entries.push(TreeEntry { path: names.iter().collect(), file, mode, content, digest });
        }
        Ok(DiskTree { entries })
    }

    /// Returns a hash of a state's paths, types, modes and bytes.
    pub fn hash(&mut self, list: &StepList, on_disk: StepsOnDisk) -> io::Result<u64> {
        Ok(self.walk(list, on_disk)?.iter().fold(0, |hash, visited| {
            let place = self.name_hashes[visited.entry] ^ mix((visited.depth as u64) << 32 | u64::from(visited.mode));
            mix(mix(mix(hash ^ place) ^ self.files[visited.file.index()].kind_hash) ^ visited.digest.to_u64())
        }))
    }

    /// Lists a state's entries in the order of their paths.
    fn walk(&mut self, list: &StepList, on_disk: StepsOnDisk) -> io::Result<Vec<VisitedEntry>> {
        let (named_files, modes) = self.replay_metadata(list, on_disk);
        let mut lacks_steps = vec![false; self.files.len()];
        for file in on_disk.missing.iter().filter_map(|&step| list.change(step).changed_content()) {
            lacks_steps[file.index()] = true;
        }
        // No real run gives a directory two names, but a walk must end whatever the trace says.
        let mut is_entered = vec![false; self.files.len()];
        let mut visited = Vec::new();
        let mut unvisited = Vec::new();
        let mut next = Some((FileId::ROOT, 0));
        while let Some((directory, depth)) = next {
            if !std::mem::replace(&mut is_entered[directory.index()], true) {
                let entries = self.files[directory.index()].entries.iter().rev();
                unvisited.extend(entries.filter_map(|&entry| Some((entry, named_files[entry]?, depth))));
            }
            next = None;
            if let Some((entry, file, depth)) = unvisited.pop() {
                let (content, digest) = self.content(list, file, on_disk, lacks_steps[file.index()])?;
                visited.push(VisitedEntry { entry, depth, file, mode: modes[file.index()], content, digest });
                next = Some((file, depth + 1));
            }
        }
        Ok(visited)
    }

    /// Returns the file that each entry names, and the mode of each file.
    fn replay_metadata(&self, list: &StepList, on_disk: StepsOnDisk) -> (Vec<Option<FileId>>, Vec<u32>) {
        let mut named_files: Vec<_> = list.entries.iter().map(|entry| entry.initial).collect();
        let mut modes = self.initial_modes.clone();
        let end = list.count_before(on_disk.crash_point);
        let mut missing = on_disk.missing.iter().peekable();
        for &step in self.metadata_steps.iter().take_while(|&&step| step < end) {
            while missing.next_if(|&&lost| lost < step).is_some() {}
            match list.change(step) {
                _ if missing.peek() == Some(&&step) => {}
                Change::Names { entries, .. } => {
                    entries.iter().for_each(|change| named_files[change.entry as usize] = change.new)
                }
                Change::Mode { file, mode } => modes[file.index()] = *mode,
                Change::Data { .. } | Change::Grow { .. } | Change::Resize { .. } => {}
            }
        }
        (named_files, modes)
    }

    fn content(
        &mut self,
        list: &StepList,
        file: FileId,
        on_disk: StepsOnDisk,
        lacks_steps: bool,
    ) -> io::Result<(Rc<FileContent>, ContentDigest)> {
        let FileHistory { steps, settled_from, latest, settled, checkpoints, .. } = &mut self.files[file.index()];
        let end = list.count_before(on_disk.crash_point);
        let count = steps.partition_point(|&step| step < end);
        if !lacks_steps {
            latest.move_to(list, steps, count, checkpoints);
            let digest = latest.digest.map_or_else(|| self.hasher.digest(&latest.content, u64::MAX), Ok)?;
            return Ok((latest.content.clone(), *latest.digest.insert(digest)));
        }
        let saved = settled_from.partition_point(|&from| from <= on_disk.crash_point);
        settled.move_to(list, steps, saved, checkpoints);
        let mut content = FileContent::clone(&settled.content);
        for step in &steps[saved..count] {
            if on_disk.missing.binary_search(step).is_err() {
                content.apply(list.change(*step));
            } else if on_disk.shows_garbage {
                content.apply_garbage(list.change(*step));
            }
        }
        let digest = self.hasher.digest(&content, u64::MAX)?;
        Ok((Rc::new(content), digest))
    }
}
