//! File status without what differs between file trees and between runs: inode numbers, devices, block counts and
//! recent times.

use super::SyscallHandlerContext;
use super::inodes::hash;
use super::paths::ResolvedSyscallFile;
use super::virtual_time::EPOCH;
use crate::x86_64::EmulatedFileStat;
use anyhow::Result;
use libc::*;
use std::os::unix::fs::MetadataExt;

const BLOCK_SIZE: u64 = 4096;
const DEVICE_ID: u64 = 1;

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    pub(super) fn handle_stat(&mut self) -> Result<i64> {
        let (flags, buffer) = match (self.number, self.arguments) {
            (SYS_newfstatat, [_, _, buffer, flags, ..]) | (SYS_statx, [_, _, flags, _, buffer, _]) => {
                (flags as i32, buffer)
            }
            (SYS_lstat, [_, buffer, ..]) => (AT_SYMLINK_NOFOLLOW, buffer),
            (_, [_, buffer, ..]) => (0, buffer),
        };
        let ResolvedSyscallFile { name, metadata: real } =
            self.resolve_first_path(flags & AT_SYMLINK_NOFOLLOW == 0, flags & AT_EMPTY_PATH != 0)?;
        let (links, size) = if real.is_dir() { (1, BLOCK_SIZE) } else { (real.nlink(), real.size()) };
        let is_real_hard_link = links > 1 && !self.tree.is_in_upper_layer(&name);
        // Programs such as `diff` would take two pipes with the same inode number for one file.
        let keeps_number = is_real_hard_link || (self.is_timed() && !name.is_absolute());
        let inode = match name.to_str().and_then(|name| name.strip_suffix(":[1]")) {
            _ if keeps_number => hash(&real.ino().to_le_bytes()),
            Some(kind) => hash(format!("{kind}:[{}]", self.kernel.channels.number_for(real.ino())).as_bytes()),
            None => self.kernel.inodes.number_for(&name),
        };
        let is_old = !real.is_dir() && real.modified()? < self.kernel.started && !name.starts_with("/proc");
        let status = EmulatedFileStat {
            device: DEVICE_ID,
            inode,
            links,
            mode: real.mode(),
            user: real.uid(),
            group: real.gid(),
            represented_device: real.rdev(),
            size,
            block_size: BLOCK_SIZE,
            time: if is_old { [real.mtime() as u64, real.mtime_nsec() as u64] } else { [EPOCH, 0] },
        };
        let words = if self.number == SYS_statx { status.to_statx() } else { status.to_stat() };
        self.write_words(buffer, &words).map(|()| 0)
    }

    /// Answers `statfs` and `fstatfs` with a file system that is always half full.
    pub(super) fn handle_statfs(&mut self) -> Result<i64> {
        const SIZE: u64 = 1 << 26;
        const FILE_SYSTEM_ID: u64 = 0;
        const MAX_NAME_LENGTH: u64 = 255;
        const FLAGS_ARE_VALID: u64 = 0x20;
        let kind = if self.resolve_first_path(true, false)?.name.starts_with("/proc") {
            PROC_SUPER_MAGIC
        } else {
            EXT4_SUPER_MAGIC
        };
        let blocks = [SIZE, SIZE / 2, SIZE / 2];
        let inodes = [SIZE, SIZE / 2];
        let rest = [FILE_SYSTEM_ID, MAX_NAME_LENGTH, BLOCK_SIZE, FLAGS_ARE_VALID, 0, 0, 0, 0];
        let words = [&[kind as u64, BLOCK_SIZE][..], &blocks, &inodes, &rest].concat();
        self.write_words(self.arguments[1], &words).map(|()| 0)
    }
}
