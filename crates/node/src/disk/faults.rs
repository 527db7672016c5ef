//! The disk faults that last for a while: errors, delays, corruption and lack of space.
//!
//! Each counts the accesses that it hits, which are its evidence.

use anyhow::{Result, ensure};
use disk::{BLOCK_SIZE, ByteRangeInDiskBlock, FsResult, PowerLossMemoryFileSystem, split_into_blocks};
use libc::{EIO, EROFS};
use models::PathGlobs;
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The kinds of access to a disk that a fault can be limited to.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum DiskAccessKind {
    Open,
    Read,
    /// A write of data, or any change to a name or an attribute.
    Write,
    Sync,
}

/// What a disk fault does to the accesses that it hits.
#[derive(Clone, Serialize, Deserialize)]
pub enum DiskFaultKind {
    /// The disk fills up; holds the number of bytes that still fit.
    Full(u64),
    ReadOnly,
    /// Each read, write and sync takes longer; holds the delay.
    Slow(Duration),
    /// The throughput of reads and writes is limited; holds the rate in bytes a second.
    Throttled(f64),
    /// Accesses fail; holds the `errno`.
    Errors(i32),
    /// Reads and writes of some of the blocks in use fail with `EIO`; holds the number of blocks.
    BadBlocks(usize),
    /// Reads succeed, with one bit flipped in each block.
    CorruptReads,
    /// Every access fails with `EIO`.
    Lost,
}

/// A lasting fault of a node's disk, with the accesses that it hits.
#[derive(Clone, Serialize, Deserialize)]
pub struct FuseDiskFaultRule {
    pub kind: DiskFaultKind,
    /// Glob patterns for the files that the fault hits. An empty list means all files.
    pub paths: Vec<String>,
    /// The kinds of access that the fault hits. An empty list means all kinds.
    pub accesses: Vec<DiskAccessKind>,
    /// The probability that the fault hits a matching access.
    pub share: f64,
    pub seed: u64,
}

impl FuseDiskFaultRule {
    /// Makes a fault that hits every access to every file.
    pub fn for_all_files(kind: DiskFaultKind) -> Self {
        Self { kind, paths: Vec::new(), accesses: Vec::new(), share: 1.0, seed: 0 }
    }
}

/// A disk fault that is in force, with its evidence so far.
struct ActiveDiskFault {
    fault: FuseDiskFaultRule,
    paths: PathGlobs,
    rng: SeededRng,
    /// The number of bytes that the disk holds under this fault, which is `u64::MAX` unless it fills the disk.
    capacity: u64,
    /// The blocks that fail, each as an inode number and the index of a block in that file.
    bad_blocks: BTreeSet<(u64, u64)>,
    hits: u64,
    first_hit_path: Option<PathBuf>,
}

/// One access to one inode. Only reads and writes of data have an offset and a length.
#[derive(Clone, Copy)]
pub struct DiskAccess {
    pub kind: DiskAccessKind,
    pub inode: u64,
    pub offset: u64,
    pub length: usize,
}

/// The faults that are in force on one disk.
pub struct DiskFaults {
    directory: PathBuf,
    /// The faults, by the number of their firing.
    active: BTreeMap<u64, ActiveDiskFault>,
}

impl DiskAccess {
    /// Describes an access that transfers no data, such as an open, a sync or a rename.
    pub fn without_data(kind: DiskAccessKind, inode: u64) -> Self {
        Self { kind, inode, offset: 0, length: 0 }
    }
}

impl ActiveDiskFault {
    fn record_hit(&mut self, volume: &PowerLossMemoryFileSystem, inode: u64) {
        self.hits += 1;
        self.first_hit_path.get_or_insert_with(|| volume.path(inode));
    }

    /// Decides whether the fault hits an access. This draws a random number if the kind and the path match.
    fn applies_to(&mut self, directory: &Path, volume: &PowerLossMemoryFileSystem, access: DiskAccess) -> bool {
        (self.fault.accesses.is_empty() || self.fault.accesses.contains(&access.kind))
            && self.matches_path(directory, volume, access.inode)
            && self.rng.chance(self.fault.share)
    }

    fn matches_path(&self, directory: &Path, volume: &PowerLossMemoryFileSystem, inode: u64) -> bool {
        self.paths.is_empty() || self.paths.matches(&directory.join(volume.path(inode)))
    }

    /// Marks up to `count` random blocks of the matching files as bad, and describes the first few.
    fn choose_bad_blocks(
        &mut self,
        count: usize,
        directory: &Path,
        volume: &PowerLossMemoryFileSystem,
    ) -> Result<String> {
        let mut candidates = Vec::new();
        for (&number, inode) in &volume.inodes {
            if inode.links > 0 && self.matches_path(directory, volume, number) {
                candidates.extend(inode.content.blocks().map(|block| (number, block)));
            }
        }
        ensure!(!candidates.is_empty(), "no such file has any data");
        candidates.sort();
        let count = count.min(candidates.len());
        self.bad_blocks.extend(self.rng.sample(candidates, count));
        let describe =
            |&(inode, block): &(u64, u64)| format!("{}+{}", volume.path(inode).display(), block * BLOCK_SIZE);
        let examples: Vec<_> = self.bad_blocks.iter().take(3).map(describe).collect();
        Ok(format!("{count} bad: {}", examples.join(", ")))
    }
}

impl DiskFaults {
    /// Makes an empty set for the disk that is mounted at `directory`.
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), active: BTreeMap::new() }
    }

    /// Starts a firing's fault, and returns its evidence so far. It replaces any earlier fault of the same firing,
    /// whose hits still count.
    pub fn activate(
        &mut self,
        firing: u64,
        fault: FuseDiskFaultRule,
        volume: &PowerLossMemoryFileSystem,
    ) -> Result<String> {
        let mut active = ActiveDiskFault {
            paths: PathGlobs::new("path", &fault.paths, &self.directory)?,
            rng: SeededRng::new(fault.seed, 0),
            capacity: u64::MAX,
            bad_blocks: BTreeSet::new(),
            hits: 0,
            first_hit_path: None,
            fault,
        };
        let mut evidence = String::new();
        match active.fault.kind {
            DiskFaultKind::Full(room) => active.capacity = volume.used_bytes() + room,
            DiskFaultKind::BadBlocks(count) => evidence = active.choose_bad_blocks(count, &self.directory, volume)?,
            _ => {}
        }
        if let Some(earlier) = self.active.remove(&firing) {
            active.hits = earlier.hits;
            active.first_hit_path = earlier.first_hit_path;
        }
        self.active.insert(firing, active);
        Ok(evidence)
    }

    /// Ends a firing's fault, and returns its evidence. Fails if the fault exists only in the accesses that it hits,
    /// and hit none.
    pub fn deactivate(&mut self, firing: u64) -> Result<String> {
        let Some(ActiveDiskFault { fault, hits, first_hit_path: first, .. }) = self.active.remove(&firing) else {
            return Ok(String::new());
        };
        let needs_hits = match fault.kind {
            DiskFaultKind::BadBlocks(_) => false,
            DiskFaultKind::Errors(_) | DiskFaultKind::CorruptReads => true,
            _ => !fault.paths.is_empty(),
        };
        ensure!(hits > 0 || !needs_hits, "the node made no such access");
        let what = match fault.kind {
            DiskFaultKind::Slow(_) | DiskFaultKind::Throttled(_) => "were held up",
            DiskFaultKind::CorruptReads => "were corrupted",
            _ => "failed",
        };
        let first = first.filter(|path| path != Path::new("")).map(|path| format!(", the first to {}", path.display()));
        Ok(format!("{hits} accesses {what}{}", first.unwrap_or_default()))
    }

    /// Applies the faults to an access. Returns the error that it fails with, or else how long it is delayed.
    pub fn check_access(&mut self, volume: &PowerLossMemoryFileSystem, access: DiskAccess) -> FsResult<Duration> {
        let reaches_disk = access.length > 0 || access.kind == DiskAccessKind::Sync;
        let mut delay = Duration::ZERO;
        for active in self.active.values_mut() {
            let is_bad = |span: ByteRangeInDiskBlock| active.bad_blocks.contains(&(access.inode, span.block));
            let effect = match active.fault.kind {
                DiskFaultKind::Lost => Err(EIO),
                DiskFaultKind::ReadOnly if access.kind == DiskAccessKind::Write => Err(EROFS),
                DiskFaultKind::Errors(errno) => Err(errno),
                DiskFaultKind::BadBlocks(_) if split_into_blocks(access.offset, access.length).any(is_bad) => Err(EIO),
                DiskFaultKind::Slow(time) if reaches_disk => Ok(time),
                DiskFaultKind::Throttled(rate) if access.length > 0 => {
                    Ok(Duration::from_secs_f64(access.length as f64 / rate))
                }
                _ => continue,
            };
            if active.applies_to(&self.directory, volume, access) {
                active.record_hit(volume, access.inode);
                delay += effect?;
            }
        }
        Ok(delay)
    }

    /// Flips one bit in each block of the `bytes` that a read returns, for every corrupting fault that hits the read.
    pub fn corrupt(&mut self, volume: &PowerLossMemoryFileSystem, access: DiskAccess, bytes: &mut [u8]) {
        for active in self.active.values_mut().filter(|active| matches!(active.fault.kind, DiskFaultKind::CorruptReads))
        {
            if !bytes.is_empty() && active.applies_to(&self.directory, volume, access) {
                active.record_hit(volume, access.inode);
                for ByteRangeInDiskBlock { in_buffer, .. } in split_into_blocks(access.offset, bytes.len()) {
                    let bit = active.rng.below(8 * in_buffer.len() as u64) as usize;
                    bytes[in_buffer.start + bit / 8] ^= 1 << (bit % 8);
                }
            }
        }
    }

    /// Returns the number of bytes that the faults let the disk hold.
    pub fn capacity(&self) -> u64 {
        self.active.values().map(|active| active.capacity).min().unwrap_or(u64::MAX)
    }

    /// Counts an `ENOSPC` as a hit of every fault that fills the disk.
    pub fn record_out_of_space(&mut self, volume: &PowerLossMemoryFileSystem, inode: u64) {
        for active in self.active.values_mut().filter(|active| active.capacity < u64::MAX) {
            active.record_hit(volume, inode);
        }
    }

    pub fn is_read_only(&self) -> bool {
        self.active.values().any(|active| matches!(active.fault.kind, DiskFaultKind::ReadOnly))
    }

    pub fn is_lost(&self) -> bool {
        self.active.values().any(|active| matches!(active.fault.kind, DiskFaultKind::Lost))
    }
}
