//! Tracks the program and the files that it reads. If one changes, outcomes no longer compare with the golden run.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tracer::SerializableOsString;

/// The files that a golden run read, as they were at that time.
pub struct GoldenRunInputFingerprints {
    /// The hash of each readable file, sorted by path.
    pub hashes: Vec<HashedInputFile>,
    /// The hash of each other file that can change the rows, sorted by path.
    pub related_hashes: Vec<HashedInputFile>,
    /// The stamp of each file, or `None` for one that did not exist.
    stamps: BTreeMap<SerializableOsString, Option<FileStamp>>,
}

/// The path of a file that a golden run read, and the hash of its content.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct HashedInputFile {
    // Format-1 manifests store these fields as an array, so their order must stay.
    pub path: SerializableOsString,
    pub hash: String,
}

/// The metadata that shows whether a file has changed, without reading it.
#[derive(PartialEq)]
struct FileStamp {
    inode: u64,
    size: u64,
    modified_seconds: i64,
    modified_nanoseconds: i64,
}

impl HashedInputFile {
    /// Hashes a file. Returns `None` if it is gone, or is unreadable because the program only wrote to it.
    pub fn read(path: &SerializableOsString) -> Result<Option<Self>> {
        let Ok(file) = File::open(path.path()) else { return Ok(None) };
        Ok(Some(Self { path: path.clone(), hash: campaign::hash_file(file)? }))
    }
}

impl FileStamp {
    fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self {
            inode: metadata.ino(),
            size: metadata.size(),
            modified_seconds: metadata.mtime(),
            modified_nanoseconds: metadata.mtime_nsec(),
        })
    }
}

impl GoldenRunInputFingerprints {
    /// Records the current stamp and hash of each file.
    pub fn read<'a>(
        inputs: impl Iterator<Item = &'a SerializableOsString>,
        related: &'a [SerializableOsString],
    ) -> Result<Self> {
        let inputs: BTreeSet<_> = inputs.collect();
        let related: BTreeSet<_> = related.iter().filter(|path| !inputs.contains(path)).collect();
        let stamps = inputs.iter().chain(&related).map(|&path| (path.clone(), FileStamp::of(path.path()))).collect();
        let hash_all = |paths: BTreeSet<_>| {
            paths.into_iter().filter_map(|path| HashedInputFile::read(path).transpose()).collect::<Result<_>>()
        };
        Ok(Self { hashes: hash_all(inputs)?, related_hashes: hash_all(related)?, stamps })
    }

    pub fn ensure_unchanged(&self) -> Result<()> {
        match self.stamps.iter().find(|(path, stamp)| FileStamp::of(path.path()) != **stamp) {
            Some((path, _)) => bail!(
                "{} changed during the campaign, so it stops with the rows from before; use a copy that stays as it is",
                path.display()
            ),
            None => Ok(()),
        }
    }
}
