//! The files and directories of the model.
//!
//! Permissions and file types are not checked here: the caller, usually the kernel, has done that before it asks.

use super::content::SimulatedDiskFileContent;
use super::power_loss::{PowerLossOptions, PowerLossReport};
use crate::rules::BLOCK_SIZE;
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

/// The result of a file system operation, whose error is an `errno` value.
pub type FsResult<T = ()> = Result<T, i32>;

/// The ids of the user and the group that own a file.
#[derive(Clone, Copy)]
pub struct FileOwner {
    pub user: u32,
    pub group: u32,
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
    /// The inode that each name had at the directory's last sync, for the names that have changed since.
    synced_entries: BTreeMap<OsString, Option<u64>>,
    /// The directory of the inode's most recent link. It is 0 for the root.
    pub parent: u64,
    /// The name of the inode's most recent link.
    name: OsString,
    /// The references from the caller and from `synced_entries`, which keep an inode without links alive.
    references: u64,
    /// The number of open file handles.
    handles: u32,
}

/// A file system in memory that remembers what has been synced, and so can simulate a power loss.
pub struct PowerLossMemoryFileSystem {
    /// Every live inode, by number. Numbers are never reused.
    pub inodes: FxHashMap<u64, FuseInode>,
    last_inode: u64,
    pub used_blocks: u64,
    /// Whether changes to directories are remembered, so that a power loss can undo them.
    tracks_entries: bool,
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
            synced_entries: BTreeMap::new(),
            parent: 0,
            name: OsString::new(),
            references: 0,
            handles: 0,
        }
    }

    /// Returns a directory's entries to their state at its last sync, and counts the names that change.
    fn revert_entries(&mut self) -> u64 {
        let mut changed = 0;
        for (name, synced) in std::mem::take(&mut self.synced_entries) {
            let current = match synced {
                Some(number) => self.entries.insert(name, number),
                None => self.entries.remove(&name),
            };
            changed += u64::from(current != synced);
        }
        changed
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
    /// Makes an empty file system whose root belongs to `owner`. A power loss can undo changes to directories only if
    /// `tracks_entries` is set, which keeps each deleted file in memory until its directory is synced.
    pub fn new(owner: FileOwner, tracks_entries: bool, clock: fn() -> SystemTime) -> Self {
        let root = FuseInode { links: 1, ..FuseInode::new(S_IFDIR | 0o755, owner, clock()) };
        let inodes = FxHashMap::from_iter([(ROOT_INODE, root)]);
        Self { inodes, last_inode: ROOT_INODE, used_blocks: 0, tracks_entries, clock }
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
        let Ok(inode) = self.inode(number) else { return };
        inode.references = inode.references.saturating_add_signed(change);
        if inode.references == 0 && inode.links == 0 {
            // The kernel may forget a file before it reports that the file was closed. Neither call can fail, since the
            // inode exists.
            let _ = self.adjust_handles(number, i32::MIN).and_then(|()| self.sync(number));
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
    pub fn update_content(&mut self, number: u64, change: impl FnOnce(&mut SimulatedDiskFileContent)) -> FsResult {
        let now = (self.clock)();
        self.update_inode(number, |inode| {
            change(&mut inode.content);
            inode.modified = now;
        })
    }

    /// Adds `change` to the number of an inode's open file handles.
    pub fn adjust_handles(&mut self, number: u64, change: i32) -> FsResult {
        self.update_inode(number, |inode| inode.handles = inode.handles.saturating_add_signed(change))
    }

    /// Links `name` in a directory to the inode `target`, replacing any earlier link. `None` removes the name.
    pub fn set_entry(&mut self, directory: u64, name: &OsStr, target: Option<u64>) -> FsResult {
        if name.len() > MAX_NAME_BYTES {
            return Err(ENAMETOOLONG);
        }
        let parent = self.inodes.get_mut(&directory).ok_or(ESTALE)?;
        parent.modified = (self.clock)();
        let old = match target {
            Some(target) => parent.entries.insert(name.into(), target),
            None => parent.entries.remove(name),
        };
        let is_remembered = self.tracks_entries && !parent.synced_entries.contains_key(name);
        if is_remembered {
            parent.synced_entries.insert(name.into(), old);
        }
        if let Some(target) = target {
            let inode = self.inode(target)?;
            inode.parent = directory;
            inode.name = name.into();
            self.adjust_links(target, 1)?;
        }
        if let Some(old) = old {
            self.adjust_links(old, -1)?;
            self.adjust_references(old, is_remembered.into());
        }
        Ok(())
    }

    fn adjust_links(&mut self, number: u64, change: i32) -> FsResult {
        self.update_inode(number, |inode| inode.links = inode.links.saturating_add_signed(change))
    }

    /// Makes an empty inode with the type and permissions in `mode`, links it into a directory, and returns its number.
    pub fn create(&mut self, directory: u64, name: &OsStr, mode: u32, owner: FileOwner) -> FsResult<u64> {
        if self.lookup(directory, name).is_ok() {
            return Err(EEXIST);
        }
        self.last_inode += 1;
        self.inodes.insert(self.last_inode, FuseInode::new(mode, owner, (self.clock)()));
        self.set_entry(directory, name, Some(self.last_inode)).map(|()| self.last_inode)
    }

    /// Removes the name of a file or of an empty directory.
    pub fn remove(&mut self, directory: u64, name: &OsStr) -> FsResult {
        let number = self.lookup(directory, name)?;
        if self.inode(number)?.entries.is_empty() { self.set_entry(directory, name, None) } else { Err(ENOTEMPTY) }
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
                // The reference keeps the other inode alive while it has no name.
                self.adjust_references(other, 1);
                self.set_entry(to_directory, to_name, Some(moved))?;
                self.set_entry(from_directory, from_name, Some(other))?;
                self.adjust_references(other, -1);
                Ok(())
            }
            Some(other) if !self.inode(other)?.entries.is_empty() => Err(ENOTEMPTY),
            _ => {
                self.set_entry(to_directory, to_name, Some(moved))?;
                self.set_entry(from_directory, from_name, None)
            }
        }
    }

    /// Makes a file's data, or a directory's entries, survive a power loss.
    pub fn sync(&mut self, number: u64) -> FsResult {
        let inode = self.inode(number)?;
        inode.content.sync();
        for replaced in std::mem::take(&mut inode.synced_entries).into_values().flatten() {
            self.adjust_references(replaced, -1);
        }
        Ok(())
    }

    /// Simulates a power loss. What survives it counts as synced, and all references and file handles are gone.
    pub fn lose_power(
        &mut self,
        PowerLossOptions { mut torn_writes, drops_entries }: PowerLossOptions,
    ) -> PowerLossReport {
        // Only the inodes that can still be reached from the root are moved back.
        let mut unvisited = std::mem::take(&mut self.inodes);
        self.used_blocks = 0;
        let mut reverted_entries = 0;
        let mut losses = Vec::new();
        let mut pending_links = vec![(0, OsString::new(), ROOT_INODE)];
        while let Some((parent, name, number)) = pending_links.pop() {
            let Some(mut inode) = unvisited.remove(&number) else {
                self.recover_further_link(parent, &name, number);
                continue;
            };
            if drops_entries {
                reverted_entries += inode.revert_entries();
            }
            inode.synced_entries.clear();
            let lost_bytes = inode.content.lose_power(torn_writes.as_mut());
            if lost_bytes > 0 {
                losses.push((lost_bytes, number));
            }
            pending_links.extend(inode.entries.iter().map(|(name, &child)| (number, name.clone(), child)));
            self.used_blocks += inode.content.blocks().len() as u64;
            self.inodes.insert(number, FuseInode { links: 1, references: 0, handles: 0, parent, name, ..inode });
        }
        PowerLossReport {
            lost_bytes: losses.iter().map(|(bytes, _)| bytes).sum(),
            damaged_files: losses.len(),
            most_damaged_file: losses.iter().max().map(|&(_, number)| self.path(number)),
            reverted_entries: drops_entries.then_some(reverted_entries),
        }
    }

    /// Handles a surviving entry for an inode that has been recovered already. For a file, that is a hard link. A
    /// directory has two entries if its move was synced at only one end, and keeps the one that was found first.
    fn recover_further_link(&mut self, parent: u64, name: &OsStr, number: u64) {
        if let Some(file) = self.inodes.get_mut(&number).filter(|inode| !inode.is_directory()) {
            file.links += 1;
        } else if let Some(directory) = self.inodes.get_mut(&parent) {
            directory.entries.remove(name);
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_blocks * BLOCK_SIZE
    }
}
