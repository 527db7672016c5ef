//! Files that live in memory, and files that are mapped into memory.

use anyhow::Result;
use memmap2::{Mmap, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Whence, lseek};
use std::fs::File;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::{io, ptr};

/// Makes an empty file in memory that has no name in any directory.
pub fn anonymous_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?.into())
}

/// Makes a file in memory with this content that nobody can change, and opens it for reading.
pub fn sealed_file(name: &str, mut content: impl io::Read) -> io::Result<File> {
    let mut file = anonymous_file(name)?;
    io::copy(&mut content, &mut file)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK))?;
    File::open(proc_fd_path(&file))
}

pub fn is_sealed(file: &File) -> bool {
    fcntl(file, FcntlArg::F_GET_SEALS).is_ok_and(|seals| seals & libc::F_SEAL_WRITE != 0)
}

/// Returns a path that opens the same file as `fd` again, with an offset of its own.
pub fn proc_fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Lists the parts of a sparse file that are not holes. This moves the file's offset.
pub fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut parts, mut end) = (Vec::new(), 0);
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(nix::Error::ENXIO) => return Ok(parts),
            found => found?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        parts.push(start as u64..end as u64);
    }
}

/// The content of a file that nothing writes to any more, mapped into memory.
pub struct ReadOnlyFileMmap(Option<Mmap>);

impl ReadOnlyFileMmap {
    pub fn map(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() == 0 {
            return Ok(Self(None));
        }
        // SAFETY: callers map programs and libraries, which a campaign requires to stay as they are and checks
        // before it stores a row.
        Ok(Self(Some(unsafe { Mmap::map(file) }?)))
    }
}

impl Deref for ReadOnlyFileMmap {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

/// Memory that tracees map too. They may be running, so it is only ever copied in and out, and never borrowed.
pub struct TraceeSharedMemory {
    file: File,
    map: MmapRaw,
}

impl TraceeSharedMemory {
    pub fn new(name: &str, size: u64) -> Result<Self> {
        let file = anonymous_file(name)?;
        file.set_len(size)?;
        Ok(Self { map: MmapRaw::map_raw(&file)?, file })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        assert!(offset as usize + bytes.len() <= self.map.len());
        // SAFETY: the range is inside the mapping, and no reference into the mapping exists to overlap `bytes`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.map.as_mut_ptr().add(offset as usize), bytes.len()) }
    }

    pub fn read_word(&self, offset: u64) -> u64 {
        assert!(offset as usize + 8 <= self.map.len() && offset.is_multiple_of(8));
        // SAFETY: the word is aligned and inside the mapping, and any bits are a valid `u64`.
        unsafe { self.map.as_ptr().add(offset as usize).cast::<u64>().read_volatile() }
    }
}
