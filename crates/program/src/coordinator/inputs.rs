//! The program and the files that it reads, which have to stay as they are for the rows to mean anything.

use anyhow::{Result, bail};
use std::collections::BTreeMap;
use std::fs;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tracer::SerializableOsString;

pub struct InputFiles {
    /// With the hash of each one's content.
    pub hashes: Vec<(SerializableOsString, String)>,
    stamps: BTreeMap<SerializableOsString, FileStamp>,
}

type FileStamp = Option<(u64, u64, i64, i64)>;

fn file_stamp(path: &Path) -> FileStamp {
    fs::metadata(path).ok().map(|found| (found.ino(), found.size(), found.mtime(), found.mtime_nsec()))
}

impl InputFiles {
    pub fn read<'a>(paths: impl Iterator<Item = &'a SerializableOsString>) -> Result<Self> {
        let stamps: BTreeMap<_, _> = paths.map(|path| (path.clone(), file_stamp(path.path()))).collect();
        // The program can have opened a file just to write to it.
        let readable = stamps.keys().filter_map(|path| Some((path, File::open(path.path()).ok()?)));
        let hashes = readable
            .map(|(path, file)| Ok((path.clone(), blake3::Hasher::new().update_reader(file)?.finalize().to_string())));
        Ok(Self { hashes: hashes.collect::<Result<_>>()?, stamps })
    }

    pub fn ensure_unchanged(&self) -> Result<()> {
        match self.stamps.iter().find(|(path, known)| file_stamp(path.path()) != **known) {
            Some((path, _)) => bail!(
                "{} changed during the campaign, so it stops with the rows from before; use a copy that stays as it is",
                path.display()
            ),
            None => Ok(()),
        }
    }
}
