//! A model of what a file system keeps after a power loss. It opens no files.
//!
//! [`FileSystem`] names the sets of rules: those of ext4, xfs and btrfs, and what POSIX alone promises. They are
//! applied in two ways:
//!
//! - For a program, a [`DiskTrace`] records one run, and a [`CrashModel`] lists the states that a power loss at any
//!   moment of it could leave.
//! - For a service, a [`PowerLossMemoryFileSystem`] holds the live files, and goes back to one such state on request.
//!
//! docs/disk-model.md states the rules, and how they were checked against real kernels.

#![forbid(unsafe_code)]

mod crash;
mod rules;
mod spool;
mod trace;
mod volume;

pub use crash::{
    ContentDigest, Coverage, CrashModel, CrashState, DiskTree, Exploration, ExploreOptions, Extent, ExtentSource,
    FileContent, Loss, LostOperation, TreeEntry,
};
pub use rules::{BLOCK_SIZE, FileSystem, FileSystemSet, SECTOR_SIZE};
pub use spool::{Spool, SpoolRange};
pub use trace::{DiskOperation, DiskTrace, EntryName, FileId, FileKind, SyncScope, TraceError};
pub use volume::{
    ByteRangeInDiskBlock, FileOwner, FsResult, FuseInode, LostNames, MAX_NAME_BYTES, PowerLossMemoryFileSystem,
    PowerLossOptions, PowerLossReport, ROOT_INODE, SimulatedDiskFileContent, split_into_blocks,
};
