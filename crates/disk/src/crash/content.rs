//! The bytes of a file in a crash state, as references into the spool.

use super::digest::mix;
use super::steps::Change;
use crate::spool::{Spool, SpoolRange};
use rangemap::RangeMap;
use std::io;
use std::ops::Range;

/// Where the bytes of an [`Extent`] come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ExtentSource {
    /// The spool; holds the offset there.
    Spool(u64),
    /// Arbitrary bytes, which depend only on their offset in the file.
    Garbage,
}

/// A run of a file's bytes that have one source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
    pub source: ExtentSource,
}

impl Extent {
    /// Returns the part of the extent within a range of the file, which must overlap it.
    pub(super) fn within(self, range: &Range<u64>) -> Self {
        let offset = self.offset.max(range.start);
        let source = match self.source {
            ExtentSource::Spool(start) => ExtentSource::Spool(start.wrapping_add(offset - self.offset)),
            ExtentSource::Garbage => ExtentSource::Garbage,
        };
        Self { offset, length: (self.offset + self.length).min(range.end) - offset, source }
    }

    /// Fills a buffer with the extent's first bytes.
    pub(super) fn read(&self, spool: &dyn Spool, buffer: &mut [u8]) -> io::Result<()> {
        match self.source {
            ExtentSource::Spool(offset) => spool.read_exact_at(buffer, offset),
            ExtentSource::Garbage => {
                buffer.iter_mut().zip(self.offset..).for_each(|(byte, offset)| *byte = mix(offset) as u8 | 0x80);
                Ok(())
            }
        }
    }
}

/// The size and the bytes of a file.
#[derive(Clone, Debug, Default)]
pub struct FileContent {
    size: u64,
    /// The source of each range, as it would be for offset 0 of the file, so that splitting a range leaves it right.
    sources: RangeMap<u64, ExtentSource>,
}

impl FileContent {
    pub(super) fn new(data: SpoolRange) -> Self {
        let mut content = Self { size: data.length, ..Self::default() };
        if data.length > 0 {
            content.sources.insert(0..data.length, ExtentSource::Spool(data.offset));
        }
        content
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the extents in order. The bytes between and after them are zeros.
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.extents_within(0..self.size)
    }

    pub(super) fn extents_within(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        let range = range.start..range.end.min(self.size);
        let overlapping = (!range.is_empty()).then(|| self.sources.overlapping(range.clone()));
        overlapping.into_iter().flatten().map(move |(stored, &source)| {
            Extent { offset: 0, length: stored.end, source }.within(&(stored.start.max(range.start)..range.end))
        })
    }

    /// Reads as `pread` does, and returns the number of bytes.
    pub fn read_at(&self, spool: &dyn Spool, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let length = self.size.saturating_sub(offset).min(buffer.len() as u64);
        buffer[..length as usize].fill(0);
        for extent in self.extents_within(offset..offset + length) {
            extent.read(spool, &mut buffer[(extent.offset - offset) as usize..][..extent.length as usize])?;
        }
        Ok(length as usize)
    }

    pub fn to_vec(&self, spool: &dyn Spool) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size as usize];
        self.read_at(spool, &mut bytes, 0).map(|_| bytes)
    }

    /// Applies a step that reached the disk.
    pub(super) fn apply(&mut self, change: &Change) {
        match *change {
            Change::Data { offset, length, source: Some(source), .. } => {
                self.sources.insert(offset..offset + length, ExtentSource::Spool(source.wrapping_sub(offset)))
            }
            Change::Data { offset, length, source: None, .. } => self.sources.remove(offset..offset + length),
            Change::Grow { size, .. } => self.size = size,
            Change::Resize { size, .. } => {
                self.sources.remove(size..u64::MAX);
                self.size = size;
            }
            Change::Names { .. } | Change::Mode { .. } => {}
        }
    }

    /// Puts garbage in place of the bytes that a lost step would have appended.
    pub(super) fn apply_garbage(&mut self, change: &Change) {
        if let Change::Data { offset, length, overwritten, .. } = *change
            && overwritten < length
        {
            self.sources.insert(offset + overwritten..offset + length, ExtentSource::Garbage);
        }
    }
}
