//! File locks between the processes of a run. No real lock is ever taken, since a fork could not be given a copy, and
//! since the file may be one that other processes of the machine use.

use crate::TaskId;
use std::ops::Range;

/// What a file lock belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileLockOwner {
    /// A POSIX record lock belongs to a process.
    Process(TaskId),
    /// The locks of `flock` and `F_OFD_SETLK` belong to an open file, which has this number.
    OpenFile(u64),
}

/// A lock on a range of a file's bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct FileLock {
    /// The file's virtual inode number.
    pub file: u64,
    pub owner: FileLockOwner,
    /// Whether `flock` took the lock. Such locks and record locks do not see each other.
    pub is_flock: bool,
    pub range: Range<u64>,
    pub is_exclusive: bool,
}

/// A descriptor that keeps an owner's locks on a file in place for as long as it is open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileLockHolder {
    pub file: u64,
    pub owner: FileLockOwner,
    pub process: TaskId,
    pub descriptor: i32,
}

/// All file locks of a run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FileLockTable {
    locks: Vec<FileLock>,
    holders: Vec<FileLockHolder>,
    open_files_numbered: u64,
}

impl FileLock {
    fn overlaps(&self, other: &Self) -> bool {
        (self.file, self.is_flock) == (other.file, other.is_flock)
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

impl FileLockTable {
    /// Returns a lock of another owner that keeps `wanted` from being granted.
    pub fn conflict(&self, wanted: &FileLock) -> Option<&FileLock> {
        let conflicts = |held: &&FileLock| {
            held.owner != wanted.owner && held.overlaps(wanted) && (held.is_exclusive || wanted.is_exclusive)
        };
        self.locks.iter().find(conflicts)
    }

    /// Releases whatever the owner of `part` has locked in its range.
    pub fn unlock(&mut self, part: &FileLock) {
        let cut: Vec<_> = self.locks.extract_if(.., |held| held.owner == part.owner && held.overlaps(part)).collect();
        for held in cut {
            let rests = [held.range.start..part.range.start, part.range.end..held.range.end];
            let rests = rests.into_iter().filter(|range| !range.is_empty());
            self.locks.extend(rests.map(|range| FileLock { range, ..held.clone() }));
        }
    }

    /// Grants a lock, which replaces what its owner had in that range.
    pub fn lock(&mut self, lock: FileLock) {
        self.unlock(&lock);
        self.locks.push(lock);
    }

    pub fn holders(&self) -> &[FileLockHolder] {
        &self.holders
    }

    pub fn add_holder(&mut self, holder: FileLockHolder) {
        if !self.holders.contains(&holder) {
            self.holders.push(holder);
        }
    }

    /// Returns the owner for an open file that has held no lock before.
    pub fn new_open_file(&mut self) -> FileLockOwner {
        self.open_files_numbered += 1;
        FileLockOwner::OpenFile(self.open_files_numbered)
    }

    /// Forgets the holders that are not `still_open`, and releases the locks that then have none.
    pub fn retain_holders(&mut self, still_open: impl FnMut(&FileLockHolder) -> bool) {
        self.holders.retain(still_open);
        self.locks
            .retain(|lock| self.holders.iter().any(|holder| (holder.file, holder.owner) == (lock.file, lock.owner)));
    }

    /// Makes a forked child hold the locks of the open files that it has inherited.
    pub(crate) fn inherit(&mut self, parent: TaskId, child: TaskId) {
        let inherited = self
            .holders
            .iter()
            .filter(|holder| holder.process == parent && matches!(holder.owner, FileLockOwner::OpenFile(_)));
        let inherited: Vec<_> = inherited.map(|holder| FileLockHolder { process: child, ..*holder }).collect();
        self.holders.extend(inherited);
    }

    pub(crate) fn release_process(&mut self, process: TaskId) {
        self.retain_holders(|holder| holder.process != process);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const BYTES: usize = 8;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// The model keeps, for each owner and byte, whether it is locked and whether exclusively.
        #[test]
        fn ranges_behave_as_single_bytes_would(
            requests in prop::collection::vec((0usize..3, 0..BYTES, 1..BYTES, prop::option::of(any::<bool>())), 1..40),
        ) {
            let mut table = FileLockTable::default();
            let mut model = [[None::<bool>; BYTES]; 3];
            for (owner, start, length, kind) in requests {
                let bytes = start..(start + length).min(BYTES);
                let lock = FileLock {
                    file: 1,
                    owner: FileLockOwner::Process(owner as u32),
                    is_flock: false,
                    range: bytes.start as u64..bytes.end as u64,
                    is_exclusive: kind == Some(true),
                };
                let others = (0..3).filter(|&other| other != owner).flat_map(|other| model[other][bytes.clone()].to_vec());
                let is_refused = others.flatten().any(|is_exclusive| is_exclusive || lock.is_exclusive);
                prop_assert_eq!(table.conflict(&lock).is_some(), is_refused);
                match kind {
                    None => table.unlock(&lock),
                    Some(_) if is_refused => continue,
                    Some(_) => table.lock(lock),
                }
                model[owner][bytes].fill(kind);
            }
        }
    }
}
