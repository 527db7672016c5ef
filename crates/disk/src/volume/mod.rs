//! A file system in memory for a running service, which can lose power once at any moment and then carry on.

mod block;
mod content;
mod file_system;
mod power_loss;

pub use block::{ByteRangeInDiskBlock, split_into_blocks};
pub use content::SimulatedDiskFileContent;
pub use file_system::{FileOwner, FsResult, FuseInode, MAX_NAME_BYTES, PowerLossMemoryFileSystem, ROOT_INODE};
pub use power_loss::{PowerLossOptions, PowerLossReport};
