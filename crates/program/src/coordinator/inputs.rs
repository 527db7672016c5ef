//! Tracks the program and the files that it reads. If one changes, outcomes no longer compare with the golden run.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tracer::SerializableOsString;

/// The files that a golden run read, as they were at that time.
pub struct GoldenRunInputFingerprints {
    /// The hash of each readable file, sorted by path.
    pub hashes: Vec<HashedInputFile>,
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
    pub fn read<'a>(paths: impl Iterator<Item = &'a SerializableOsString>) -> Result<Self> {
        let stamps: BTreeMap<_, _> = paths.map(|path| (path.clone(), FileStamp::of(path.path()))).collect();
        let mut hashes = Vec::new();
        for path in stamps.keys() {
            // A file may be unreadable because the program opened it only to write to it.
            if let Ok(file) = File::open(path.path()) {
                hashes.push(HashedInputFile { path: path.clone(), hash: campaign::hash_file(file)? });
            }
        }
        Ok(Self { hashes, stamps })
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
