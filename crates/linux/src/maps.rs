//! Reads the layout of a process's address space, and the state of its pages.

use crate::process::Pid;
use crate::{PAGE_SIZE, TOOL_AREA, check_errno};
use anyhow::{Context, Result};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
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
    /// The inode number of the mapped file or of the shared memory, or 0.
    pub inode: u64,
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
            inode: str::from_utf8(fields.nth(1)?).ok()?.parse().ok()?,
            name: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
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

/// The size up to which the state of every page of a range is read, since that is quicker than a search.
const MAX_DENSE_BYTES: u64 = 16 << 20;
/// The size up to which the state of every page is read if the kernel cannot search. That takes 8 MiB and some 10 ms.
const MAX_UNSEARCHED_BYTES: u64 = 4 << 30;

/// The request of Linux 6.7 that searches a process's page tables, `_IOWR('f', 16, struct pm_scan_arg)`.
const PAGEMAP_SCAN: libc::Ioctl = 0xc060_6610_u32 as libc::Ioctl;
const PAGE_IS_PRESENT: u64 = 1 << 3;
const PAGE_IS_SWAPPED: u64 = 1 << 4;

/// The kernel's `struct pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct PagemapScanArguments {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// An open `/proc/PID/pagemap`, which tells the state of each of a process's pages.
pub struct PageMap(File);

impl PageMap {
    pub fn open(pid: Pid) -> Result<Self> {
        Ok(Self(File::open(format!("/proc/{pid}/pagemap"))?))
    }

    /// Returns parts of a range, in order, outside which no page is present. A program may reserve terabytes and touch a
    /// few pages. Returns `None` if the range is huge and the kernel is too old to search it.
    pub fn populated_parts(&self, range: &Range<u64>) -> Option<Vec<Range<u64>>> {
        let size = range.end - range.start;
        let found = (size > MAX_DENSE_BYTES).then(|| self.search(range).ok()).flatten();
        found.or_else(|| (size <= MAX_UNSEARCHED_BYTES).then(|| vec![range.clone()]))
    }

    fn search(&self, range: &Range<u64>) -> std::io::Result<Vec<Range<u64>>> {
        // Each is a `struct page_region`: a start, an end and categories.
        let mut regions = [[0u64; 3]; 256];
        let mut parts = Vec::new();
        let mut start = range.start;
        while start < range.end {
            let mut arguments = PagemapScanArguments {
                size: size_of::<PagemapScanArguments>() as u64,
                start,
                end: range.end,
                vec: regions.as_mut_ptr() as u64,
                vec_len: regions.len() as u64,
                category_anyof_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
                return_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
                ..PagemapScanArguments::default()
            };
            // SAFETY: the kernel writes only to `arguments` and to at most `vec_len` regions, which outlive the call.
            let count = check_errno(unsafe { libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN, &raw mut arguments) })?;
            parts.extend(regions[..count as usize].iter().map(|&[start, end, _]| start..end));
            start = arguments.walk_end;
        }
        Ok(parts)
    }

    /// Lists the addresses of the present pages in a range, using little memory however large that is.
    pub fn present_pages(&self, range: &Range<u64>) -> Result<Vec<u64>> {
        let mut pages = Vec::new();
        for part in self.populated_parts(range).unwrap_or_else(|| vec![range.clone()]) {
            for start in part.clone().step_by(MAX_UNSEARCHED_BYTES as usize) {
                let chunk = start..part.end.min(start + MAX_UNSEARCHED_BYTES);
                let states = self.states(&chunk)?.into_iter().zip(chunk.step_by(PAGE_SIZE as usize));
                pages.extend(states.filter(|(state, _)| state.is_present()).map(|(_, page)| page));
            }
        }
        Ok(pages)
    }

    /// Reads the state of every page of a range, which takes 8 bytes for each.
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
