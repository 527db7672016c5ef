//! Directory listings in an order that depends only on the names.
//!
//! An entry's position is a hash of its name, and the descriptor's real file offset holds the next position to list. A
//! listing can therefore continue after entries were removed, and in a fork that has another file tree.

use super::inodes::hash;
use super::syscall::fail_with;
use super::{SyscallHandlerContext, paths};
use anyhow::Result;
use libc::{DT_DIR, DT_LNK, DT_REG, DT_UNKNOWN, SEEK_CUR, SEEK_SET, SYS_lseek};
use nix::errno::Errno;
use std::ffi::OsString;
use std::fs::{self, DirEntry};
use std::os::unix::ffi::OsStrExt;

/// The number of positions, which is small enough for a directory offset on any file system.
const POSITION_COUNT: u64 = 1 << 30;
/// The size of a `linux_dirent64` before its name.
const DIRENT_HEADER_BYTES: usize = 19;

/// Returns an entry's position, name and `DT_*` type. Positions 0 and 1 are left for `.` and `..`.
fn to_dirent(entry: DirEntry) -> (i64, OsString, u8) {
    let kind = match entry.file_type() {
        Ok(kind) if kind.is_dir() => DT_DIR,
        Ok(kind) if kind.is_file() => DT_REG,
        Ok(kind) if kind.is_symlink() => DT_LNK,
        _ => DT_UNKNOWN,
    };
    positioned(entry.file_name(), kind)
}

fn positioned(name: OsString, kind: u8) -> (i64, OsString, u8) {
    ((2 + hash(name.as_bytes()) % POSITION_COUNT) as i64, name, kind)
}

impl SyscallHandlerContext<'_> {
    /// Answers `getdents64`. Entries with the same position are returned together or not at all.
    pub(super) fn handle_getdents(&mut self) -> Result<i64> {
        let [fd, buffer, capacity, ..] = self.arguments;
        let directory = self.resolve_fd(fd)?;
        let Ok(listing) = fs::read_dir(paths::proc_fd_link(self.tracee.pid(), fd as i32)) else {
            return fail_with(Errno::ENOTDIR);
        };
        let mut next = self.remote_syscall(SYS_lseek, &[fd, 0, SEEK_CUR as u64])?;
        let dots = [(0, ".".into(), DT_DIR), (1, "..".into(), DT_DIR)];
        let mut entries: Vec<_> = match self.listed_threads(&directory.name) {
            Some(threads) => threads.iter().map(|id| positioned(id.to_string().into(), DT_DIR)).collect(),
            None => listing.flatten().map(to_dirent).collect(),
        };
        entries.extend(dots);
        entries.retain(|entry| entry.0 >= next);
        entries.retain(|(_, name, _)| !self.tree.is_hidden_but_present(&directory.name.join(name)));
        entries.sort_unstable();
        let mut records = Vec::new();
        for same_position in entries.chunk_by(|one, other| one.0 == other.0) {
            let whole = records.len();
            for (position, name, kind) in same_position {
                let path = if name == ".." {
                    directory.name.parent().unwrap_or(&directory.name).into()
                } else {
                    directory.name.join(name)
                };
                let inode = self.kernel.inodes.number_for(&path.components().collect::<std::path::PathBuf>());
                // A record is the inode, the next position, its own length, the type and the name with its terminator.
                let start = records.len();
                let length = (DIRENT_HEADER_BYTES + name.len() + 1).next_multiple_of(8);
                records.extend([inode.to_ne_bytes(), (position + 1).to_ne_bytes()].as_flattened());
                records.extend((length as u16).to_ne_bytes());
                records.push(*kind);
                records.extend(name.as_bytes());
                records.resize(start + length, 0);
            }
            if records.len() > capacity as u32 as usize {
                records.truncate(whole);
                break;
            }
            next = same_position[0].0 + 1;
        }
        if records.is_empty() && !entries.is_empty() {
            return fail_with(Errno::EINVAL);
        }
        self.write_bytes(buffer, &records)?;
        self.remote_syscall(SYS_lseek, &[fd, next as u64, SEEK_SET as u64])?;
        Ok(records.len() as i64)
    }
}
