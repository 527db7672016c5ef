//! Inode numbers that are the same in every run.

use rustc_hash::FxHashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The inode numbers that a program is shown. A file's number is a hash of its path, unless it got that path by a
/// rename or a link.
#[derive(Clone, Default)]
pub(super) struct TraceeInodeNumbers(FxHashMap<PathBuf, u64>);

/// Hashes bytes to a nonzero number of 48 bits.
pub(super) fn hash(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*blake3::hash(bytes).as_bytes().first_chunk().expect("a hash has 32 bytes")) >> 16 | 1
}

impl TraceeInodeNumbers {
    pub fn number_for(&self, name: &Path) -> u64 {
        self.0.get(name).copied().unwrap_or_else(|| hash(name.as_os_str().as_bytes()))
    }

    /// Gives these names the number of a real file with several names.
    pub fn link<'a>(&mut self, names: impl IntoIterator<Item = &'a PathBuf>, real_inode: u64) {
        self.0.extend(names.into_iter().map(|name| (name.clone(), hash(&real_inode.to_le_bytes()))));
    }

    /// Notes that a name was removed, so that a later file there does not have the number of the removed one's other
    /// names.
    pub fn unlink(&mut self, name: &Path) {
        if let Some(number) = self.0.get_mut(name) {
            *number = hash(&number.to_le_bytes());
        }
    }

    /// Gives `to` the inode number of `from`. If the file was `moved`, a later file at `from` gets a new number.
    pub fn transfer(&mut self, from: &Path, to: &Path, moved: bool) {
        let number = self.number_for(from);
        if moved {
            self.0.insert(from.into(), hash(&number.to_le_bytes()));
        }
        self.0.insert(to.into(), number);
    }
}
