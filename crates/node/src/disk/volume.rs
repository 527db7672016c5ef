//! The files and directories of a disk, in memory. The kernel has checked permissions and types before it asks.

use super::block::BLOCK_SIZE;
use super::content::FileContent;
use libc::*;
use rng::SeededRng;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::SystemTime;

pub const ROOT_INODE: u64 = 1;

/// The error is an `errno`.
pub type FsResult<T = ()> = Result<T, i32>;

pub struct Inode {
    /// With its type.
    pub mode: u32,
    pub owner: [u32; 2],
    pub modified: SystemTime,
    pub links: u32,
    /// Of a file or a symbolic link.
    pub content: FileContent,
    /// Of a directory, with the inode that each name had when it was last synced, if that was another.
    pub entries: BTreeMap<OsString, u64>,
    synced_entries: BTreeMap<OsString, Option<u64>>,
    /// Its directory and its name, or those of its latest link.
    pub parent_and_name: (u64, OsString),
    /// How often the kernel and the synced entries refer to it.
    references: u64,
    /// How often it is open.
    handles: u32,
}

pub struct MemoryFileSystem {
    pub inodes: FxHashMap<u64, Inode>,
    last_inode: u64,
    pub used_blocks: u64,
    /// Whether a power loss may have to undo changes to directories.
    tracks_entries: bool,
}

impl Inode {
    fn new(mode: u32, owner: [u32; 2]) -> Self {
        let (links, content, entries, synced_entries, place, references, handles) = Default::default();
        let modified = SystemTime::now();
        Self {
            mode,
            owner,
            modified,
            links,
            content,
            entries,
            synced_entries,
            parent_and_name: place,
            references,
            handles,
        }
    }

    /// A file without a name takes room for as long as it is open.
    fn used_blocks(&self) -> u64 {
        if self.links > 0 || self.handles > 0 { self.content.blocks().len() as u64 } else { 0 }
    }

    pub fn is_directory(&self) -> bool {
        self.mode & S_IFMT == S_IFDIR
    }
}

impl MemoryFileSystem {
    pub fn new(owner: [u32; 2], tracks_entries: bool) -> Self {
        let root = Inode { links: 1, ..Inode::new(S_IFDIR | 0o755, owner) };
        Self {
            inodes: [(ROOT_INODE, root)].into_iter().collect(),
            last_inode: ROOT_INODE,
            used_blocks: 0,
            tracks_entries,
        }
    }

    pub fn inode(&mut self, number: u64) -> FsResult<&mut Inode> {
        self.inodes.get_mut(&number).ok_or(ESTALE)
    }

    /// From the root.
    pub fn path(&self, number: u64) -> PathBuf {
        let place =
            |number: u64| self.inodes.get(&number).filter(|_| number != ROOT_INODE).map(|inode| &inode.parent_and_name);
        let names: Vec<_> = std::iter::successors(place(number), |(parent, _)| place(*parent)).take(256).collect();
        names.into_iter().rev().map(|(_, name)| name).collect()
    }

    pub fn lookup(&mut self, directory: u64, name: &OsStr) -> FsResult<u64> {
        self.inode(directory)?.entries.get(name).copied().ok_or(ENOENT)
    }

    /// Changes by how often it is referred to, and frees it if nothing does any more.
    pub fn adjust_references(&mut self, number: u64, change: i64) {
        let Ok(inode) = self.inode(number) else { return };
        inode.references = inode.references.saturating_add_signed(change);
        if inode.references == 0 && inode.links == 0 {
            // The kernel may forget a file before it has told of its closing.
            let _ = self.adjust_handles(number, i32::MIN).and_then(|()| self.sync(number));
            self.inodes.remove(&number);
        }
    }

    /// Keeps count of the room that a change takes or frees.
    fn update_inode(&mut self, number: u64, change: impl FnOnce(&mut Inode)) -> FsResult {
        let inode = self.inode(number)?;
        let before = inode.used_blocks();
        change(inode);
        let after = inode.used_blocks();
        self.used_blocks = self.used_blocks + after - before;
        Ok(())
    }

    pub fn update_content(&mut self, number: u64, change: impl FnOnce(&mut FileContent)) -> FsResult {
        self.update_inode(number, |inode| {
            change(&mut inode.content);
            inode.modified = SystemTime::now();
        })
    }

    pub fn adjust_handles(&mut self, number: u64, change: i32) -> FsResult {
        self.update_inode(number, |inode| inode.handles = inode.handles.saturating_add_signed(change))
    }

    /// Gives a name another inode, or none.
    pub fn set_entry(&mut self, directory: u64, name: &OsStr, target: Option<u64>) -> FsResult {
        if name.len() > 255 {
            return Err(ENAMETOOLONG);
        }
        let (tracks_entries, parent) = (self.tracks_entries, self.inode(directory)?);
        parent.modified = SystemTime::now();
        let old = match target {
            Some(target) => parent.entries.insert(name.into(), target),
            None => parent.entries.remove(name),
        };
        let is_remembered = tracks_entries && !parent.synced_entries.contains_key(name);
        parent.synced_entries.extend(is_remembered.then(|| (name.into(), old)));
        if let Some(target) = target {
            self.inode(target)?.parent_and_name = (directory, name.into());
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

    pub fn create(&mut self, directory: u64, name: &OsStr, mode: u32, owner: [u32; 2]) -> FsResult<u64> {
        self.lookup(directory, name).map_or(Ok(()), |_| Err(EEXIST))?;
        self.last_inode += 1;
        self.inodes.insert(self.last_inode, Inode::new(mode, owner));
        self.set_entry(directory, name, Some(self.last_inode)).map(|()| self.last_inode)
    }

    pub fn remove(&mut self, directory: u64, name: &OsStr) -> FsResult {
        let number = self.lookup(directory, name)?;
        if self.inode(number)?.entries.is_empty() { self.set_entry(directory, name, None) } else { Err(ENOTEMPTY) }
    }

    pub fn rename(&mut self, from: (u64, &OsStr), to: (u64, &OsStr), flags: u32) -> FsResult {
        let (moved, replaced) = (self.lookup(from.0, from.1)?, self.lookup(to.0, to.1).ok());
        let swapped = replaced.filter(|_| flags == RENAME_EXCHANGE);
        match replaced {
            _ if flags & !(RENAME_EXCHANGE | RENAME_NOREPLACE) != 0 => return Err(EINVAL),
            Some(_) if flags == RENAME_NOREPLACE => return Err(EEXIST),
            Some(replaced) if swapped.is_none() && !self.inode(replaced)?.entries.is_empty() => return Err(ENOTEMPTY),
            _ => {}
        }
        swapped.into_iter().for_each(|swapped| self.adjust_references(swapped, 1));
        self.set_entry(to.0, to.1, Some(moved))?;
        self.set_entry(from.0, from.1, swapped)?;
        swapped.into_iter().for_each(|swapped| self.adjust_references(swapped, -1));
        Ok(())
    }

    /// Makes a file's bytes, or a directory's names, outlast a power loss.
    pub fn sync(&mut self, number: u64) -> FsResult {
        let inode = self.inode(number)?;
        inode.content.sync();
        std::mem::take(&mut inode.synced_entries)
            .into_values()
            .flatten()
            .for_each(|old| self.adjust_references(old, -1));
        Ok(())
    }

    /// Moves what outlasts a power loss to a new volume, and says what did not.
    pub fn lose_power(&mut self, mut tears: Option<SeededRng>, drops_entries: bool) -> (Self, String) {
        let mut after = Self { inodes: FxHashMap::default(), used_blocks: 0, ..*self };
        let (mut bytes, mut files, mut names) = (0, Vec::new(), 0);
        let mut waiting = vec![(ROOT_INODE, Default::default())];
        while let Some((number, place)) = waiting.pop() {
            let Some(mut inode) = self.inodes.remove(&number) else {
                // A directory whose move was synced at just one end is in two places, and stays in the first.
                let (directory, name): (u64, OsString) = place;
                match after.inode(number).ok().filter(|inode| !inode.is_directory()) {
                    Some(file) => file.links += 1,
                    None => drop(after.inode(directory).map(|directory| directory.entries.remove(&name))),
                }
                continue;
            };
            for (name, old) in std::mem::take(&mut inode.synced_entries).into_iter().filter(|_| drops_entries) {
                let new = inode.entries.remove(&name);
                names += u64::from(new != old);
                inode.entries.extend(old.map(|old| (name, old)));
            }
            let lost = inode.content.lose_power(tears.as_mut());
            files.extend((lost > 0).then_some((lost, number)));
            bytes += lost;
            waiting.extend(inode.entries.iter().map(|(name, &child)| (child, (number, name.clone()))));
            after.used_blocks += inode.content.blocks().len() as u64;
            after.inodes.insert(number, Inode { links: 1, references: 0, handles: 0, parent_and_name: place, ..inode });
        }
        let most = files.iter().max().map(|&(_, number)| format!(", most in {}", after.path(number).display()));
        let names = if drops_entries { format!(", and {names} directory entries") } else { String::new() };
        let message =
            format!("dropped {bytes} unsynced bytes in {} files{}{names}", files.len(), most.unwrap_or_default());
        (after, message)
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_blocks * BLOCK_SIZE
    }
}
