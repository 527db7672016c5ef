//! The file system that every test starts from.

use faultload_disk::{FileOwner, PowerLossMemoryFileSystem};
use std::time::UNIX_EPOCH;

pub const OWNER: FileOwner = FileOwner { user: 1000, group: 1000 };

pub fn new_file_system() -> PowerLossMemoryFileSystem {
    PowerLossMemoryFileSystem::new(OWNER, true, || UNIX_EPOCH)
}
