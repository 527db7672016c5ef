//! What is wrong with a disk while faults last.

use super::block::BLOCK_SIZE;
use super::content::split_into_blocks;
use super::volume::{FsResult, MemoryFileSystem};
use anyhow::{Result, ensure};
use libc::*;
use models::PathGlobs;
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum DiskAccessKind {
    Open,
    Read,
    /// Also any change to a name or an attribute.
    Write,
    Sync,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum DiskFaultKind {
    /// With room for so many more bytes.
    Full(u64),
    ReadOnly,
    Slow(Duration),
    /// Bytes a second.
    Throttled(f64),
    Errors(i32),
    BadBlocks(usize),
    CorruptReads,
    Lost,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DiskFault {
    #[serde(rename = "trouble")]
    pub kind: DiskFaultKind,
    /// All files if there is none, and likewise all accesses.
    pub paths: Vec<String>,
    pub accesses: Vec<DiskAccessKind>,
    /// Of the accesses.
    pub share: f64,
    pub seed: u64,
}

impl DiskFault {
    pub fn for_all_files(kind: DiskFaultKind) -> Self {
        Self { kind, paths: Vec::new(), accesses: Vec::new(), share: 1.0, seed: 0 }
    }
}

struct ActiveDiskFault {
    fault: DiskFault,
    paths: PathGlobs,
    rng: SeededRng,
    /// For a full disk, how many bytes fit.
    capacity: u64,
    /// Each an inode and a block of it.
    bad_blocks: BTreeSet<(u64, u64)>,
    hits: u64,
    first_hit_path: Option<PathBuf>,
}

/// One access to one inode. Reads and writes of data have a length.
#[derive(Clone, Copy)]
pub struct DiskAccess {
    pub kind: DiskAccessKind,
    pub inode: u64,
    pub offset: u64,
    pub length: usize,
}

pub struct DiskFaults {
    directory: PathBuf,
    /// By their firing.
    active: BTreeMap<u64, ActiveDiskFault>,
}

impl ActiveDiskFault {
    fn record_hit(&mut self, volume: &MemoryFileSystem, inode: u64) {
        self.hits += 1;
        self.first_hit_path.get_or_insert_with(|| volume.path(inode));
    }

    fn applies_to(&mut self, directory: &Path, volume: &MemoryFileSystem, request: DiskAccess) -> bool {
        (self.fault.accesses.is_empty() || self.fault.accesses.contains(&request.kind))
            && (self.paths.is_empty() || self.paths.matches(&directory.join(volume.path(request.inode))))
            && self.rng.chance(self.fault.share)
    }
}

impl DiskFaults {
    /// `directory` is where the disk is mounted.
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), active: BTreeMap::new() }
    }

    /// Also takes the place of the firing's earlier fault, whose hits still count.
    pub fn activate(&mut self, firing: u64, fault: DiskFault, volume: &MemoryFileSystem) -> Result<String> {
        let (paths, mut rng) = (PathGlobs::new("path", &fault.paths, &self.directory)?, SeededRng::new(fault.seed, 0));
        let (mut capacity, mut bad_blocks, mut message) = (u64::MAX, BTreeSet::new(), String::new());
        if let DiskFaultKind::Full(room) = fault.kind {
            capacity = volume.used_bytes() + room;
        } else if let DiskFaultKind::BadBlocks(count) = fault.kind {
            let is_named = |number| paths.is_empty() || paths.matches(&self.directory.join(volume.path(number)));
            let files = volume.inodes.iter().filter(|&(&number, inode)| inode.links > 0 && is_named(number));
            let mut all: Vec<_> =
                files.flat_map(|(&number, it)| it.content.blocks().map(move |block| (number, block))).collect();
            ensure!(!all.is_empty(), "no such file has any data");
            all.sort();
            let count = count.min(all.len());
            bad_blocks.extend(rng.sample(all, count));
            let place =
                |&(inode, block): &(u64, u64)| format!("{}+{}", volume.path(inode).display(), block * BLOCK_SIZE);
            message = format!("{count} bad: {}", bad_blocks.iter().take(3).map(place).collect::<Vec<_>>().join(", "));
        }
        let (hits, first) = self.active.remove(&firing).map(|old| (old.hits, old.first_hit_path)).unwrap_or_default();
        self.active
            .insert(firing, ActiveDiskFault { fault, paths, rng, capacity, bad_blocks, hits, first_hit_path: first });
        Ok(message)
    }

    /// Gives the evidence. A fault that exists only in the accesses that it hits has none without any.
    pub fn deactivate(&mut self, firing: u64) -> Result<String> {
        let Some(ActiveDiskFault { fault, hits, first_hit_path: first, .. }) = self.active.remove(&firing) else {
            return Ok(String::new());
        };
        ensure!(
            hits > 0
                || matches!(fault.kind, DiskFaultKind::BadBlocks(_))
                || (fault.paths.is_empty()
                    && !matches!(fault.kind, DiskFaultKind::Errors(_) | DiskFaultKind::CorruptReads)),
            "the node made no such access"
        );
        let what = match fault.kind {
            DiskFaultKind::Slow(_) | DiskFaultKind::Throttled(_) => "were held up",
            DiskFaultKind::CorruptReads => "were corrupted",
            _ => "failed",
        };
        let first = first.filter(|path| path != Path::new("")).map(|path| format!(", the first to {}", path.display()));
        Ok(format!("{hits} accesses {what}{}", first.unwrap_or_default()))
    }

    /// Fails the access, or says how long it takes.
    pub fn check_access(&mut self, volume: &MemoryFileSystem, request: DiskAccess) -> FsResult<Duration> {
        let (mut delay, reaches_disk) = (Duration::ZERO, request.length > 0 || request.kind == DiskAccessKind::Sync);
        for active in self.active.values_mut() {
            let is_bad = |(block, ..): (u64, _, _)| active.bad_blocks.contains(&(request.inode, block));
            let effect = match active.fault.kind {
                DiskFaultKind::Lost => Err(EIO),
                DiskFaultKind::ReadOnly if request.kind == DiskAccessKind::Write => Err(EROFS),
                DiskFaultKind::Errors(errno) => Err(errno),
                DiskFaultKind::BadBlocks(_) if split_into_blocks(request.offset, request.length).any(is_bad) => {
                    Err(EIO)
                }
                DiskFaultKind::Slow(time) if reaches_disk => Ok(time),
                DiskFaultKind::Throttled(rate) if request.length > 0 => {
                    Ok(Duration::from_secs_f64(request.length as f64 / rate))
                }
                _ => continue,
            };
            if active.applies_to(&self.directory, volume, request) {
                active.record_hit(volume, request.inode);
                delay += effect?;
            }
        }
        Ok(delay)
    }

    /// Flips a bit in each block of what has been read.
    pub fn corrupt(&mut self, volume: &MemoryFileSystem, request: DiskAccess, bytes: &mut [u8]) {
        for active in self.active.values_mut().filter(|it| matches!(it.fault.kind, DiskFaultKind::CorruptReads)) {
            if !bytes.is_empty() && active.applies_to(&self.directory, volume, request) {
                active.record_hit(volume, request.inode);
                for (.., place) in split_into_blocks(request.offset, bytes.len()) {
                    let bit = active.rng.below(8 * place.len() as u64) as usize;
                    bytes[place.start + bit / 8] ^= 1 << (bit % 8);
                }
            }
        }
    }

    pub fn capacity(&self) -> u64 {
        self.active.values().map(|active| active.capacity).min().unwrap_or(u64::MAX)
    }

    pub fn record_out_of_space(&mut self, volume: &MemoryFileSystem, inode: u64) {
        self.active
            .values_mut()
            .filter(|it| it.capacity < u64::MAX)
            .for_each(|active| active.record_hit(volume, inode));
    }

    pub fn is_read_only(&self) -> bool {
        self.active.values().any(|active| matches!(active.fault.kind, DiskFaultKind::ReadOnly))
    }

    pub fn is_lost(&self) -> bool {
        self.active.values().any(|active| matches!(active.fault.kind, DiskFaultKind::Lost))
    }
}
