//! Syncs a whole disk. The kernel does not pass `sync` and `syncfs` on to FUSE, so they are done one file at a time.

use anyhow::{Context, Result};
use linux::process;
use linux::seccomp::{SeccompAction, SeccompCondition, SeccompFilter, SeccompListener};
use std::fs::{self, File};
use std::io;
use std::path::Path;

/// Calls `fsync` on a file, or on a directory and everything in it.
pub fn sync_all(path: &Path) -> io::Result<()> {
    let kind = path.symlink_metadata()?.file_type();
    if kind.is_dir() {
        for entry in fs::read_dir(path)? {
            match sync_all(&entry?.path()) {
                // The node has removed the entry meanwhile.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                synced => synced?,
            }
        }
    }
    if kind.is_dir() || kind.is_file() { File::open(path)?.sync_all() } else { Ok(()) }
}

/// Makes the creation or removal of a name survive a power loss.
pub fn sync_name(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
}

/// The filter that holds up `sync` and `syncfs` for [`serve_syncs`].
pub fn sync_filter() -> SeccompFilter {
    SeccompFilter::allowing_32_bit()
        .rule(&[SeccompCondition::Syscall(libc::SYS_sync)], SeccompAction::Notify)
        .rule(&[SeccompCondition::Syscall(libc::SYS_syncfs)], SeccompAction::Notify)
        .otherwise(SeccompAction::Allow)
}

/// Syncs `directory` for each call that the listener's filter holds up, until no process has that filter.
pub fn serve_syncs(listener: &SeccompListener, directory: &Path) {
    let errno_of_sync = || sync_all(directory).err().and_then(|error| error.raw_os_error()).unwrap_or(0);
    loop {
        let served = match listener.wait_for_call() {
            Ok(false) => return,
            waited => waited.and_then(|_| listener.handle_next(errno_of_sync)),
        };
        // ENOENT means that the caller was killed while it waited.
        if let Err(error) = served
            && !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR))
        {
            return eprintln!("faultload: the node's sync calls can no longer be served: {error}");
        }
    }
}

/// Sends the `sync` and `syncfs` calls of this process and its later descendants to a helper that syncs `directory`.
pub fn intercept_syncs(directory: &Path) -> Result<()> {
    let listener = sync_filter().install_with_listener().context("cannot watch the node's sync calls")?;
    let serve = || {
        serve_syncs(&listener, directory);
        // The helper has the filter itself, so it gets here only after an error.
        1
    };
    process::fork(serve).map(drop)
}
