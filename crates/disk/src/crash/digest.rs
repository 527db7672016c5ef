//! Hashes of files' bytes that can be had without reading them again.
//!
//! The hash is linear: each 64-bit word of a file is multiplied by a key for its position, and the products are added.
//! A file's hash is thus the sum of its extents' hashes, which are cached, and holes add nothing. It is not meant to
//! withstand an adversary.

use super::content::{Extent, FileContent};
use crate::spool::Spool;
use rustc_hash::FxHashMap;
use std::io;

/// The most bytes that are hashed and cached as one.
const CHUNK_BYTES: u64 = 32 << 10;

/// A value that is equal for two files if they have the same size and bytes, and else almost certainly not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContentDigest {
    size: u64,
    sum: u128,
}

impl ContentDigest {
    pub(super) fn to_u64(self) -> u64 {
        mix(mix(mix(self.size) ^ self.sum as u64) ^ (self.sum >> 64) as u64)
    }
}

/// Scrambles a number, as SplitMix64 does.
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Returns an odd key, so that multiplying by it loses nothing.
fn key(index: u64) -> u128 {
    u128::from(mix(2 * index)) << 64 | u128::from(mix(2 * index + 1)) | 1
}

/// Computes digests, and reads each part of the spool only once for each place that it has in a file.
pub struct ContentHasher<'a> {
    spool: &'a dyn Spool,
    /// The key of each word of a chunk. It is multiplied by a key for the chunk.
    word_keys: Vec<u128>,
    cache: FxHashMap<Extent, u128>,
    buffer: Vec<u8>,
}

impl<'a> ContentHasher<'a> {
    pub fn new(spool: &'a dyn Spool) -> Self {
        Self {
            spool,
            word_keys: (0..CHUNK_BYTES / 8).map(key).collect(),
            cache: FxHashMap::default(),
            buffer: Vec::new(),
        }
    }

    /// Returns the digest of a file's first `length` bytes, or of all if it is shorter.
    pub fn digest(&mut self, content: &FileContent, length: u64) -> io::Result<ContentDigest> {
        let mut sum = 0u128;
        for extent in content.extents_within(0..length) {
            for chunk in extent.offset / CHUNK_BYTES..(extent.offset + extent.length).div_ceil(CHUNK_BYTES) {
                let part = extent.within(&(chunk * CHUNK_BYTES..(chunk + 1) * CHUNK_BYTES));
                sum = sum.wrapping_add(self.hash(part)?);
            }
        }
        Ok(ContentDigest { size: content.size().min(length), sum })
    }

    /// Hashes an extent that lies within one chunk.
    fn hash(&mut self, extent: Extent) -> io::Result<u128> {
        if let Some(&sum) = self.cache.get(&extent) {
            return Ok(sum);
        }
        let (padding, length) = ((extent.offset % 8) as usize, extent.length as usize);
        self.buffer.clear();
        self.buffer.resize((padding + length).next_multiple_of(8), 0);
        extent.read(self.spool, &mut self.buffer[padding..][..length])?;
        let keys = &self.word_keys[(extent.offset % CHUNK_BYTES / 8) as usize..];
        let mut sum = 0u128;
        for (word, key) in self.buffer.as_chunks().0.iter().zip(keys) {
            sum = sum.wrapping_add(key.wrapping_mul(u64::from_le_bytes(*word).into()));
        }
        let sum = sum.wrapping_mul(key(CHUNK_BYTES + extent.offset / CHUNK_BYTES));
        self.cache.insert(extent, sum);
        Ok(sum)
    }
}
