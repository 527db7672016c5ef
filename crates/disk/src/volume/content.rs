//! The bytes of one file, and what they were when the file was last synced.

use super::block::{DiskBlockBuffer, split_into_blocks};
use crate::rules::{BLOCK_SIZE, SECTOR_SIZE};
use rng::SeededRng;
use std::collections::BTreeMap;

/// What the disk holds of a block that differs from it.
struct SavedBlock {
    /// The bytes, or `None` for a hole.
    bytes: Option<DiskBlockBuffer>,
    /// Whether the next sync writes the block. A failed sync clears this, as Linux marks the pages clean.
    is_dirty: bool,
    /// Whether a truncation has freed the block, so that later writes go elsewhere on the disk.
    is_freed: bool,
}

impl SavedBlock {
    fn new(bytes: Option<DiskBlockBuffer>) -> Self {
        Self { bytes, is_dirty: true, is_freed: false }
    }

    fn is_overwritten_in_place(&self) -> bool {
        self.bytes.is_some() && !self.is_freed
    }
}

/// Which of a file's unsynced writes may survive a power loss, each with a probability of one half.
pub struct TornWrites<'a> {
    pub rng: &'a mut SeededRng,
    /// Whether the new size and new blocks may, and not only sectors that were overwritten in place.
    pub may_allocate: bool,
    /// Whether a new block can survive in part.
    pub tears_new_blocks: bool,
}

/// The data of a sparse file, and what the disk holds of it.
#[derive(Default)]
pub struct SimulatedDiskFileContent {
    size: u64,
    /// The allocated blocks, by index. A missing block reads as zeros, and the bytes past `size` are zero too.
    blocks: BTreeMap<u64, DiskBlockBuffer>,
    saved_size: u64,
    /// The blocks that differ on the disk, by index.
    saved_blocks: BTreeMap<u64, SavedBlock>,
}

impl SimulatedDiskFileContent {
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the indices of the blocks that are allocated.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = u64> {
        self.blocks.keys().copied()
    }

    /// Counts the blocks that a write of `length` bytes at `offset` would have to allocate.
    pub fn missing_blocks(&self, offset: u64, length: usize) -> u64 {
        split_into_blocks(offset, length).filter(|span| !self.blocks.contains_key(&span.block)).count() as u64
    }

    /// Reads up to `length` bytes, stopping at the end of the file.
    pub fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length.min(self.size.saturating_sub(offset) as usize)];
        for span in split_into_blocks(offset, bytes.len()) {
            if let Some(block) = self.blocks.get(&span.block) {
                bytes[span.in_buffer].copy_from_slice(&block[span.in_block]);
            }
        }
        bytes
    }

    /// Whether a write to the block at `offset` would overwrite one that the disk has.
    pub(super) fn is_on_disk(&self, offset: u64) -> bool {
        let number = offset / BLOCK_SIZE;
        self.saved_blocks
            .get(&number)
            .map_or_else(|| self.blocks.contains_key(&number), SavedBlock::is_overwritten_in_place)
    }

    pub(super) fn has_unsaved_size(&self) -> bool {
        self.size != self.saved_size || !self.saved_blocks.is_empty()
    }

    /// Returns a block for changing, after copying what the disk holds of it and allocating it if necessary.
    fn block_mut(&mut self, number: u64) -> &mut DiskBlockBuffer {
        self.saved_blocks
            .entry(number)
            .or_insert_with(|| SavedBlock::new(self.blocks.get(&number).cloned()))
            .is_dirty = true;
        self.blocks.entry(number).or_insert_with(DiskBlockBuffer::zeroed)
    }

    pub(super) fn write(&mut self, offset: u64, bytes: &[u8]) {
        for span in split_into_blocks(offset, bytes.len()) {
            self.block_mut(span.block)[span.in_block].copy_from_slice(&bytes[span.in_buffer]);
        }
        self.size = self.size.max(offset + bytes.len() as u64);
    }

    /// Allocates the blocks of a byte range without changing the file's bytes or size.
    pub(super) fn allocate(&mut self, offset: u64, length: usize) {
        for span in split_into_blocks(offset, length) {
            if !self.blocks.contains_key(&span.block) {
                self.block_mut(span.block);
            }
        }
    }

    /// Truncates the file to `size` bytes, or extends it with a hole.
    pub(super) fn resize(&mut self, size: u64) {
        for (number, block) in self.blocks.split_off(&size.div_ceil(BLOCK_SIZE)) {
            self.saved_blocks.entry(number).or_insert(SavedBlock::new(Some(block))).is_freed = true;
        }
        if size < self.size && self.blocks.contains_key(&(size / BLOCK_SIZE)) {
            self.block_mut(size / BLOCK_SIZE)[(size % BLOCK_SIZE) as usize..].fill(0);
        }
        self.size = size;
    }

    /// Puts a size on the disk without any bytes. What the disk has past that size is gone.
    pub(super) fn save_size(&mut self, size: u64) {
        if size < self.saved_size {
            for (&number, saved) in self.saved_blocks.range_mut(size / BLOCK_SIZE..) {
                match (size.saturating_sub(number * BLOCK_SIZE) as usize, &mut saved.bytes) {
                    (kept @ 1.., Some(bytes)) => bytes[kept..].fill(0),
                    _ => saved.bytes = None,
                }
            }
        }
        self.saved_size = size;
    }

    /// Puts the size and the dirty blocks on the disk.
    pub(super) fn sync(&mut self) {
        self.saved_blocks.retain(|_, saved| !saved.is_dirty);
        self.saved_size = self.size;
    }

    /// Gives up writing the dirty blocks. They can still be read, but no sync saves them until they change again.
    pub(super) fn fail_sync(&mut self) {
        self.saved_blocks.values_mut().for_each(|saved| saved.is_dirty = false);
    }

    /// Reverts the file to what the disk holds, and returns the number of bytes lost.
    pub(super) fn lose_power(&mut self, mut tearing: Option<TornWrites>) -> u64 {
        let (may_allocate, tears_new_blocks) =
            tearing.as_ref().map_or((false, false), |tearing| (tearing.may_allocate, tearing.tears_new_blocks));
        let mut survives = || tearing.as_mut().is_some_and(|tearing| tearing.rng.chance(0.5));
        let size = if may_allocate && survives() { self.size } else { self.saved_size };
        let mut lost = self.size.saturating_sub(size);
        for (number, saved) in std::mem::take(&mut self.saved_blocks) {
            let is_in_place = saved.is_overwritten_in_place();
            let may_survive = saved.is_dirty && (is_in_place || may_allocate);
            let unit = if is_in_place || tears_new_blocks { SECTOR_SIZE } else { BLOCK_SIZE as usize };
            let old = saved.bytes.unwrap_or_else(DiskBlockBuffer::zeroed);
            let block = self.blocks.entry(number).or_insert_with(DiskBlockBuffer::zeroed);
            for (index, (new, old)) in block.chunks_mut(unit).zip(old.chunks(unit)).enumerate() {
                let start = number * BLOCK_SIZE + (index * unit) as u64;
                if start < size && !(may_survive && survives()) {
                    let within = (size - start).min(unit as u64) as usize;
                    lost += new[..within].iter().zip(old).filter(|(new, old)| new != old).count() as u64;
                    new.copy_from_slice(old);
                }
            }
        }
        // Resizing from the largest size clears whatever lies past the new end, also in a block that was restored.
        self.size = u64::MAX;
        self.resize(size);
        self.sync();
        lost
    }
}
