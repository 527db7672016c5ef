//! The bytes of one file, with what they were when it was last synced.

use super::block::{BLOCK_SIZE, DiskBlock};
use rng::SeededRng;
use std::collections::BTreeMap;

/// A disk writes so much whole or not at all.
const SECTOR_SIZE: usize = 512;

#[derive(Default)]
pub struct FileContent {
    size: u64,
    /// Those that are missing are zero, as are the bytes past the size.
    blocks: BTreeMap<u64, DiskBlock>,
    synced_size: u64,
    /// What each block that has changed since was then.
    synced_blocks: BTreeMap<u64, Option<DiskBlock>>,
}

/// Cuts a stretch at the ends of blocks: each block's number, where the piece starts in it, and its place in the whole.
pub fn split_into_blocks(offset: u64, length: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let numbers = offset / BLOCK_SIZE..if length == 0 { 0 } else { (offset + length as u64).div_ceil(BLOCK_SIZE) };
    numbers.map(move |number| {
        let (start, end) = (offset.max(number * BLOCK_SIZE), (offset + length as u64).min((number + 1) * BLOCK_SIZE));
        (number, (start % BLOCK_SIZE) as usize, (start - offset) as usize..(end - offset) as usize)
    })
}

impl FileContent {
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The numbers of those that take room.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = u64> {
        self.blocks.keys().copied()
    }

    /// How many more a write there would take.
    pub fn missing_blocks(&self, offset: u64, length: usize) -> u64 {
        split_into_blocks(offset, length).filter(|(number, ..)| !self.blocks.contains_key(number)).count() as u64
    }

    pub fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length.min(self.size.saturating_sub(offset) as usize)];
        for (number, start, place) in split_into_blocks(offset, bytes.len()) {
            if let Some(block) = self.blocks.get(&number) {
                bytes[place.clone()].copy_from_slice(&block[start..start + place.len()]);
            }
        }
        bytes
    }

    fn block_mut(&mut self, number: u64) -> &mut DiskBlock {
        self.synced_blocks.entry(number).or_insert_with(|| self.blocks.get(&number).cloned());
        self.blocks.entry(number).or_insert_with(DiskBlock::zeroed)
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        for (number, start, place) in split_into_blocks(offset, bytes.len()) {
            self.block_mut(number)[start..start + place.len()].copy_from_slice(&bytes[place]);
        }
        self.size = self.size.max(offset + bytes.len() as u64);
    }

    /// Takes room for a stretch, without changing what is in it.
    pub fn allocate(&mut self, offset: u64, length: usize) {
        for (number, ..) in split_into_blocks(offset, length) {
            if !self.blocks.contains_key(&number) {
                self.block_mut(number);
            }
        }
    }

    pub fn resize(&mut self, size: u64) {
        for (number, block) in self.blocks.split_off(&size.div_ceil(BLOCK_SIZE)) {
            self.synced_blocks.entry(number).or_insert(Some(block));
        }
        if size < self.size && self.blocks.contains_key(&(size / BLOCK_SIZE)) {
            self.block_mut(size / BLOCK_SIZE)[(size % BLOCK_SIZE) as usize..].fill(0);
        }
        self.size = size;
    }

    pub fn sync(&mut self) {
        self.synced_blocks.clear();
        self.synced_size = self.size;
    }

    /// Goes back to what was synced. If it `tears`, each sector and the size may be new or old. Gives the bytes lost.
    pub fn lose_power(&mut self, mut tears: Option<&mut SeededRng>) -> u64 {
        let mut survives = || tears.as_mut().is_some_and(|rng| rng.chance(0.5));
        let (size, mut lost) = (if survives() { self.size } else { self.synced_size }, 0);
        for (number, old) in std::mem::take(&mut self.synced_blocks) {
            let (old, block) =
                (old.unwrap_or_else(DiskBlock::zeroed), self.blocks.entry(number).or_insert_with(DiskBlock::zeroed));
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
        self.size = u64::MAX;
        self.resize(size);
        self.sync();
        lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_reads_as_a_plain_vector_does_and_a_power_loss_brings_back_what_was_synced(
            steps in prop::collection::vec((0..5u8, 0..15_000usize, 1..6000usize), 1..25),
            seed: u64,
        ) {
            let (mut content, mut now, mut synced) = (FileContent::default(), Vec::new(), Vec::new());
            for (index, (kind, offset, length)) in steps.into_iter().enumerate() {
                match kind {
                    0 => (content.resize(offset as u64), now.resize(offset, 0)).0,
                    1 => (content.sync(), synced.clone_from(&now)).0,
                    2 => (content.lose_power(None), now.clone_from(&synced)).1,
                    _ => {
                        content.write(offset as u64, &vec![index as u8 + 1; length]);
                        now.resize(now.len().max(offset + length), 0);
                        now[offset..offset + length].fill(index as u8 + 1);
                    }
                }
                prop_assert!(content.read(0, 30_000) == now && content.read(offset as u64, length)[..] == now[offset.min(now.len())..now.len().min(offset + length)]);
            }
            content.lose_power(Some(&mut SeededRng::new(seed, 0)));
            let torn = content.read(0, 30_000);
            prop_assert!(torn.len() == now.len() || torn.len() == synced.len());
            [&mut now, &mut synced].into_iter().for_each(|bytes| bytes.resize(torn.len(), 0));
            let sectors = torn.chunks(SECTOR_SIZE).zip(now.chunks(SECTOR_SIZE).zip(synced.chunks(SECTOR_SIZE)));
            prop_assert!(sectors.into_iter().all(|(torn, (new, old))| torn == new || torn == old));
        }
    }
}
