//! A model of what a file system keeps after a power loss. It lives in memory and does no I/O.
//!
//! [`PowerLossMemoryFileSystem`] holds files and directories, and remembers what each was when it was last synced. It
//! promises no more than POSIX does:
//!
//! - Syncing a file saves its bytes and its size, but not its name.
//! - Syncing a directory saves its entries, but not the content of the files that they name.
//! - An unsynced write is lost. If writes tear, each 512-byte sector and the size are either old or new.
//! - Unsynced changes to directories are all kept, or all undone, as the [`PowerLossOptions`] says.
//! - Permissions, owners and times always survive.

#![forbid(unsafe_code)]

mod block;
mod content;
mod file_system;
mod power_loss;

pub use block::{BLOCK_SIZE, ByteRangeInDiskBlock, split_into_blocks};
pub use content::{SECTOR_SIZE, SimulatedDiskFileContent};
pub use file_system::{FileOwner, FsResult, FuseInode, MAX_NAME_BYTES, PowerLossMemoryFileSystem, ROOT_INODE};
pub use power_loss::{PowerLossOptions, PowerLossReport};
