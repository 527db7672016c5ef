//! The mount table, and the few kinds of mount that a sandbox is made of.

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

const NONE: Option<&str> = None;

/// One line of the mount table.
pub struct MountEntry {
    pub point: PathBuf,
    pub read_only: bool,
}

/// Reads the mount table. It is in order of mounting, so a later entry covers an earlier one at the same point.
pub fn mount_table() -> Result<Vec<MountEntry>> {
    let text = fs::read("/proc/self/mounts")?;
    let parse = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        Some(MountEntry { point: unescape(fields.nth(1)?), read_only: fields.nth(1)?.starts_with(b"ro") })
    };
    Ok(text.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

/// Decodes a path in the mount table, where white space and backslashes are a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

pub fn mount_new(kind: &str, at: &Path, options: &str) -> Result<()> {
    mount(Some(kind), at, Some(kind), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(options))
        .with_context(|| format!("cannot mount {kind} at {}", at.display()))
}

pub fn resize(tmpfs: &Path, bytes: u64) -> Result<()> {
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(NONE, tmpfs, NONE, flags, Some(&*format!("size={bytes}"))).context("cannot resize the sandbox's files")
}

/// Bind-mounts `from`, with the mounts below it, at `to`.
pub fn bind(from: &Path, to: &Path) -> Result<()> {
    mount(Some(from), to, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
        .with_context(|| format!("cannot bind {}", from.display()))
}

pub fn set_propagation(at: &Path, flags: MsFlags) -> Result<()> {
    mount(NONE, at, NONE, flags, NONE).with_context(|| format!("cannot isolate the mount at {}", at.display()))
}

pub fn make_read_only(at: &Path) -> Result<()> {
    linux::privileges::set_mount_attributes(at, libc::MOUNT_ATTR_RDONLY, 0).context("cannot make a mount read-only")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_gets_its_spaces_and_backslashes_back() {
        assert_eq!(unescape(br"/media/My\040Disk\134x"), Path::new(r"/media/My Disk\x"));
    }
}
