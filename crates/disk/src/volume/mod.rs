//! A file system in memory for a running service, which can lose power at any moment and then carry on.
//!
//! It follows the rules of ext4, or on request those of POSIX for names. Since a service runs for long, it keeps no
//! trace, but only what is on the disk and the latest version of each block. Permissions, owners and times always
//! survive.

mod block;
mod content;
mod file_system;
mod journal;
mod power_loss;

pub use block::{ByteRangeInDiskBlock, split_into_blocks};
pub use content::SimulatedDiskFileContent;
pub use file_system::{FileOwner, FsResult, FuseInode, MAX_NAME_BYTES, PowerLossMemoryFileSystem, ROOT_INODE};
pub use power_loss::{LostNames, PowerLossOptions, PowerLossReport};
