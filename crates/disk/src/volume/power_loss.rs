//! A power loss of the live file system: its settings, its effect and its report.

use super::content::TornWrites;
use super::file_system::{FuseInode, PowerLossMemoryFileSystem, ROOT_INODE};
use super::journal::{MetadataChange, PreviousEntry};
use rng::SeededRng;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

/// Which unsynced changes to directories a power loss undoes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum LostNames {
    None,
    /// Those that ext4 could lose.
    #[default]
    Ext4,
    /// Those that POSIX allows to be lost. The file system must have been made to track them.
    Posix,
}

/// How a power loss treats what was not synced. By default it loses all that ext4 could.
#[derive(Default)]
pub struct PowerLossOptions {
    /// The generator that picks the unsynced changes that survive. Without one, none does.
    pub torn_writes: Option<SeededRng>,
    pub lost_names: LostNames,
}

/// What a power loss destroyed. It prints as the evidence of the fault.
#[derive(Debug, Default, PartialEq)]
pub struct PowerLossReport {
    /// The bytes that were cut off files or went back to an older value.
    pub lost_bytes: u64,
    /// The number of files that lost any bytes.
    pub damaged_files: usize,
    /// The path of the file that lost the most bytes.
    pub most_damaged_file: Option<PathBuf>,
    /// The number of directory entries that went back to an older state.
    pub reverted_entries: usize,
}

impl fmt::Display for PowerLossReport {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "dropped {} unsynced bytes in {} files", self.lost_bytes, self.damaged_files)?;
        if let Some(path) = &self.most_damaged_file {
            write!(formatter, ", most in {}", path.display())?;
        }
        if self.reverted_entries > 0 {
            write!(formatter, ", and {} directory entries", self.reverted_entries)?;
        }
        Ok(())
    }
}

impl PowerLossMemoryFileSystem {
    /// Simulates a power loss. What survives it counts as synced, and all references and file handles are gone.
    pub fn lose_power(
        &mut self,
        PowerLossOptions { mut torn_writes, lost_names }: PowerLossOptions,
    ) -> PowerLossReport {
        let (start, end) = (self.journal.start(), self.journal.end());
        let changes = std::mem::take(&mut self.journal).into_changes();
        let draw_cut = |rng: &mut SeededRng| start + rng.below(end - start + 1);
        let shared_cut = torn_writes.as_mut().map_or(start, draw_cut);

        // The position in the journal up to which each file's size survives. Only ext4 orders those of different files.
        let mut numbers: Vec<_> = self.inodes.keys().copied().collect();
        numbers.sort_unstable();
        let mut cut_of_file = || match &mut torn_writes {
            Some(rng) if lost_names != LostNames::Ext4 => {
                if rng.chance(0.5) {
                    end
                } else {
                    draw_cut(rng)
                }
            }
            _ => shared_cut,
        };
        let cuts: FxHashMap<_, _> = numbers.iter().map(|&number| (number, cut_of_file())).collect();
        for (position, change) in (start..).zip(&changes) {
            if let MetadataChange::Size { inode, size } = *change
                && let Some(file) = self.inodes.get_mut(&inode).filter(|_| position < cuts[&inode])
            {
                file.content.save_size(size);
            }
        }

        let mut losses = Vec::new();
        for number in numbers {
            let inode = self.inodes.get_mut(&number).expect("the numbers are those of the inodes");
            let tearing = torn_writes.as_mut().map(|rng| TornWrites {
                rng,
                may_allocate: inode.sync_needs.data <= cuts[&number],
                tears_new_blocks: lost_names != LostNames::Ext4,
            });
            let lost_bytes = inode.content.lose_power(tearing);
            losses.extend((lost_bytes > 0 && inode.links > 0).then_some((lost_bytes, number)));
        }
        let most_damaged_file = losses.iter().max().map(|&(_, number)| self.path(number));

        let lost_under_posix = self.posix_journal.as_mut().map(|journal| std::mem::take(journal).into_changes());
        let reverted_entries = self.undo_names(match lost_names {
            LostNames::None => &[],
            LostNames::Ext4 => &changes[(shared_cut - start) as usize..],
            LostNames::Posix => lost_under_posix.as_deref().expect("the file system tracks what POSIX may lose"),
        });
        self.keep_only_reachable_inodes();
        let lost_bytes = losses.iter().map(|(bytes, _)| bytes).sum();
        PowerLossReport { lost_bytes, damaged_files: losses.len(), most_damaged_file, reverted_entries }
    }

    /// Undoes changes of names, and counts the entries that differ afterwards. Link counts are left wrong.
    fn undo_names(&mut self, changes: &[MetadataChange]) -> usize {
        let mut oldest = FxHashMap::default();
        for PreviousEntry { directory, name, inode } in changes.iter().flat_map(MetadataChange::previous_entries) {
            oldest.entry((directory, name)).or_insert(*inode);
        }
        let mut reverted = 0;
        for ((directory, name), previous) in oldest {
            let Some(directory) = self.inodes.get_mut(directory) else { continue };
            let current = match previous {
                Some(number) => directory.entries.insert(name.clone(), number),
                None => directory.entries.remove(name),
            };
            reverted += usize::from(current != previous);
        }
        reverted
    }

    /// Frees the inodes that cannot be reached from the root, and counts the links and blocks of the others anew.
    fn keep_only_reachable_inodes(&mut self) {
        let mut unvisited = std::mem::take(&mut self.inodes);
        self.used_blocks = 0;
        let mut pending_links = vec![(0, OsString::new(), ROOT_INODE)];
        while let Some((parent, name, number)) = pending_links.pop() {
            if let Some(inode) = unvisited.remove(&number) {
                pending_links.extend(inode.entries.iter().map(|(name, &child)| (number, name.clone(), child)));
                self.used_blocks += inode.content.blocks().len() as u64;
                let sync_needs = Default::default();
                self.inodes.insert(
                    number,
                    FuseInode { links: 0, references: 0, handles: 0, sync_needs, parent, name, ..inode },
                );
            }
            self.inodes.get_mut(&number).expect("a change keeps the inodes that it unlinked").links += 1;
        }
    }
}
