//! Blocks are cut from batches, since touching fresh memory a page at a time costs more than the write itself.

use memmap2::{Advice, MmapMut};
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub const BLOCK: u64 = 4096;
const BATCH: usize = 4 << 20;

pub struct Block(&'static mut [u8]);

/// All zero.
fn spare() -> MutexGuard<'static, Vec<&'static mut [u8]>> {
    static SPARE: Mutex<Vec<&mut [u8]>> = Mutex::new(Vec::new());
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Block {
    pub fn zeros() -> Self {
        let mut spare = spare();
        if spare.is_empty() {
            let batch = Box::leak(Box::new(MmapMut::map_anon(BATCH).expect("there is memory for a disk")));
            // Not huge pages: a virtual machine often has to get those back from its host, at five times the cost.
            let _ = batch.advise(Advice::PopulateWrite);
            spare.extend(batch.chunks_mut(BLOCK as usize).rev());
        }
        Self(spare.pop().expect("a batch has blocks"))
    }
}

impl Clone for Block {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros();
        copy.copy_from_slice(self);
        copy
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.fill(0);
        spare().push(std::mem::take(&mut self.0));
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0
    }
}
