//! File status without what differs between trees and between runs: inode numbers, devices, blocks and fresh times.

use super::TracedSyscall;
use super::paths::ResolvedFile;
use super::time::EPOCH;
use anyhow::Result;
use libc::*;
use rustc_hash::FxHashMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const BLOCK_SIZE: u64 = 4096;
const DEVICE_ID: u64 = 1;

/// A file's inode number comes from its name, unless it got that name by a rename or a link.
#[derive(Clone, Default)]
pub(super) struct VirtualInodes(FxHashMap<PathBuf, u64>);

pub(super) fn hash(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*blake3::hash(bytes).as_bytes().first_chunk().expect("a hash has 32 bytes")) >> 16 | 1
}

impl VirtualInodes {
    pub fn number_for(&self, name: &Path) -> u64 {
        self.0.get(name).copied().unwrap_or_else(|| hash(name.as_os_str().as_bytes()))
    }

    pub fn transfer(&mut self, from: &Path, to: &Path, moved: bool) {
        let number = self.number_for(from);
        if moved {
            self.0.insert(from.into(), hash(&number.to_le_bytes()));
        }
        self.0.insert(to.into(), number);
    }
}

fn pack_u32s(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl TracedSyscall<'_> {
    pub(super) fn handle_stat(&mut self) -> Result<i64> {
        let (flags, buffer) = match (self.number, self.arguments) {
            (SYS_newfstatat, [_, _, buffer, flags, ..]) | (SYS_statx, [_, _, flags, _, buffer, _]) => {
                (flags as i32, buffer)
            }
            (SYS_lstat, [_, buffer, ..]) => (AT_SYMLINK_NOFOLLOW, buffer),
            (_, [_, buffer, ..]) => (0, buffer),
        };
        let ResolvedFile { name, metadata: real } =
            self.resolve_first_path(flags & AT_SYMLINK_NOFOLLOW == 0, flags & AT_EMPTY_PATH != 0)?;
        let (links, size) = if real.is_dir() { (1, BLOCK_SIZE) } else { (real.nlink(), real.size()) };
        let is_real_hard_link = links > 1 && !self.tree.is_in_upper_layer(&name);
        // Programs such as `diff` take two pipes with one number for the same.
        let keeps_number = is_real_hard_link || (self.is_timed() && !name.is_absolute());
        let inode = if keeps_number { hash(&real.ino().to_le_bytes()) } else { self.kernel.inodes.number_for(&name) };
        let is_old = !real.is_dir() && real.modified()? < self.kernel.started && !name.starts_with("/proc");
        let [seconds, nanos] = if is_old { [real.mtime() as u64, real.mtime_nsec() as u64] } else { [EPOCH, 0] };
        let blocks = size.next_multiple_of(BLOCK_SIZE) / 512;
        let mut words = Vec::with_capacity(size_of::<statx>() / 8);
        if self.number == SYS_statx {
            words.extend([pack_u32s(STATX_BASIC_STATS, BLOCK_SIZE as u32), 0, pack_u32s(links as u32, real.uid())]);
            words.extend([pack_u32s(real.gid(), real.mode()), inode, size, blocks, 0]);
            words.extend([seconds, nanos, 0, 0, seconds, nanos, seconds, nanos]);
            words.extend([
                pack_u32s(major(real.rdev()), minor(real.rdev())),
                pack_u32s(major(DEVICE_ID), minor(DEVICE_ID)),
            ]);
            words.resize(size_of::<statx>() / 8, 0);
        } else {
            words.extend([DEVICE_ID, inode, links, pack_u32s(real.mode(), real.uid()), real.gid().into(), real.rdev()]);
            words.extend([size, BLOCK_SIZE, blocks, seconds, nanos, seconds, nanos, seconds, nanos, 0, 0, 0]);
        }
        self.write_words(buffer, &words).map(|()| 0)
    }

    /// Every file system is half full.
    pub(super) fn handle_statfs(&mut self) -> Result<i64> {
        const SIZE: u64 = 1 << 26;
        const FLAGS_ARE_VALID: u64 = 0x20;
        let kind = if self.resolve_first_path(true, false)?.name.starts_with("/proc") {
            PROC_SUPER_MAGIC
        } else {
            EXT4_SUPER_MAGIC
        };
        let words = [
            kind as u64,
            BLOCK_SIZE,
            SIZE,
            SIZE / 2,
            SIZE / 2,
            SIZE,
            SIZE / 2,
            0,
            255,
            BLOCK_SIZE,
            FLAGS_ARE_VALID,
            0,
            0,
            0,
            0,
        ];
        self.write_words(self.arguments[1], &words).map(|()| 0)
    }
}
