//! The blocks that hold file data.
//!
//! Blocks are cut from large batches of memory and reused, since touching fresh memory a page at a time costs more than
//! the write itself.

use crate::rules::BLOCK_SIZE;
use memmap2::{Advice, MmapMut};
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Mutex, MutexGuard, PoisonError};

const BATCH_BYTES: usize = 4 << 20;

/// The part of a byte range of a file that lies in one block.
pub struct ByteRangeInDiskBlock {
    /// The index of the block in the file.
    pub block: u64,
    /// The position of the part within the block.
    pub in_block: Range<usize>,
    /// The position of the part within a buffer that holds the whole range.
    pub in_buffer: Range<usize>,
}

/// Splits the `length` bytes at `offset` at the boundaries between blocks.
pub fn split_into_blocks(offset: u64, length: usize) -> impl Iterator<Item = ByteRangeInDiskBlock> {
    let range_end = offset + length as u64;
    let blocks = if length == 0 { 0..0 } else { offset / BLOCK_SIZE..range_end.div_ceil(BLOCK_SIZE) };
    blocks.map(move |block| {
        let block_start = block * BLOCK_SIZE;
        let (start, end) = (offset.max(block_start), range_end.min(block_start + BLOCK_SIZE));
        let relative_to = |base| (start - base) as usize..(end - base) as usize;
        ByteRangeInDiskBlock { block, in_block: relative_to(block_start), in_buffer: relative_to(offset) }
    })
}

/// The memory of one block. Dropping it returns the memory to a pool that the whole process shares.
pub struct DiskBlockBuffer(&'static mut [u8]);

/// Locks the pool of unused blocks, all of which are zeroed.
fn free_list() -> MutexGuard<'static, Vec<&'static mut [u8]>> {
    static SPARE: Mutex<Vec<&mut [u8]>> = Mutex::new(Vec::new());
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl DiskBlockBuffer {
    pub fn zeroed() -> Self {
        let mut spare = free_list();
        if spare.is_empty() {
            // A batch is never unmapped, because its blocks are freed one by one and then wait in the pool.
            let batch = Box::leak(Box::new(MmapMut::map_anon(BATCH_BYTES).expect("there is memory for a disk")));
            // Populating is only an optimisation, so it may fail. Huge pages are avoided because a virtual machine
            // often has to get them back from its host, at five times the cost.
            let _ = batch.advise(Advice::PopulateWrite);
            spare.extend(batch.chunks_mut(BLOCK_SIZE as usize).rev());
        }
        Self(spare.pop().expect("a batch has blocks"))
    }
}

impl Clone for DiskBlockBuffer {
    fn clone(&self) -> Self {
        let mut copy = Self::zeroed();
        copy.copy_from_slice(self);
        copy
    }
}

impl Drop for DiskBlockBuffer {
    fn drop(&mut self) {
        self.fill(0);
        free_list().push(std::mem::take(&mut self.0));
    }
}

impl Deref for DiskBlockBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
    }
}

impl DerefMut for DiskBlockBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0
    }
}
