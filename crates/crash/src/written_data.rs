//! The bytes behind a recorded run: those that the program wrote, and those that its files held before.
//!
//! The trace refers to them by offsets in one sequence of pieces. Files that existed are read where they are. Written
//! bytes go to a spool, which is a temporary file that the workers of one invocation share. A results file keeps only their
//! hashes, and a later invocation gets the bytes by recording the program again. Only if a program writes other bytes in each
//! run does the results file keep the bytes themselves.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use disk::{Spool, SpoolRange};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use tracer::SerializableOsString;

/// The most written bytes that a results file keeps.
const MAX_KEPT_BYTES: u64 = 16 << 20;
/// The size of the buffers through which data of any length is copied.
pub const CHUNK_BYTES: u64 = 64 << 10;

type PieceHash = [u64; 2];

/// The pieces of data that a recorded run refers to, in the order of their offsets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecordedData {
    pieces: Vec<DataPiece>,
}

#[derive(Clone, Serialize, Deserialize)]
struct DataPiece {
    offset: u64,
    length: u64,
    source: DataPieceSource,
}

#[derive(Clone, Serialize, Deserialize)]
enum DataPieceSource {
    /// The whole of a real file.
    Existing(SerializableOsString),
    Written(WrittenPiece),
}

#[derive(Clone, Serialize, Deserialize)]
struct WrittenPiece {
    hash: PieceHash,
    spool_offset: u64,
    /// The bytes in Base64, if the results file keeps them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kept: Option<String>,
}

impl RecordedData {
    fn written(&self) -> impl Iterator<Item = &WrittenPiece> {
        self.pieces.iter().filter_map(|piece| match &piece.source {
            DataPieceSource::Written(written) => Some(written),
            DataPieceSource::Existing(_) => None,
        })
    }

    fn written_mut(&mut self) -> impl Iterator<Item = (u64, &mut WrittenPiece)> {
        self.pieces.iter_mut().filter_map(|piece| match &mut piece.source {
            DataPieceSource::Written(written) => Some((piece.length, written)),
            DataPieceSource::Existing(_) => None,
        })
    }

    fn spool_offsets(&self) -> FxHashMap<PieceHash, u64> {
        self.written().map(|piece| (piece.hash, piece.spool_offset)).collect()
    }

    /// Keeps the written bytes if `other`, which is from another run, lacks any of them. Those that it lacks come first.
    /// Returns whether all of those are kept.
    pub fn keep_unless_repeated(
        &mut self,
        other: &Self,
        spool: &File,
        is_secret: &dyn Fn(&[u8]) -> bool,
    ) -> Result<bool> {
        let repeated = other.spool_offsets();
        let (mut room, mut is_complete) = (MAX_KEPT_BYTES, true);
        let mut pieces: Vec<_> = self.written_mut().collect();
        if pieces.iter().all(|(_, piece)| repeated.contains_key(&piece.hash)) {
            return Ok(true);
        }
        pieces.sort_by_key(|(_, piece)| repeated.contains_key(&piece.hash));
        for (length, piece) in pieces {
            if length <= room {
                let mut bytes = vec![0; length as usize];
                FileExt::read_exact_at(spool, &mut bytes, piece.spool_offset)?;
                if !is_secret(&bytes) {
                    piece.kept = Some(BASE64_STANDARD.encode(bytes));
                    room -= length;
                }
            }
            is_complete &= piece.kept.is_some() || repeated.contains_key(&piece.hash);
        }
        Ok(is_complete)
    }

    /// Makes the pieces refer to the `spool` of a `fresh` recording, and appends to it the kept bytes that it lacks.
    pub fn move_to_spool(&mut self, fresh: &Self, spool: &File) -> Result<()> {
        let offsets = fresh.spool_offsets();
        for (_, piece) in self.written_mut() {
            let kept = piece.kept.take();
            piece.spool_offset = match offsets.get(&piece.hash) {
                Some(&offset) => offset,
                None => {
                    let kept = kept.context(
                        "the program now writes other bytes than in the recorded run, and the results file does not have \
                         those; run the campaign again, with --overwrite",
                    )?;
                    let end = spool.metadata()?.len();
                    spool.write_all_at(&BASE64_STANDARD.decode(kept)?, end)?;
                    end
                }
            };
        }
        Ok(())
    }
}

/// Collects the data of a run that is being recorded.
pub struct RecordedDataWriter {
    data: RecordedData,
    /// The spool, or `None` if only the hashes are wanted.
    spool: Option<File>,
    spool_length: u64,
    /// The hash and the length so far of the piece that is being written.
    hasher: blake3::Hasher,
    open_length: u64,
    buffer: Vec<u8>,
}

impl RecordedDataWriter {
    pub fn new(spool: Option<File>) -> Self {
        let buffer = vec![0; CHUNK_BYTES as usize];
        Self {
            data: RecordedData::default(),
            spool,
            spool_length: 0,
            hasher: blake3::Hasher::new(),
            open_length: 0,
            buffer,
        }
    }

    fn add(&mut self, length: u64, source: DataPieceSource) -> SpoolRange {
        let offset = self.data.pieces.last().map_or(0, |last| last.offset + last.length);
        self.data.pieces.push(DataPiece { offset, length, source });
        SpoolRange { offset, length }
    }

    /// Adds the content of a real file, without reading it.
    pub fn add_existing(&mut self, path: &Path, length: u64) -> SpoolRange {
        self.add(length, DataPieceSource::Existing(SerializableOsString::new(path)))
    }

    /// Appends bytes to the piece that is being written.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(spool) = &self.spool {
            spool.write_all_at(bytes, self.spool_length).context("cannot save what the program writes in $TMPDIR")?;
        }
        self.hasher.update(bytes);
        self.spool_length += bytes.len() as u64;
        self.open_length += bytes.len() as u64;
        Ok(())
    }

    /// Appends a part of a file to the piece that is being written.
    pub fn append_from(&mut self, file: &File, offset: u64, length: u64) -> Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        for start in (0..length).step_by(buffer.len()) {
            let chunk = &mut buffer[..(length - start).min(CHUNK_BYTES) as usize];
            FileExt::read_exact_at(file, chunk, offset + start).context("cannot read back what the program wrote")?;
            self.append(chunk)?;
        }
        self.buffer = buffer;
        Ok(())
    }

    /// Ends the piece that is being written.
    pub fn finish_piece(&mut self) -> SpoolRange {
        let digest = self.hasher.finalize();
        let (words, _) = digest.as_bytes().as_chunks();
        let hash = [words[0], words[1]].map(u64::from_le_bytes);
        self.hasher.reset();
        let length = std::mem::take(&mut self.open_length);
        let piece = WrittenPiece { hash, spool_offset: self.spool_length - length, kept: None };
        self.add(length, DataPieceSource::Written(piece))
    }

    pub fn finish(self) -> RecordedData {
        self.data
    }
}

/// Reads the data of a recorded run by the offsets that its trace gives.
pub struct RecordedDataReader<'a> {
    pieces: &'a [DataPiece],
    spool: &'a File,
    /// The real file that was read last, with the index of its piece.
    open_file: RefCell<Option<(usize, File)>>,
}

impl<'a> RecordedDataReader<'a> {
    pub fn new(run: &'a crate::RecordedRun, spool: &'a File) -> Self {
        Self { pieces: &run.data.pieces, spool, open_file: RefCell::default() }
    }

    fn read_piece(&self, index: usize, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let path = match &self.pieces[index].source {
            DataPieceSource::Written(piece) => {
                return FileExt::read_exact_at(self.spool, buffer, piece.spool_offset + offset);
            }
            DataPieceSource::Existing(path) => path.path(),
        };
        let mut read = || {
            let file = match self.open_file.take() {
                Some((open_index, file)) if open_index == index => file,
                _ => File::open(path)?,
            };
            FileExt::read_exact_at(&file, buffer, offset)?;
            self.open_file.replace(Some((index, file)));
            Ok(())
        };
        read().map_err(|error: io::Error| {
            io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
        })
    }
}

impl Spool for RecordedDataReader<'_> {
    fn read_exact_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !buffer.is_empty() {
            let index = self.pieces.partition_point(|piece| piece.offset + piece.length <= offset);
            let piece = self.pieces.get(index).ok_or(io::ErrorKind::UnexpectedEof)?;
            let length = (piece.offset + piece.length - offset).min(buffer.len() as u64);
            let (part, rest) = buffer.split_at_mut(length as usize);
            self.read_piece(index, part, offset - piece.offset)?;
            (buffer, offset) = (rest, offset + length);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(texts: &[&str]) -> (RecordedData, File) {
        let spool = tempfile::tempfile().unwrap();
        let mut writer = RecordedDataWriter::new(Some(spool.try_clone().unwrap()));
        for text in texts {
            writer.append(text.as_bytes()).unwrap();
            writer.finish_piece();
        }
        (writer.finish(), spool)
    }

    fn read_all(data: &RecordedData, spool: &File) -> String {
        let mut bytes = vec![0; data.pieces.iter().map(|piece| piece.length as usize).sum()];
        let reader = RecordedDataReader { pieces: &data.pieces, spool, open_file: RefCell::default() };
        reader.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn bytes_that_repeat_are_not_kept_and_are_found_in_any_order() {
        let (mut data, spool) = record(&["one ", "two"]);
        let (fresh, fresh_spool) = record(&["two", "other", "one "]);
        assert!(data.keep_unless_repeated(&fresh, &spool, &|_| false).unwrap());
        assert!(data.written().all(|piece| piece.kept.is_none()));
        data.move_to_spool(&fresh, &fresh_spool).unwrap();
        assert_eq!(read_all(&data, &fresh_spool), "one two");
    }

    #[test]
    fn bytes_that_change_are_kept_unless_they_are_secret() {
        let (data, spool) = record(&["at 10:00 ", "token"]);
        let (fresh, fresh_spool) = record(&["at 10:01 "]);
        let mut kept = data.clone();
        assert!(kept.keep_unless_repeated(&fresh, &spool, &|_| false).unwrap());
        kept.move_to_spool(&fresh, &fresh_spool).unwrap();
        assert_eq!(read_all(&kept, &fresh_spool), "at 10:00 token");
        let mut secret = data;
        assert!(!secret.keep_unless_repeated(&fresh, &spool, &|bytes| bytes == b"token").unwrap());
        assert!(secret.move_to_spool(&fresh, &fresh_spool).is_err());
    }
}
