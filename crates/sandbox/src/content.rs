//! Copies and compares files of any size in little memory.

use linux::memory::data_ranges;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Copies a file's content and its modification time. Holes stay holes.
pub fn copy(from: &Path, mut to: &File) -> io::Result<()> {
    let mut from = File::open(from)?;
    let metadata = from.metadata()?;
    for part in data_ranges(&from)? {
        from.seek(SeekFrom::Start(part.start))?;
        to.seek(SeekFrom::Start(part.start))?;
        io::copy(&mut (&from).take(part.end - part.start), &mut to)?;
    }
    to.set_len(metadata.len())?;
    to.set_modified(metadata.modified()?)
}

pub(crate) fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    copy(from, &File::create_new(to)?)
}

/// The result of comparing the contents of two files.
#[derive(Clone, Copy, Debug)]
pub struct FileContentComparison {
    /// The number of bytes at the start that are the same in both files.
    pub common_prefix: u64,
    pub lengths: [u64; 2],
}

impl FileContentComparison {
    pub fn compare(first: &Path, second: &Path) -> io::Result<Self> {
        const CHUNK: u64 = 64 << 10;
        let files = [File::open(first)?, File::open(second)?];
        let lengths = [files[0].metadata()?.len(), files[1].metadata()?.len()];
        let shorter = lengths[0].min(lengths[1]);
        let (mut left, mut right, mut common) = (Vec::new(), Vec::new(), 0);
        while common < shorter {
            for (file, chunk) in files.iter().zip([&mut left, &mut right]) {
                chunk.resize((shorter - common).min(CHUNK) as usize, 0);
                file.read_exact_at(chunk, common)?;
            }
            if left != right {
                common += left.iter().zip(&right).take_while(|(left, right)| left == right).count() as u64;
                break;
            }
            common += left.len() as u64;
        }
        Ok(Self { common_prefix: common, lengths })
    }

    pub fn is_same(&self) -> bool {
        self.lengths == [self.common_prefix; 2]
    }

    /// Whether the first file equals the second or the start of it.
    pub fn is_prefix(&self) -> bool {
        self.lengths[0] == self.common_prefix
    }
}
