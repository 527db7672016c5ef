//! What each file system promises about the order in which changes reach the disk, with its default mount options.
//!
//! All four have these rules in common. A sector, a change of size and an operation on names are each atomic. Changes
//! to one sector, to one file's size or to one name arrive in order. Syncing a file saves its bytes and its size, and
//! syncing a directory saves its entries.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The number of bytes in a block, the unit in which files take space.
pub const BLOCK_SIZE: u64 = 4096;
/// The number of bytes that a disk writes atomically: a power loss never tears a sector.
pub const SECTOR_SIZE: usize = 512;

/// A file system whose behaviour in a power loss is modelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[derive(strum::Display, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum FileSystem {
    Ext4,
    Xfs,
    Btrfs,
    /// Any file system that keeps the promises of POSIX and no others.
    Posix,
}

/// How changes to names, permissions and explicit sizes are ordered among themselves.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MetadataOrder {
    /// Only changes to the same thing are ordered.
    Unordered,
    /// The changes arrive in order, so a sync that saves one saves all before it.
    Journal,
    /// The changes arrive in order, except that a sync saves those of its own file ahead of the rest, in a log.
    JournalWithSyncLog,
}

/// What must be on the disk before the size that an append gives a file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SizeFollows {
    Nothing,
    /// At least one of the file's unsynced blocks. The model requires it only where there is just one.
    AnyBlock,
    /// The block in which the file then ends. A call that sets the size follows all earlier appends.
    LastBlock,
}

/// How a change of metadata concerns one file or directory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MetadataRole {
    /// The change created it.
    Creation,
    /// The change gave it a further name, or took one away.
    Naming,
    /// It is a directory, and the change is to one of its entries.
    Entry,
    Size,
    Mode,
}

/// The rules in which file systems differ.
pub(crate) struct PersistenceRules {
    pub metadata_order: MetadataOrder,
    /// Whether every write goes to a new block. It is then atomic for each block, and follows earlier metadata.
    pub is_copy_on_write: bool,
    pub size_follows: SizeFollows,
    /// Whether an append that ends in a block which is on the disk puts its size in the journal at once.
    pub journals_size_within_block: bool,
    /// Whether the size of a file precedes a rename of it over another file. Its bytes still need not.
    pub size_precedes_replacement: bool,
    /// Whether appended bytes that did not arrive can read as anything, and not only as zeros.
    pub exposes_garbage: bool,
    /// Whether syncing any directory saves all metadata.
    pub directory_sync_saves_all_metadata: bool,
    /// The changes that `fsync` saves.
    saved_by_sync: &'static [MetadataRole],
    /// The changes that `fdatasync`, `msync` and `O_DSYNC` save.
    saved_by_data_sync: &'static [MetadataRole],
}

impl PersistenceRules {
    /// Whether syncing a file saves a change that concerns it in this way.
    pub fn sync_saves(&self, role: MetadataRole, is_data_only: bool) -> bool {
        if is_data_only { self.saved_by_data_sync } else { self.saved_by_sync }.contains(&role)
    }
}

impl FileSystem {
    pub const ALL: [Self; 4] = [Self::Ext4, Self::Xfs, Self::Btrfs, Self::Posix];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub(crate) const fn rules(self) -> &'static PersistenceRules {
        use MetadataRole::{Creation, Entry, Mode, Naming, Size};
        const EVERY_ROLE: &[MetadataRole] = &[Creation, Naming, Entry, Size, Mode];
        match self {
            // With `dioread_nolock`, the default since Linux 5.6, a commit does not wait for the data of new blocks:
            // they read as zeros until a later commit. `auto_da_alloc` starts to write a file that replaces another,
            // which puts only its size ahead of the rename.
            Self::Ext4 => &PersistenceRules {
                metadata_order: MetadataOrder::Journal,
                is_copy_on_write: false,
                size_follows: SizeFollows::Nothing,
                journals_size_within_block: true,
                size_precedes_replacement: true,
                exposes_garbage: false,
                directory_sync_saves_all_metadata: true,
                saved_by_sync: EVERY_ROLE,
                saved_by_data_sync: &[Creation, Entry, Size],
            },
            // The size is logged when the write of the data has completed (`xfs_setfilesize`).
            Self::Xfs => &PersistenceRules {
                metadata_order: MetadataOrder::Journal,
                is_copy_on_write: false,
                size_follows: SizeFollows::LastBlock,
                journals_size_within_block: false,
                size_precedes_replacement: false,
                exposes_garbage: false,
                directory_sync_saves_all_metadata: false,
                saved_by_sync: EVERY_ROLE,
                saved_by_data_sync: EVERY_ROLE,
            },
            // With `no-holes`, the completion of any write records the size that the file has by then
            // (`btrfs_inode_safe_disk_i_size_write`). A commit has not waited for replacing files since Linux 3.17.
            Self::Btrfs => &PersistenceRules {
                metadata_order: MetadataOrder::JournalWithSyncLog,
                is_copy_on_write: true,
                size_follows: SizeFollows::AnyBlock,
                journals_size_within_block: false,
                size_precedes_replacement: false,
                exposes_garbage: false,
                directory_sync_saves_all_metadata: false,
                saved_by_sync: EVERY_ROLE,
                saved_by_data_sync: EVERY_ROLE,
            },
            Self::Posix => &PersistenceRules {
                metadata_order: MetadataOrder::Unordered,
                is_copy_on_write: false,
                size_follows: SizeFollows::Nothing,
                journals_size_within_block: false,
                size_precedes_replacement: false,
                exposes_garbage: true,
                directory_sync_saves_all_metadata: false,
                saved_by_sync: &[Entry, Size, Mode],
                saved_by_data_sync: &[Entry, Size],
            },
        }
    }
}

/// A set of file systems. It prints as their names, separated by commas.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<FileSystem>", into = "Vec<FileSystem>")]
pub struct FileSystemSet(u8);

impl FileSystemSet {
    pub const ALL: Self = Self((1 << FileSystem::ALL.len()) - 1);

    pub fn contains(self, file_system: FileSystem) -> bool {
        self.0 & 1 << file_system as u8 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = FileSystem> {
        FileSystem::ALL.into_iter().filter(move |&file_system| self.contains(file_system))
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether the set has a file system that people use, and not only [`FileSystem::Posix`].
    pub fn has_real(self) -> bool {
        self.iter().any(|file_system| file_system != FileSystem::Posix)
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl FromIterator<FileSystem> for FileSystemSet {
    fn from_iter<I: IntoIterator<Item = FileSystem>>(file_systems: I) -> Self {
        Self(file_systems.into_iter().fold(0, |bits, file_system| bits | 1 << file_system as u8))
    }
}

impl From<Vec<FileSystem>> for FileSystemSet {
    fn from(file_systems: Vec<FileSystem>) -> Self {
        file_systems.into_iter().collect()
    }
}

impl From<FileSystemSet> for Vec<FileSystem> {
    fn from(set: FileSystemSet) -> Self {
        set.iter().collect()
    }
}

impl fmt::Display for FileSystemSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.iter().map(FileSystem::name).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for FileSystemSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_set().entries(self.iter()).finish()
    }
}
