//! The lock that keeps two runs from writing to one results file.
//!
//! It covers one byte that SQLite never locks. A `flock` would not do: on NFS that becomes a lock on the whole file,
//! which shuts out SQLite's own locks.

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

/// The offset of the locked byte. SQLite locks the 512 bytes from 1 GiB on, and some NFS servers take only offsets
/// below 2 GiB.
const LOCKED_BYTE: i64 = (1 << 30) + 4096;

/// Opens a file and locks it until the returned descriptor, and every copy of it, is closed.
pub fn open_locked(path: &Path) -> Result<File> {
    let (file, kind) = match File::options().read(true).write(true).open(path) {
        // A read-only file can still hold a finished campaign, or be replaced. A shared lock shows whether it is in use.
        Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
            (File::open(path)?, libc::F_RDLCK)
        }
        opened => (opened?, libc::F_WRLCK),
    };
    let range =
        libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: LOCKED_BYTE, l_len: 1, l_pid: 0 };
    match fcntl(&file, FcntlArg::F_OFD_SETLK(&range)) {
        Err(Errno::EAGAIN | Errno::EACCES) => {
            bail!("another campaign is writing to it; wait for that one, or choose another --out")
        }
        locked => locked.map(|_| file).context("its file system does not offer locks; choose another place with --out"),
    }
}
