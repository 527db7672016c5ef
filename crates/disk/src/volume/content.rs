//! The bytes of one file, and what they were when the file was last synced.

use super::block::{DiskBlockBuffer, split_into_blocks};
use crate::rules::{BLOCK_SIZE, SECTOR_SIZE};
use rng::SeededRng;
use std::collections::BTreeMap;

/// The data of a sparse file, with enough of its history to return to its last sync.
#[derive(Default)]
pub struct SimulatedDiskFileContent {
    size: u64,
    /// The allocated blocks, by index. A missing block reads as zeros, and the bytes past `size` are zero too.
    blocks: BTreeMap<u64, DiskBlockBuffer>,
    synced_size: u64,
    /// The content at the last sync of each block that has changed since. `None` stands for a hole.
    synced_blocks: BTreeMap<u64, Option<DiskBlockBuffer>>,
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

    /// Returns a block for changing, after saving its synced content and allocating it if necessary.
    fn block_mut(&mut self, number: u64) -> &mut DiskBlockBuffer {
        self.synced_blocks.entry(number).or_insert_with(|| self.blocks.get(&number).cloned());
        self.blocks.entry(number).or_insert_with(DiskBlockBuffer::zeroed)
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        for span in split_into_blocks(offset, bytes.len()) {
            self.block_mut(span.block)[span.in_block].copy_from_slice(&bytes[span.in_buffer]);
        }
        self.size = self.size.max(offset + bytes.len() as u64);
    }

    /// Allocates the blocks of a byte range without changing the file's bytes or size.
    pub fn allocate(&mut self, offset: u64, length: usize) {
        for span in split_into_blocks(offset, length) {
            if !self.blocks.contains_key(&span.block) {
                self.block_mut(span.block);
            }
        }
    }

    /// Truncates the file to `size` bytes, or extends it with a hole.
    pub fn resize(&mut self, size: u64) {
        for (number, block) in self.blocks.split_off(&size.div_ceil(BLOCK_SIZE)) {
            self.synced_blocks.entry(number).or_insert(Some(block));
        }
        if size < self.size && self.blocks.contains_key(&(size / BLOCK_SIZE)) {
            self.block_mut(size / BLOCK_SIZE)[(size % BLOCK_SIZE) as usize..].fill(0);
        }
        self.size = size;
    }

    /// Makes the present bytes and size survive a power loss.
    pub fn sync(&mut self) {
        self.synced_blocks.clear();
        self.synced_size = self.size;
    }

    /// Reverts the file to its last sync, and returns the number of bytes lost. With `torn_writes`, the size and each
    /// changed sector instead keep their new value with a probability of one half.
    pub fn lose_power(&mut self, mut torn_writes: Option<&mut SeededRng>) -> u64 {
        let mut survives = || torn_writes.as_mut().is_some_and(|rng| rng.chance(0.5));
        let size = if survives() { self.size } else { self.synced_size };
        let mut lost = 0;
        for (number, old) in std::mem::take(&mut self.synced_blocks) {
            let old = old.unwrap_or_else(DiskBlockBuffer::zeroed);
            let block = self.blocks.entry(number).or_insert_with(DiskBlockBuffer::zeroed);
            for (index, (new, old)) in block.chunks_mut(SECTOR_SIZE).zip(old.chunks(SECTOR_SIZE)).enumerate() {
                let start = number * BLOCK_SIZE + (index * SECTOR_SIZE) as u64;
                if start < size && !survives() {
                    let within = (size - start).min(SECTOR_SIZE as u64) as usize;
                    lost += new[..within].iter().zip(old).filter(|(new, old)| new != old).count() as u64;
                    new.copy_from_slice(old);
                }
            }
        }
        lost += self.size.saturating_sub(size);
        // Resizing from the largest size clears whatever lies past the new end, also in a block that was restored.
        self.size = u64::MAX;
        self.resize(size);
        self.sync();
        lost
    }
}
