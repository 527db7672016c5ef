//! Blocks are cut from batches, since touching fresh memory a page at a time costs more than the write itself.

use memmap2::{Advice, MmapMut};
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub const BLOCK_SIZE: u64 = 4096;
const BATCH_BYTES: usize = 4 << 20;

pub struct DiskBlock(&'static mut [u8]);

/// All zero.
fn free_list() -> MutexGuard<'static, Vec<&'static mut [u8]>> {
    static SPARE: Mutex<Vec<&mut [u8]>> = Mutex::new(Vec::new());
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl DiskBlock {
    pub fn zeroed() -> Self {
        let mut spare = free_list();
        if spare.is_empty() {
            let batch = Box::leak(Box::new(MmapMut::map_anon(BATCH_BYTES).expect("there is memory for a disk")));
            // Not huge pages: a virtual machine often has to get those back from its host, at five times the cost.
            let _ = batch.advise(Advice::PopulateWrite);
            spare.extend(batch.chunks_mut(BLOCK_SIZE as usize).rev());
        }
        Self(spare.pop().expect("a batch has blocks"))
    }
}

impl Clone for DiskBlock {
    fn clone(&self) -> Self {
        let mut copy = Self::zeroed();
        copy.copy_from_slice(self);
        copy
    }
}

impl Drop for DiskBlock {
    fn drop(&mut self) {
        self.fill(0);
        free_list().push(std::mem::take(&mut self.0));
    }
}

impl Deref for DiskBlock {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
    }
}

impl DerefMut for DiskBlock {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0
    }
}
