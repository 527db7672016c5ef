//! A naive file system to compare the model with. It has no blocks and no reference counts: each sync takes a whole
//! copy, and nothing is ever freed.

use std::collections::BTreeMap;

/// One version of a file or directory.
#[derive(Clone, Default)]
pub struct Version {
    pub bytes: Vec<u8>,
    pub entries: BTreeMap<&'static str, u64>,
}

/// A file or directory as it is, and as it was at its last sync.
#[derive(Default)]
pub struct ReferenceInode {
    pub is_directory: bool,
    pub current: Version,
    pub synced: Version,
}

/// Every inode that was ever made, by number.
pub struct ReferenceFileSystem {
    pub inodes: BTreeMap<u64, ReferenceInode>,
    root: u64,
}

impl ReferenceFileSystem {
    pub fn new(root: u64) -> Self {
        Self { inodes: [(root, ReferenceInode { is_directory: true, ..Default::default() })].into(), root }
    }

    pub fn current(&mut self, number: u64) -> &mut Version {
        &mut self.inodes.get_mut(&number).unwrap().current
    }

    /// Lists the inodes that can be reached from the root, each once for every name that it has.
    pub fn reachable(&self) -> Vec<u64> {
        let mut found = vec![self.root];
        let mut next = 0;
        while let Some(number) = found.get(next) {
            found.extend(self.inodes[number].current.entries.values());
            next += 1;
        }
        found
    }

    pub fn sync(&mut self, number: u64) {
        let inode = self.inodes.get_mut(&number).unwrap();
        inode.synced = inode.current.clone();
    }

    pub fn lose_power(&mut self, drops_entries: bool) {
        for inode in self.inodes.values_mut() {
            if !drops_entries {
                inode.synced.entries = inode.current.entries.clone();
            }
            inode.current = inode.synced.clone();
        }
    }
}
