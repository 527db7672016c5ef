//! Reads the layout of a process's address space, and the state of its pages.

use crate::process::Pid;
use crate::{PAGE_SIZE, TOOL_AREA};
use anyhow::{Context, Result};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// One line of `/proc/PID/maps`: a range of a process's addresses, with its permissions and its source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryMapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    /// The path of the mapped file, a label such as `[stack]`, or nothing for anonymous memory.
    pub name: PathBuf,
}

impl MemoryMapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let hex = |digits: &[u8]| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        let mut bounds = fields.next()?.split(|&byte| byte == b'-');
        let range = hex(bounds.next()?)?..hex(bounds.next()?)?;
        let &[read, write, execute, share] = fields.next()? else { return None };
        Some(Self {
            range,
            readable: read == b'r',
            writable: write == b'w',
            executable: execute == b'x',
            shared: share == b's',
            offset: hex(fields.next()?)?,
            name: OsStr::from_bytes(fields.nth(2).unwrap_or_default().trim_ascii_start()).into(),
        })
    }

    pub fn is_file(&self) -> bool {
        self.name.is_absolute()
    }

    pub fn is_named(&self, label: &str) -> bool {
        self.name.as_os_str() == label
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// Lists a process's own mappings in order of address, without faultload's and the kernel's `[vsyscall]`.
pub fn read(pid: Pid) -> Result<Vec<MemoryMapping>> {
    let text = fs::read(format!("/proc/{pid}/maps"))?;
    let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    let mut mappings: Vec<_> =
        lines.map(MemoryMapping::parse).collect::<Option<_>>().context("cannot parse /proc/PID/maps")?;
    mappings.retain(|mapping| !TOOL_AREA.contains(&mapping.range.start) && !mapping.is_named("[vsyscall]"));
    Ok(mappings)
}

/// The entry for one page in `/proc/PID/pagemap`.
#[derive(Clone, Copy)]
pub struct ProcPagemapEntry(u64);

impl ProcPagemapEntry {
    const EXCLUSIVE: u32 = 56;
    const FILE_OR_SHARED: u32 = 61;
    const SWAPPED: u32 = 62;
    const RESIDENT: u32 = 63;

    fn has_bit(self, bit: u32) -> bool {
        self.0 >> bit & 1 == 1
    }

    /// Whether the page is in memory or swapped out.
    pub fn is_present(self) -> bool {
        self.has_bit(Self::RESIDENT) || self.has_bit(Self::SWAPPED)
    }

    /// Whether the page is present and is the process's own, and not a page of a mapped file.
    pub fn is_private(self) -> bool {
        self.has_bit(Self::SWAPPED) || (self.has_bit(Self::RESIDENT) && !self.has_bit(Self::FILE_OR_SHARED))
    }

    /// Whether the process may have its own copy of the page. It has none if the page is a file's, is absent, or is
    /// still shared with the process that it was forked from.
    pub fn may_be_exclusive(self) -> bool {
        self.has_bit(Self::SWAPPED) || (self.is_private() && self.has_bit(Self::EXCLUSIVE))
    }
}

/// An open `/proc/PID/pagemap`, which tells the state of each of a process's pages.
pub struct PageMap(File);

impl PageMap {
    pub fn open(pid: Pid) -> Result<Self> {
        Ok(Self(File::open(format!("/proc/{pid}/pagemap"))?))
    }

    pub fn states(&self, range: &Range<u64>) -> Result<Vec<ProcPagemapEntry>> {
        let mut bytes = vec![0; ((range.end - range.start) / PAGE_SIZE * 8) as usize];
        self.0.read_exact_at(&mut bytes, range.start / PAGE_SIZE * 8)?;
        Ok(bytes.as_chunks().0.iter().map(|&word| ProcPagemapEntry(u64::from_ne_bytes(word))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces() {
        let mapping = MemoryMapping::parse(b"1000-3000 r-xp 00002000 fe:00 77      /my dir/a b").unwrap();
        assert_eq!((mapping.size(), mapping.offset), (0x2000, 0x2000));
        assert!(mapping.executable && !mapping.writable && mapping.is_named("/my dir/a b"));
    }

    #[test]
    fn an_anonymous_mapping_has_no_name() {
        assert!(MemoryMapping::parse(b"1000-3000 rw-p 00000000 00:00 0 ").unwrap().is_named(""));
    }
}
