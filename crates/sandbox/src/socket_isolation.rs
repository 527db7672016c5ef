//! Keeps processes that are not traced away from the machine's Unix sockets and named pipes.
//!
//! A read-only mount does not stop a `connect`, or a write to a pipe. An overlay does: the kernel finds a socket or a
//! pipe by its inode, and an overlay gives each file an inode of its own. So every real directory that a tree shows
//! outside its writable layers gets a read-only overlay, which also covers sockets that are made later.

use crate::mounts;
use crate::tree::{OverlayTree, top_mounts_below};
use anyhow::{Context, Result};
use linux::memory::proc_fd_path;
use nix::sys::statfs::{self, FsType};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

/// The directories in place of which a host gets its own.
const REPLACED_DIRECTORIES: [&str; 3] = ["/dev", "/proc", "/run"];

/// The file systems in which no socket or pipe can be made.
const SOCKETLESS_FILE_SYSTEMS: [FsType; 16] = [
    statfs::AUTOFS_SUPER_MAGIC,
    statfs::BPF_FS_MAGIC,
    statfs::CGROUP_SUPER_MAGIC,
    statfs::CGROUP2_SUPER_MAGIC,
    statfs::DEBUGFS_MAGIC,
    statfs::DEVPTS_SUPER_MAGIC,
    statfs::MSDOS_SUPER_MAGIC,
    statfs::PROC_SUPER_MAGIC,
    statfs::SECURITYFS_MAGIC,
    statfs::SELINUX_MAGIC,
    statfs::SYSFS_MAGIC,
    statfs::TRACEFS_MAGIC,
    // The rest are efivarfs, exFAT, fusectl and pstore, for which nix has no names.
    FsType(0xde5e_81e4_u32 as _),
    FsType(0x2011_bab0),
    FsType(0x6573_5543),
    FsType(0x6165_676c),
];

/// The most entries that are searched for sockets in a directory that takes no overlay. A larger one is hidden.
const MAX_SEARCHED_ENTRIES: usize = 200_000;

impl OverlayTree {
    /// Makes the sockets and named pipes at and below `path` unreachable, if the tree's plan asks for that. The real
    /// `path` must just have been bound into the tree, and the layers below it must not be mounted yet.
    pub(crate) fn isolate_sockets(&self, path: &Path) -> Result<()> {
        let is_covered_later =
            self.layout.layers.contains(path) || REPLACED_DIRECTORIES.iter().any(|top| path.starts_with(top));
        if !self.layout.isolates_sockets || is_covered_later {
            return Ok(());
        }
        let isolated = self.cover(path).with_context(|| format!("cannot hide the sockets in {}", path.display()));
        unless_gone(path, isolated)
    }

    fn cover(&self, path: &Path) -> Result<()> {
        let kind = fs::symlink_metadata(path)?.file_type();
        if !kind.is_dir() {
            return if kind.is_socket() || kind.is_fifo() { self.cover_file(path) } else { Ok(()) };
        }
        let mounts_below = top_mounts_below(path, &self.layout.mount_points);
        if statfs::statfs(path).is_ok_and(|found| SOCKETLESS_FILE_SYSTEMS.contains(&found.filesystem_type())) {
            mounts_below.into_iter().try_for_each(|point| self.isolate_sockets(point))
        } else if self.mount_read_only_overlay(path).is_ok() {
            mounts_below.into_iter().try_for_each(|point| self.bind_isolated(point))
        } else if mounts_below.is_empty() {
            self.cover_each_socket(path)
        } else {
            self.rebuild_directory(path)
        }
    }

    /// Binds a real file or directory into the tree, and isolates its sockets if the tree's plan asks for that.
    pub(crate) fn bind_isolated(&self, path: &Path) -> Result<()> {
        unless_gone(path, mounts::bind(path, &self.outer_path(path)))?;
        self.isolate_sockets(path)
    }

    fn mount_read_only_overlay(&self, directory: &Path) -> Result<()> {
        // An overlay without an upper layer needs two lower ones.
        let empty = self.scratch_path("empty-directory");
        fs::create_dir_all(&empty)?;
        let lower = File::options().read(true).custom_flags(libc::O_PATH | libc::O_DIRECTORY).open(directory)?;
        let xattr_option = if self.layout.privileged { "" } else { ",userxattr" };
        let options = format!("lowerdir={}:{}{xattr_option}", proc_fd_path(&lower).display(), empty.display());
        mounts::mount_new("overlay", &self.outer_path(directory), &options)
    }

    /// Puts an empty, read-only file over a socket or a pipe.
    fn cover_file(&self, path: &Path) -> Result<()> {
        let empty = self.scratch_path("empty-file");
        fs::write(&empty, "")?;
        mounts::bind(&empty, &self.outer_path(path))?;
        mounts::make_read_only(&self.outer_path(path))
    }

    /// Covers the sockets and pipes that there are now in a directory whose file system takes no overlay.
    fn cover_each_socket(&self, directory: &Path) -> Result<()> {
        let mut unsearched = vec![directory.to_owned()];
        let mut searched_entries = 0;
        while let Some(next) = unsearched.pop() {
            let Ok(entries) = fs::read_dir(&next) else {
                // A process could still reach a socket in there whose name it knows.
                unless_gone(&next, self.mount_empty_directory(&next).and_then(|outer| mounts::make_read_only(&outer)))?;
                continue;
            };
            for entry in entries.flatten() {
                searched_entries += 1;
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() => unsearched.push(entry.path()),
                    Ok(kind) if kind.is_socket() || kind.is_fifo() => self.isolate_sockets(&entry.path())?,
                    _ => {}
                }
            }
            if searched_entries > MAX_SEARCHED_ENTRIES {
                return mounts::make_read_only(&self.mount_empty_directory(directory)?);
            }
        }
        Ok(())
    }

    /// Mounts an empty directory over one in the tree, and returns its outer path.
    fn mount_empty_directory(&self, directory: &Path) -> Result<PathBuf> {
        let outer = self.outer_path(directory);
        mounts::mount_new("tmpfs", &outer, "mode=755").map(|()| outer)
    }

    /// Replaces a directory by one with the same entries, apart from its sockets and pipes. This is the way for an
    /// ordinary user, whom the kernel refuses an overlay over a directory that has mounts below it.
    fn rebuild_directory(&self, directory: &Path) -> Result<()> {
        let listed = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        // The user may be allowed to pass through the directory without listing it.
        let known = self.layout.mount_points.iter().chain(&self.layout.layers);
        let leading_to_known =
            known.filter_map(|path| path.ancestors().find(|above| above.parent() == Some(directory)));
        let entries: BTreeSet<_> = listed.chain(leading_to_known.map(PathBuf::from)).collect();
        let outer = self.mount_empty_directory(directory)?;
        for entry in &entries {
            unless_gone(entry, self.rebuild_entry(entry))?;
        }
        mounts::make_read_only(&outer)
    }

    fn rebuild_entry(&self, entry: &Path) -> Result<()> {
        let (kind, outer) = (fs::symlink_metadata(entry)?.file_type(), self.outer_path(entry));
        if kind.is_symlink() {
            return Ok(symlink(fs::read_link(entry)?, outer)?);
        } else if kind.is_dir() {
            fs::create_dir(outer)?;
        } else {
            fs::write(outer, "")?;
        }
        self.bind_isolated(entry)
    }
}

/// Excuses a failure if there is nothing at `path` that the user can reach. Mounts come and go, as containers do.
fn unless_gone(path: &Path, outcome: Result<()>) -> Result<()> {
    if outcome.is_err() && fs::symlink_metadata(path).is_err() { Ok(()) } else { outcome }
}
