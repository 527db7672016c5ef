//! Finds the stores that a program makes to a file through a shared mapping, by comparing hashes of the file's sectors.

use anyhow::Result;
use linux::memory::data_ranges;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::os::unix::fs::FileExt;

const SECTOR_BYTES: u64 = 512;
const SECTORS_IN_PAGE: usize = 8;
const PAGE_BYTES: u64 = SECTOR_BYTES * SECTORS_IN_PAGE as u64;

/// A file that some process has mapped for writing, with what it held when it was last looked at.
pub struct MappedFile {
    pub content: File,
    /// The hash of each sector of each page, by the page's offset. Zeros have the hash 0, and need no entry.
    hashes: FxHashMap<u64, [u64; SECTORS_IN_PAGE]>,
}

fn hash_sector(sector: &[u8]) -> u64 {
    if sector == [0; SECTOR_BYTES as usize] {
        return 0;
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(sector);
    hasher.finish()
}

impl MappedFile {
    pub fn new(content: File) -> Result<Self> {
        let mut mapped = Self { content, hashes: FxHashMap::default() };
        mapped.find_stores()?;
        Ok(mapped)
    }

    /// Reads a page again, and returns the range from its first changed sector to its last.
    fn reread_page(&mut self, offset: u64) -> Result<Option<Range<u64>>> {
        let mut page = [0; PAGE_BYTES as usize];
        let length = self.content.read_at(&mut page, offset)? as u64;
        let (sectors, _) = page.as_chunks::<{ SECTOR_BYTES as usize }>();
        let new = std::array::from_fn(|index| hash_sector(&sectors[index]));
        let old = self.hashes.insert(offset, new).unwrap_or_default();
        let mut changed = (0..SECTORS_IN_PAGE).filter(|&index| old[index] != new[index]).map(|index| index as u64);
        let Some(first) = changed.next() else { return Ok(None) };
        let end = (changed.next_back().unwrap_or(first) + 1) * SECTOR_BYTES;
        Ok(Some(offset + first * SECTOR_BYTES..offset + end.min(length)).filter(|range| !range.is_empty()))
    }

    /// Returns the ranges that have changed since the last look, in order.
    pub fn find_stores(&mut self) -> Result<Vec<Range<u64>>> {
        let mut stores = Vec::<Range<u64>>::new();
        for part in data_ranges(&self.content)? {
            for offset in pages_of(part) {
                match (self.reread_page(offset)?, stores.last_mut()) {
                    (Some(changed), Some(last)) if last.end == changed.start => last.end = changed.end,
                    (changed, _) => stores.extend(changed),
                }
            }
        }
        Ok(stores)
    }

    /// Takes note of a change that a system call has made, so that it is not mistaken for a store.
    pub fn accept_change(&mut self, range: Range<u64>) -> Result<()> {
        self.hashes.retain(|&offset, _| offset + PAGE_BYTES <= range.start || offset >= range.end);
        for part in data_ranges(&self.content)? {
            let overlap = part.start.max(range.start / PAGE_BYTES * PAGE_BYTES)..part.end.min(range.end);
            for offset in pages_of(overlap) {
                self.reread_page(offset)?;
            }
        }
        Ok(())
    }
}

/// Lists the offsets of the pages that a range of bytes touches.
fn pages_of(range: Range<u64>) -> impl Iterator<Item = u64> {
    let end = if range.is_empty() { 0 } else { range.end };
    (range.start / PAGE_BYTES * PAGE_BYTES..end).step_by(PAGE_BYTES as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_that_no_call_has_made_are_stores() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[1; 10_000], 0).unwrap();
        let mut mapped = MappedFile::new(file.try_clone().unwrap()).unwrap();
        file.write_all_at(b"called", 100).unwrap();
        mapped.accept_change(100..106).unwrap();
        file.write_all_at(b"across pages", 4090).unwrap();
        file.write_all_at(&[0], 9999).unwrap();
        assert_eq!(mapped.find_stores().unwrap(), [3584..4608, 9728..10_000]);
        file.set_len(5000).unwrap();
        mapped.accept_change(5000..u64::MAX).unwrap();
        file.set_len(1 << 40).unwrap();
        assert_eq!(mapped.find_stores().unwrap(), []);
    }
}
