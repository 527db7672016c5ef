//! The files and directories of the model.
//!
//! Permissions and file types are not checked here: the caller, usually the kernel, has done that before it asks.

use super::block::split_into_blocks;
use super::content::SimulatedDiskFileContent;
use super::journal::{MetadataChange, MetadataJournal, PreviousEntry};
use crate::rules::{BLOCK_SIZE, FileSystem, MetadataRole, PersistenceRules};
use libc::{
    EEXIST, EINVAL, ENAMETOOLONG, ENOENT, ENOTEMPTY, ESTALE, RENAME_EXCHANGE, RENAME_NOREPLACE, S_IFDIR, S_IFMT,
};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::SystemTime;

/// The inode number of the root directory.
pub const ROOT_INODE: u64 = 1;
/// The greatest length of a name in a directory.
pub const MAX_NAME_BYTES: usize = 255;
/// The most components that a reported path has.
const MAX_PATH_DEPTH: usize = 256;
const RULES: &PersistenceRules = FileSystem::Ext4.rules();

/// The result of a file system operation, whose error is an `errno` value.
pub type FsResult<T = ()> = Result<T, i32>;

/// The ids of the user and the group that own a file.
#[derive(Clone, Copy)]
pub struct FileOwner {
    pub user: u32,
    pub group: u32,
}

/// The positions up to which a sync of one inode commits the journal.
#[derive(Default)]
pub(super) struct SyncNeeds {
    full: u64,
    /// The position for `fdatasync`, which the file's latest size and blocks need too.
    pub data: u64,
}

/// A file, directory, symbolic link or special file, apart from its names.
pub struct FuseInode {
    /// The file type and the permission bits, as in `st_mode`.
    pub mode: u32,
    pub owner: FileOwner,
    pub modified: SystemTime,
    /// The number of directory entries that name this inode.
    pub links: u32,
    /// The data of a file, or the target of a symbolic link.
    pub content: SimulatedDiskFileContent,
    /// A directory's names, each with its inode number.
    pub entries: BTreeMap<OsString, u64>,
    pub(super) sync_needs: SyncNeeds,
    /// The directory of the inode's most recent link. It is 0 for the root.
    pub parent: u64,
    /// The name of the inode's most recent link.
    pub(super) name: OsString,
    /// The references from the caller and from unsaved changes, which keep an inode without links alive.
    pub(super) references: u64,
    /// The number of open file handles.
    pub(super) handles: u32,
}

/// A file system in memory that remembers what has been synced, and so can simulate a power loss.
pub struct PowerLossMemoryFileSystem {
    /// Every live inode, by number. Numbers are never reused.
    pub inodes: FxHashMap<u64, FuseInode>,
    last_inode: u64,
    pub used_blocks: u64,
    /// The changes of metadata that ext4 could lose.
    pub(super) journal: MetadataJournal,
    /// The changes of names that POSIX allows to be lost, if they are tracked.
    pub(super) posix_journal: Option<MetadataJournal>,
    /// The source of modification times.
    clock: fn() -> SystemTime,
}

impl FuseInode {
    fn new(mode: u32, owner: FileOwner, modified: SystemTime) -> Self {
        Self {
            mode,
            owner,
            modified,
            links: 0,
            content: SimulatedDiskFileContent::default(),
            entries: BTreeMap::new(),
            sync_needs: SyncNeeds::default(),
            parent: 0,
            name: OsString::new(),
            references: 0,
            handles: 0,
        }
    }

    /// Counts the blocks that the inode takes. A deleted file takes space for as long as it is open.
    fn used_blocks(&self) -> u64 {
        if self.links > 0 || self.handles > 0 { self.content.blocks().len() as u64 } else { 0 }
    }

    pub fn is_directory(&self) -> bool {
        self.mode & S_IFMT == S_IFDIR
    }
}

impl PowerLossMemoryFileSystem {
    /// Makes an empty file system whose root belongs to `owner`. A power loss can follow the rules of POSIX only if
    /// `tracks_posix` is set, which keeps each deleted file in memory until its own directory is synced.
    pub fn new(owner: FileOwner, tracks_posix: bool, clock: fn() -> SystemTime) -> Self {
        let root = FuseInode { links: 1, ..FuseInode::new(S_IFDIR | 0o755, owner, clock()) };
        let inodes = FxHashMap::from_iter([(ROOT_INODE, root)]);
        let (journal, posix_journal) = (MetadataJournal::default(), tracks_posix.then(MetadataJournal::default));
        Self { inodes, last_inode: ROOT_INODE, used_blocks: 0, journal, posix_journal, clock }
    }

    pub fn inode(&mut self, number: u64) -> FsResult<&mut FuseInode> {
        self.inodes.get_mut(&number).ok_or(ESTALE)
    }

    /// Returns the path of an inode's most recent link, relative to the root.
    pub fn path(&self, number: u64) -> PathBuf {
        let below_root = |number: u64| self.inodes.get(&number).filter(|_| number != ROOT_INODE);
        let ancestors = std::iter::successors(below_root(number), |inode| below_root(inode.parent));
        let names: Vec<_> = ancestors.take(MAX_PATH_DEPTH).map(|inode| &inode.name).collect();
        names.into_iter().rev().collect()
    }

    /// Returns the inode number that `name` has in a directory.
    pub fn lookup(&mut self, directory: u64, name: &OsStr) -> FsResult<u64> {
        self.inode(directory)?.entries.get(name).copied().ok_or(ENOENT)
    }

    /// Adds `change` to an inode's reference count, and frees the inode once it has neither references nor links.
    pub fn adjust_references(&mut self, number: u64, change: i64) {
        let Some(inode) = self.inodes.get_mut(&number) else { return };
        inode.references = inode.references.saturating_add_signed(change);
        if inode.references == 0 && inode.links == 0 {
            // The kernel may forget a file before it reports that the file was closed.
            self.used_blocks -= inode.used_blocks();
            self.inodes.remove(&number);
        }
    }

    /// Applies `change` to an inode, and keeps `used_blocks` up to date.
    fn update_inode(&mut self, number: u64, change: impl FnOnce(&mut FuseInode)) -> FsResult {
        let inode = self.inode(number)?;
        let before = inode.used_blocks();
        change(inode);
        let after = inode.used_blocks();
        self.used_blocks = self.used_blocks + after - before;
        Ok(())
    }

    /// Applies `change` to a file's data, and updates its modification time.
    fn update_content(&mut self, number: u64, change: impl FnOnce(&mut SimulatedDiskFileContent)) -> FsResult {
        let now = (self.clock)();
        self.update_inode(number, |inode| {
            change(&mut inode.content);
            inode.modified = now;
        })
    }

    pub fn write(&mut self, number: u64, offset: u64, bytes: &[u8]) -> FsResult {
        let content = &self.inode(number)?.content;
        let (old_size, end) = (content.size(), offset + bytes.len() as u64);
        let size_in_block = end.min(old_size.next_multiple_of(BLOCK_SIZE));
        let grows_in_block = size_in_block > old_size.max(offset) && content.is_on_disk(old_size);
        let allocates = split_into_blocks(offset, bytes.len()).any(|span| !content.is_on_disk(span.block * BLOCK_SIZE));
        self.update_content(number, |content| content.write(offset, bytes))?;
        if grows_in_block && RULES.journals_size_within_block {
            self.journal_size(number, size_in_block, 0);
        }
        if end > old_size || allocates {
            self.note_change(number, MetadataRole::Size);
        }
        Ok(())
    }

    /// Truncates a file to `size` bytes, or extends it with a hole.
    pub fn resize(&mut self, number: u64, size: u64) -> FsResult {
        let (old_size, old_blocks) = (self.inode(number)?.content.size(), self.used_blocks);
        self.update_content(number, |content| content.resize(size))?;
        if size != old_size {
            self.journal_size(number, size, old_blocks - self.used_blocks);
        }
        Ok(())
    }

    /// Allocates the blocks of a byte range without changing the file's bytes or size.
    pub fn allocate(&mut self, number: u64, offset: u64, length: usize) -> FsResult {
        self.update_content(number, |content| content.allocate(offset, length))
    }

    /// Adds `change` to the number of an inode's open file handles.
    pub fn adjust_handles(&mut self, number: u64, change: i32) -> FsResult {
        self.update_inode(number, |inode| inode.handles = inode.handles.saturating_add_signed(change))
    }

    /// Gives a file a further name.
    pub fn link(&mut self, directory: u64, name: &OsStr, number: u64) -> FsResult {
        self.set_entries(&[(directory, name, Some(number))])
    }

    /// Makes one atomic change to directories. Each entry is a directory, a name, and its new inode or `None`.
    fn set_entries(&mut self, entries: &[(u64, &OsStr, Option<u64>)]) -> FsResult {
        for &(directory, name, target) in entries {
            if name.len() > MAX_NAME_BYTES {
                return Err(ENAMETOOLONG);
            }
            target.into_iter().chain([directory]).try_for_each(|number| self.inode(number).map(drop))?;
        }
        let (now, used_blocks) = ((self.clock)(), self.used_blocks);
        let mut previous = Vec::new();
        for &(directory, name, target) in entries {
            let parent = self.inode(directory)?;
            parent.modified = now;
            let old = match target {
                Some(target) => parent.entries.insert(name.into(), target),
                None => parent.entries.remove(name),
            };
            if let Some(target) = target {
                let inode = self.inode(target)?;
                (inode.parent, inode.name) = (directory, name.into());
                self.adjust_links(target, 1)?;
            }
            if let Some(old) = old {
                self.adjust_references(old, 1 + i64::from(self.posix_journal.is_some()));
                self.adjust_links(old, -1)?;
            }
            previous.push(PreviousEntry { directory, name: name.into(), inode: old });
        }

        let unlinked: Vec<_> = previous.iter().filter_map(|entry| entry.inode).collect();
        let (change, retained_blocks) = (MetadataChange::Names(previous), used_blocks.saturating_sub(self.used_blocks));
        if let Some(journal) = &mut self.posix_journal {
            journal.push(change.clone(), retained_blocks);
        }
        self.journal.push(change, retained_blocks);
        for number in entries.iter().filter_map(|entry| entry.2).chain(unlinked) {
            self.note_change(number, MetadataRole::Naming);
        }
        entries.iter().for_each(|entry| self.note_change(entry.0, MetadataRole::Entry));
        self.commit(0);
        Ok(())
    }

    fn journal_size(&mut self, number: u64, size: u64, retained_blocks: u64) {
        self.journal.push(MetadataChange::Size { inode: number, size }, retained_blocks);
        self.note_change(number, MetadataRole::Size);
        self.commit(0);
    }

    /// Notes that a change to an inode follows all that is in the journal, so that a sync that saves it commits that.
    fn note_change(&mut self, number: u64, role: MetadataRole) {
        let Some(FuseInode { sync_needs, .. }) = self.inodes.get_mut(&number) else { return };
        for (position, is_data_only) in [(&mut sync_needs.full, false), (&mut sync_needs.data, true)] {
            if RULES.sync_saves(role, is_data_only) {
                *position = self.journal.end();
            }
        }
    }

    /// Saves the journal's changes up to a position, and the oldest changes of a journal that holds too much.
    fn commit(&mut self, position: u64) {
        while let Some(change) = self.journal.pop_before(position) {
            self.save(&change);
        }
        while let Some(change) = self.posix_journal.as_mut().and_then(|journal| journal.pop_before(0)) {
            self.save(&change);
        }
    }

    /// Carries out on the disk a change that has left a journal.
    fn save(&mut self, change: &MetadataChange) {
        if let MetadataChange::Size { inode, size } = *change
            && let Some(file) = self.inodes.get_mut(&inode)
        {
            file.content.save_size(size);
        }
        for unlinked in change.previous_entries().iter().filter_map(|entry| entry.inode) {
            self.adjust_references(unlinked, -1);
        }
    }

    fn adjust_links(&mut self, number: u64, change: i32) -> FsResult {
        self.update_inode(number, |inode| inode.links = inode.links.saturating_add_signed(change))
    }

    /// Makes an inode with the type and permissions in `mode`, links it into a directory, and returns its number.
    /// `content` is the target of a symbolic link, which is saved together with the link.
    pub fn create(
        &mut self,
        directory: u64,
        name: &OsStr,
        mode: u32,
        owner: FileOwner,
        content: &[u8],
    ) -> FsResult<u64> {
        if self.lookup(directory, name).is_ok() {
            return Err(EEXIST);
        }
        self.last_inode += 1;
        let (number, mut inode) = (self.last_inode, FuseInode::new(mode, owner, (self.clock)()));
        inode.content.write(0, content);
        inode.content.sync();
        self.inodes.insert(number, inode);
        self.link(directory, name, number).inspect_err(|_| self.adjust_references(number, 0))?;
        self.note_change(number, MetadataRole::Creation);
        Ok(number)
    }

    /// Removes the name of a file or of an empty directory.
    pub fn remove(&mut self, directory: u64, name: &OsStr) -> FsResult {
        let number = self.lookup(directory, name)?;
        if self.inode(number)?.entries.is_empty() {
            self.set_entries(&[(directory, name, None)])
        } else {
            Err(ENOTEMPTY)
        }
    }

    /// Moves an entry as `renameat2` does. `from` and `to` are each a directory and a name in it.
    pub fn rename(&mut self, from: (u64, &OsStr), to: (u64, &OsStr), flags: u32) -> FsResult {
        let ((from_directory, from_name), (to_directory, to_name)) = (from, to);
        let moved = self.lookup(from_directory, from_name)?;
        let replaced = self.lookup(to_directory, to_name).ok();
        if flags & !(RENAME_EXCHANGE | RENAME_NOREPLACE) != 0 {
            return Err(EINVAL);
        }
        match replaced {
            Some(_) if flags == RENAME_NOREPLACE => Err(EEXIST),
            Some(other) if flags == RENAME_EXCHANGE => {
                self.set_entries(&[(to_directory, to_name, Some(moved)), (from_directory, from_name, Some(other))])
            }
            Some(other) if !self.inode(other)?.entries.is_empty() => Err(ENOTEMPTY),
            _ => {
                let content = &self.inode(moved)?.content;
                if replaced.is_some() && RULES.size_precedes_replacement && content.has_unsaved_size() {
                    let size = content.size();
                    self.journal_size(moved, size, 0);
                }
                self.set_entries(&[(to_directory, to_name, Some(moved)), (from_directory, from_name, None)])
            }
        }
    }

    /// Does what `fsync` does to a file or a directory, or `fdatasync` if `is_data_only` is set.
    pub fn sync(&mut self, number: u64, is_data_only: bool) -> FsResult {
        let inode = self.inode(number)?;
        let needed = if is_data_only { inode.sync_needs.data } else { inode.sync_needs.full };
        if inode.is_directory() {
            let saved = self.posix_journal.as_mut().map(|journal| journal.extract_directory(number));
            saved.iter().flatten().for_each(|change| self.save(change));
            self.commit(if RULES.directory_sync_saves_all_metadata { self.journal.end() } else { needed });
        } else {
            self.commit(needed);
        }
        // The commit frees an inode that has neither links nor other references.
        self.inodes.get_mut(&number).into_iter().for_each(|inode| inode.content.sync());
        Ok(())
    }

    /// Does what a failed `fsync` does on Linux: a file's unsynced bytes can still be read, but no later sync saves them.
    pub fn fail_sync(&mut self, number: u64) -> FsResult {
        self.inode(number).map(|inode| inode.content.fail_sync())
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_blocks * BLOCK_SIZE
    }
}
