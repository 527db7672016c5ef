//! Applies one file system's rules to the steps of a trace: which steps need which, and when each is safe.

use super::steps::{Change, EntryChange, StepIndex, StepList};
use crate::rules::{BLOCK_SIZE, FileSystem, MetadataOrder, MetadataRole, PersistenceRules, SECTOR_SIZE, SizeFollows};
use crate::trace::{DiskOperation, DiskTrace, FileId, FileKind, SyncScope};
use rangemap::RangeMap;
use std::ops::Range;

/// A crash point that no trace reaches.
const NEVER: u32 = u32::MAX;

/// The constraints on one step.
pub struct StepOrder {
    /// The end of the step's part of [`PersistenceOrder::requirements`].
    requirements_end: u32,
    /// The first crash point at which a sync has saved the step.
    durable_from: u32,
    /// Whether the step needs all the journaled steps before it, unless a sync has saved it.
    pub follows_journal: bool,
    /// Whether the step is metadata that enters the journal as the call is made.
    pub is_journaled: bool,
    /// Whether the step is atomic with the one before it.
    pub is_tied: bool,
}

impl StepOrder {
    pub fn is_durable_at(&self, crash_point: usize) -> bool {
        self.durable_from as usize <= crash_point
    }

    pub fn durable_from(&self) -> Option<usize> {
        (self.durable_from != NEVER).then_some(self.durable_from as usize)
    }
}

/// The constraints that one file system puts on all the steps of a trace.
pub struct PersistenceOrder {
    steps: Vec<StepOrder>,
    requirements: Vec<StepIndex>,
}

impl PersistenceOrder {
    pub fn new(trace: &DiskTrace, steps: &StepList, file_system: FileSystem) -> Self {
        let mut builder = OrderBuilder {
            order: Self { steps: Vec::with_capacity(steps.changes.len()), requirements: Vec::new() },
            rules: file_system.rules(),
            trace,
            steps,
            files: trace.record.files.iter().map(|file| FileOrder::new(file.content.length)).collect(),
            last_of_entry: vec![None; steps.entries.len()],
            committed: 0,
            all_synced: 0,
        };
        for (index, operation) in trace.operations().iter().enumerate() {
            steps.of_operation(index).for_each(|step| builder.add(step, operation, steps.of_operation(index)));
            if let DiskOperation::Sync(scope) = *operation {
                builder.sync(scope, index as u32 + 1);
            }
        }
        builder.order
    }

    pub fn step(&self, step: StepIndex) -> &StepOrder {
        &self.steps[step as usize]
    }

    /// Returns the earlier steps without which a step cannot be on the disk, apart from the order of the journal.
    pub fn requirements(&self, step: StepIndex) -> &[StepIndex] {
        let start = step.checked_sub(1).map_or(0, |previous| self.step(previous).requirements_end);
        &self.requirements[start as usize..self.step(step).requirements_end as usize]
    }
}

/// The latest steps that concern one inode.
#[derive(Default)]
struct FileOrder {
    creation: Option<StepIndex>,
    last_naming: Option<StepIndex>,
    /// For a directory, the changes of its entries that the next deletion of one has to follow.
    entry_changes: Vec<StepIndex>,
    last_mode: Option<StepIndex>,
    /// The last change of size that all later ones need.
    last_size: Option<StepIndex>,
    /// The later appends that the next call which sets the size waits for.
    growth_since_resize: Vec<StepIndex>,
    last_shrink: Option<StepIndex>,
    /// The last truncation that freed each block, by byte range.
    freed_by: RangeMap<u64, StepIndex>,
    /// The last write to each atomic unit, by byte range.
    last_writes: RangeMap<u64, StepIndex>,
    /// The write that allocated each block, by byte range. It is `None` for a block from before the run.
    allocations: RangeMap<u64, Option<StepIndex>>,
    unsynced_data: Vec<StepIndex>,
    unsynced_metadata: Vec<(StepIndex, MetadataRole)>,
    /// Whether a sync has had any change of the file to save.
    is_in_sync_log: bool,
}

impl FileOrder {
    fn new(size: u64) -> Self {
        let allocations = (size > 0).then(|| (0..size.next_multiple_of(BLOCK_SIZE), None)).into_iter().collect();
        Self { allocations, ..Self::default() }
    }
}

/// Widens a byte range to whole units.
fn aligned(offset: u64, length: u64, unit: u64) -> Range<u64> {
    offset / unit * unit..offset.saturating_add(length).min(i64::MAX as u64).next_multiple_of(unit)
}

/// A [`PersistenceOrder`] under construction.
struct OrderBuilder<'a> {
    order: PersistenceOrder,
    rules: &'static PersistenceRules,
    trace: &'a DiskTrace,
    steps: &'a StepList<'a>,
    files: Vec<FileOrder>,
    last_of_entry: Vec<Option<StepIndex>>,
    /// The journaled steps before this one are durable.
    committed: StepIndex,
    /// All steps before this one are durable.
    all_synced: StepIndex,
}

impl OrderBuilder<'_> {
    /// Adds the next step. It belongs to `operation`, whose steps are `call`.
    fn add(&mut self, step: StepIndex, operation: &DiskOperation, call: Range<StepIndex>) {
        let has_journal = self.rules.metadata_order != MetadataOrder::Unordered;
        let (mut is_journaled, mut follows_journal, mut is_tied) = (true, true, false);
        match *self.steps.change(step) {
            Change::Names { ref entries, created } => {
                follows_journal = !self.may_be_in_sync_log(entries);
                self.add_names(step, entries, created, matches!(operation, DiskOperation::Rename { .. }));
            }
            Change::Mode { file, .. } => {
                let file = &mut self.files[file.index()];
                self.order.requirements.extend(file.last_mode.replace(step));
                file.unsynced_metadata.push((step, MetadataRole::Mode));
            }
            Change::Data { file, offset, length, .. } => {
                let takes_new_blocks = self.add_data(step, file, offset, length) || self.rules.is_copy_on_write;
                let continues_block = step > call.start
                    && matches!(self.steps.change(step - 1), Change::Data { .. })
                    && !offset.is_multiple_of(BLOCK_SIZE);
                // A new block becomes part of the file by a change of metadata, once all of it has been written.
                is_tied =
                    has_journal && continues_block && (takes_new_blocks || self.is_new_block(step - 1, file, offset));
                (is_journaled, follows_journal) = (false, takes_new_blocks);
            }
            Change::Grow { file, size } => {
                self.add_growth(step, file, size, call);
                let allocation = self.files[file.index()].allocations.get(&(size - 1)).copied().flatten();
                is_journaled = self.rules.journals_size_within_block
                    && allocation.is_none_or(|write| self.order.step(write).durable_from != NEVER);
            }
            Change::Resize { file, size, shrinks } => {
                let file = &mut self.files[file.index()];
                self.order.requirements.extend(file.last_size.replace(step));
                self.order.requirements.append(&mut file.growth_since_resize);
                file.unsynced_metadata.push((step, MetadataRole::Size));
                if shrinks {
                    let freed = size.next_multiple_of(BLOCK_SIZE)..u64::MAX;
                    file.last_writes.remove(freed.clone());
                    file.allocations.remove(freed.clone());
                    file.freed_by.insert(freed, step);
                    file.last_shrink = Some(step);
                }
            }
        }
        self.order.requirements.extend(is_tied.then(|| step - 1));
        self.order.steps.push(StepOrder {
            requirements_end: self.order.requirements.len() as u32,
            durable_from: NEVER,
            follows_journal: has_journal && follows_journal,
            is_journaled: has_journal && is_journaled,
            is_tied,
        });
    }

    /// Whether the step `previous`, or one that it is tied to, allocated the block at `offset`.
    fn is_new_block(&self, previous: StepIndex, file: FileId, offset: u64) -> bool {
        self.order.step(previous).is_tied || self.files[file.index()].allocations.get(&offset) == Some(&Some(previous))
    }

    /// Whether a change of names may be copied to the sync log, because a file that it concerns is there already. The
    /// next sync by any process then writes it, ahead of the journal.
    fn may_be_in_sync_log(&self, entries: &[EntryChange]) -> bool {
        let directory_of = |change: &EntryChange| self.steps.entries[change.entry as usize].name.directory;
        let mut concerned =
            entries.iter().flat_map(|change| [change.old, change.new, change.old.map(|_| directory_of(change))]);
        self.rules.metadata_order == MetadataOrder::JournalWithSyncLog
            && concerned.any(|file| file.is_some_and(|file| self.files[file.index()].is_in_sync_log))
    }

    fn add_names(&mut self, step: StepIndex, entries: &[EntryChange], created: Option<FileId>, is_rename: bool) {
        let has_journal = self.rules.metadata_order != MetadataOrder::Unordered;
        let is_named_again = |file| entries.iter().any(|change| change.new == Some(file));
        let deletes = entries.iter().filter_map(|change| change.old).any(|file| !is_named_again(file));
        let requirements = &mut self.order.requirements;
        for change in entries {
            requirements.extend(self.last_of_entry[change.entry as usize].replace(step));
            let directory = &mut self.files[self.steps.entries[change.entry as usize].name.directory.index()];
            directory.unsynced_metadata.push((step, MetadataRole::Entry));
            requirements.extend(directory.creation.filter(|_| has_journal));
            if self.rules.metadata_order == MetadataOrder::JournalWithSyncLog {
                // A deletion gets into the sync log only with its whole directory.
                if deletes {
                    requirements.extend(directory.entry_changes.drain(..).filter(|&earlier| earlier != step));
                }
                directory.entry_changes.push(step);
            }
        }
        for id in entries.iter().flat_map(|change| [change.old, change.new]).chain([created]).flatten() {
            let file = &mut self.files[id.index()];
            let previous = file.last_naming.replace(step);
            if previous != Some(step) {
                requirements.extend(previous.filter(|_| has_journal));
                let role = if created == Some(id) { MetadataRole::Creation } else { MetadataRole::Naming };
                file.unsynced_metadata.push((step, role));
            }
        }
        if let Some(created) = created {
            self.files[created.index()].creation = Some(step);
        }
        if let [EntryChange { old: Some(_), new: Some(moved), .. }, _] = entries
            && is_rename
            && self.rules.size_precedes_replacement
        {
            requirements.extend(self.files[moved.index()].last_size);
        }
    }

    /// Adds the requirements of a write, and returns whether it allocates any block.
    fn add_data(&mut self, step: StepIndex, file: FileId, offset: u64, length: u64) -> bool {
        let (file, requirements) = (&mut self.files[file.index()], &mut self.order.requirements);
        let blocks = aligned(offset, length, BLOCK_SIZE);
        let units =
            if self.rules.is_copy_on_write { blocks.clone() } else { aligned(offset, length, SECTOR_SIZE as u64) };
        requirements.extend(file.last_writes.overlapping(&units).map(|(_, &earlier)| earlier));
        file.last_writes.insert(units, step);
        file.unsynced_data.push(step);

        if self.rules.metadata_order != MetadataOrder::Unordered {
            requirements.extend(file.allocations.overlapping(&blocks).filter_map(|(_, &allocation)| allocation));
        }
        let holes: Vec<_> = file.allocations.gaps(&blocks).collect();
        let allocates = !holes.is_empty();
        file.allocations.extend(holes.into_iter().map(|hole| (hole, Some(step))));
        requirements.extend(file.freed_by.overlapping(&blocks).map(|(_, &truncation)| truncation));
        allocates
    }

    /// Adds the requirements of an append's size. `call` holds all the steps of that write.
    fn add_growth(&mut self, step: StepIndex, file: FileId, size: u64, call: Range<StepIndex>) {
        let (file, requirements) = (&mut self.files[file.index()], &mut self.order.requirements);
        let last_block = aligned(size - 1, 1, BLOCK_SIZE);
        let needs_last_block = match self.rules.size_follows {
            SizeFollows::Nothing => false,
            SizeFollows::LastBlock => true,
            SizeFollows::AnyBlock => {
                let is_pending = |&data: &StepIndex| Some(data) > file.last_shrink && data >= self.all_synced;
                let mut writes = call.chain(file.unsynced_data.iter().rev().copied().take_while(is_pending));
                writes.all(|write| match *self.steps.change(write) {
                    Change::Data { offset, length, .. } => aligned(offset, length, BLOCK_SIZE) == last_block,
                    _ => true,
                })
            }
        };
        if needs_last_block {
            requirements.extend(file.last_writes.overlapping(&last_block).map(|(_, &write)| write));
        }
        // Where a size waits for data, a later size can overtake it, since writes complete in any order.
        requirements.extend(file.last_size);
        match self.rules.size_follows {
            SizeFollows::Nothing => file.last_size = Some(step),
            SizeFollows::LastBlock => file.growth_since_resize.push(step),
            SizeFollows::AnyBlock => {}
        }
        file.unsynced_metadata.push((step, MetadataRole::Size));
    }

    /// Makes what a sync saves durable from `crash_point` on.
    fn sync(&mut self, scope: SyncScope, crash_point: u32) {
        let next_step = self.order.steps.len() as StepIndex;
        let (id, is_data_only, range) = match scope {
            SyncScope::Writeback(_) => return,
            SyncScope::Everything => {
                let unsynced = std::mem::replace(&mut self.all_synced, next_step)..next_step;
                return self.make_durable(unsynced.collect(), crash_point);
            }
            SyncScope::File(file) => (file, false, 0..u64::MAX),
            SyncScope::Data(file) => (file, true, 0..u64::MAX),
            SyncScope::Range { file, offset, length } => (file, true, aligned(offset, length, BLOCK_SIZE)),
        };
        let file = &mut self.files[id.index()];
        file.is_in_sync_log |= !(file.unsynced_data.is_empty() && file.unsynced_metadata.is_empty());
        let is_in_range = |step: &mut StepIndex| {
            matches!(*self.steps.change(*step), Change::Data { offset, length, .. }
                if offset < range.end && range.start < offset + length)
        };
        let mut saved: Vec<_> = file.unsynced_data.extract_if(.., is_in_range).collect();
        let metadata =
            file.unsynced_metadata.extract_if(.., |&mut (_, role)| self.rules.sync_saves(role, is_data_only));
        saved.extend(metadata.map(|(step, _)| step));
        if self.rules.directory_sync_saves_all_metadata && *self.trace.kind(id) == FileKind::Directory {
            saved.extend(self.commit_before(next_step));
        }
        self.make_durable(saved, crash_point);
    }

    /// Returns the journaled steps before `end` that no earlier call has returned.
    fn commit_before(&mut self, end: StepIndex) -> impl Iterator<Item = StepIndex> {
        let start = self.committed;
        self.committed = start.max(end);
        (start..end).filter(|&step| self.order.step(step).is_journaled)
    }

    /// Makes steps durable, and all that they need.
    fn make_durable(&mut self, mut steps: Vec<StepIndex>, crash_point: u32) {
        while let Some(step) = steps.pop() {
            let order = &mut self.order.steps[step as usize];
            if order.durable_from == NEVER {
                order.durable_from = crash_point;
                if self.rules.metadata_order == MetadataOrder::Journal && order.follows_journal {
                    steps.extend(self.commit_before(step));
                }
                steps.extend(self.order.requirements(step));
                let next = self.order.steps.get(step as usize + 1);
                steps.extend(next.is_some_and(|next| next.is_tied).then_some(step + 1));
            }
        }
    }
}
