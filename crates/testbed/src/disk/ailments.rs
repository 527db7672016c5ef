//! What is wrong with a disk while faults last.

use super::block::BLOCK;
use super::content::pieces;
use super::volume::{Done, Volume};
use anyhow::{Result, ensure};
use campaign::Globs;
use dice::Dice;
use libc::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Access {
    Open,
    Read,
    /// Also any change to a name or an attribute.
    Write,
    Sync,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Trouble {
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
    pub trouble: Trouble,
    /// All files if there is none, and likewise all accesses.
    pub paths: Vec<String>,
    pub accesses: Vec<Access>,
    /// Of the accesses.
    pub share: f64,
    pub seed: u64,
}

impl DiskFault {
    pub fn everywhere(trouble: Trouble) -> Self {
        Self { trouble, paths: Vec::new(), accesses: Vec::new(), share: 1.0, seed: 0 }
    }
}

struct Ailment {
    fault: DiskFault,
    paths: Globs,
    dice: Dice,
    /// For a full disk, how many bytes fit.
    capacity: u64,
    /// Each an inode and a block of it.
    bad_blocks: BTreeSet<(u64, u64)>,
    hits: u64,
    first: Option<PathBuf>,
}

/// One access to one inode. Reads and writes of data have a length.
#[derive(Clone, Copy)]
pub struct Touch {
    pub access: Access,
    pub inode: u64,
    pub offset: u64,
    pub length: usize,
}

pub struct Ailments {
    directory: PathBuf,
    /// By their firing.
    active: BTreeMap<u64, Ailment>,
}

impl Ailment {
    fn hit(&mut self, volume: &Volume, inode: u64) {
        self.hits += 1;
        self.first.get_or_insert_with(|| volume.path(inode));
    }

    fn covers(&mut self, directory: &Path, volume: &Volume, touch: Touch) -> bool {
        (self.fault.accesses.is_empty() || self.fault.accesses.contains(&touch.access))
            && (self.paths.is_empty() || self.paths.matches(&directory.join(volume.path(touch.inode))))
            && self.dice.chance(self.fault.share)
    }
}

impl Ailments {
    /// `directory` is where the disk is mounted.
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), active: BTreeMap::new() }
    }

    /// Also takes the place of the firing's earlier fault, whose hits still count.
    pub fn begin(&mut self, firing: u64, fault: DiskFault, volume: &Volume) -> Result<String> {
        let (paths, mut dice) = (Globs::new("path", &fault.paths, &self.directory)?, Dice::new(fault.seed, 0));
        let (mut capacity, mut bad_blocks, mut said) = (u64::MAX, BTreeSet::new(), String::new());
        if let Trouble::Full(room) = fault.trouble {
            capacity = volume.used_bytes() + room;
        } else if let Trouble::BadBlocks(count) = fault.trouble {
            let is_named = |number| paths.is_empty() || paths.matches(&self.directory.join(volume.path(number)));
            let files = volume.inodes.iter().filter(|&(&number, inode)| inode.links > 0 && is_named(number));
            let mut all: Vec<_> =
                files.flat_map(|(&number, it)| it.content.blocks().map(move |block| (number, block))).collect();
            ensure!(!all.is_empty(), "no such file has any data");
            all.sort();
            let count = count.min(all.len());
            bad_blocks.extend(dice.pick(all, count));
            let place = |&(inode, block): &(u64, u64)| format!("{}+{}", volume.path(inode).display(), block * BLOCK);
            said = format!("{count} bad: {}", bad_blocks.iter().take(3).map(place).collect::<Vec<_>>().join(", "));
        }
        let (hits, first) = self.active.remove(&firing).map(|old| (old.hits, old.first)).unwrap_or_default();
        self.active.insert(firing, Ailment { fault, paths, dice, capacity, bad_blocks, hits, first });
        Ok(said)
    }

    /// Gives the evidence. A fault that exists only in the accesses that it hits has none without any.
    pub fn end(&mut self, firing: u64) -> Result<String> {
        let Some(Ailment { fault, hits, first, .. }) = self.active.remove(&firing) else { return Ok(String::new()) };
        ensure!(
            hits > 0
                || matches!(fault.trouble, Trouble::BadBlocks(_))
                || (fault.paths.is_empty() && !matches!(fault.trouble, Trouble::Errors(_) | Trouble::CorruptReads)),
            "the node made no such access"
        );
        let what = match fault.trouble {
            Trouble::Slow(_) | Trouble::Throttled(_) => "were held up",
            Trouble::CorruptReads => "were corrupted",
            _ => "failed",
        };
        let first = first.filter(|path| path != Path::new("")).map(|path| format!(", the first to {}", path.display()));
        Ok(format!("{hits} accesses {what}{}", first.unwrap_or_default()))
    }

    /// Fails the access, or says how long it takes.
    pub fn admit(&mut self, volume: &Volume, touch: Touch) -> Done<Duration> {
        let (mut delay, reaches_disk) = (Duration::ZERO, touch.length > 0 || touch.access == Access::Sync);
        for ailment in self.active.values_mut() {
            let is_bad = |(block, ..): (u64, _, _)| ailment.bad_blocks.contains(&(touch.inode, block));
            let effect = match ailment.fault.trouble {
                Trouble::Lost => Err(EIO),
                Trouble::ReadOnly if touch.access == Access::Write => Err(EROFS),
                Trouble::Errors(errno) => Err(errno),
                Trouble::BadBlocks(_) if pieces(touch.offset, touch.length).any(is_bad) => Err(EIO),
                Trouble::Slow(time) if reaches_disk => Ok(time),
                Trouble::Throttled(rate) if touch.length > 0 => Ok(Duration::from_secs_f64(touch.length as f64 / rate)),
                _ => continue,
            };
            if ailment.covers(&self.directory, volume, touch) {
                ailment.hit(volume, touch.inode);
                delay += effect?;
            }
        }
        Ok(delay)
    }

    /// Flips a bit in each block of what has been read.
    pub fn corrupt(&mut self, volume: &Volume, touch: Touch, bytes: &mut [u8]) {
        for ailment in self.active.values_mut().filter(|it| matches!(it.fault.trouble, Trouble::CorruptReads)) {
            if !bytes.is_empty() && ailment.covers(&self.directory, volume, touch) {
                ailment.hit(volume, touch.inode);
                for (.., place) in pieces(touch.offset, bytes.len()) {
                    let bit = ailment.dice.below(8 * place.len() as u64) as usize;
                    bytes[place.start + bit / 8] ^= 1 << (bit % 8);
                }
            }
        }
    }

    pub fn capacity(&self) -> u64 {
        self.active.values().map(|ailment| ailment.capacity).min().unwrap_or(u64::MAX)
    }

    pub fn note_lack_of_room(&mut self, volume: &Volume, inode: u64) {
        self.active.values_mut().filter(|it| it.capacity < u64::MAX).for_each(|ailment| ailment.hit(volume, inode));
    }

    pub fn is_read_only(&self) -> bool {
        self.active.values().any(|ailment| matches!(ailment.fault.trouble, Trouble::ReadOnly))
    }

    pub fn is_lost(&self) -> bool {
        self.active.values().any(|ailment| matches!(ailment.fault.trouble, Trouble::Lost))
    }
}
