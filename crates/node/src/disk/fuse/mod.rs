//! Answers the kernel's FUSE requests for one mount of a [`FuseDiskStateHandle`].

mod requests;

use super::busy_poll::FuseBusyPoller;
use super::device::{FuseDiskStateHandle, NodeDiskState};
use super::faults::{DiskAccess, DiskAccessKind};
use super::protocol::DiskFaultRequirements;
use disk::{BLOCK_SIZE, FileOwner, FsResult};
use fuser::{FileAttr, FileType, FopenFlags, INodeNo, Owner};
use libc::{S_IFDIR, S_IFLNK, S_IFMT};
use results::service::DiskOperationKind;
use rustc_hash::FxHashMap;
use std::ffi::{OsStr, OsString};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The entries of a directory when a handle first read it, so that removing some while listing it skips none.
type DirectoryListing = Vec<(u64, FileType, OsString)>;

/// The handler of FUSE requests for one mount of a node's disk. A power loss replaces it with a new one.
pub struct FuseRequestHandler {
    device: FuseDiskStateHandle,
    /// The value that the disk's `mount_generation` has while this mount is the current one.
    generation: u64,
    /// Whether the kernel may cache data and write it back later. Otherwise each write and each error happens at once.
    is_cached: bool,
    busy_poll: FuseBusyPoller,
    /// The listing of each open directory, by file handle.
    listings: Mutex<FxHashMap<u64, DirectoryListing>>,
    next_handle: AtomicU64,
}

fn file_type(mode: u32) -> FileType {
    match mode & S_IFMT {
        S_IFDIR => FileType::Directory,
        S_IFLNK => FileType::Symlink,
        libc::S_IFSOCK => FileType::Socket,
        libc::S_IFIFO => FileType::NamedPipe,
        _ => FileType::RegularFile,
    }
}

/// Returns an inode's attributes, which fails while the disk is lost.
fn attributes(state: &mut NodeDiskState, number: u64) -> FsResult<FileAttr> {
    if state.faults.is_lost() {
        let NodeDiskState { volume, faults, .. } = state;
        faults.check_access(volume, DiskAccess::without_data(DiskAccessKind::Open, number))?;
    }
    let inode = state.volume.inode(number)?;
    let time = inode.modified;
    Ok(FileAttr {
        ino: INodeNo(number),
        size: inode.content.size(),
        blocks: inode.content.blocks().len() as u64 * (BLOCK_SIZE / 512),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: file_type(inode.mode),
        perm: (inode.mode & !S_IFMT) as u16,
        nlink: inode.links,
        uid: inode.owner.user,
        gid: inode.owner.group,
        rdev: 0,
        blksize: BLOCK_SIZE as u32,
        flags: 0,
    })
}

/// Returns an inode's attributes for a reply that gives the kernel a reference to the inode, and counts that reference.
fn attributes_with_reference(state: &mut NodeDiskState, number: u64) -> FsResult<FileAttr> {
    attributes(state, number).inspect(|_| state.volume.adjust_references(number, 1))
}

impl FuseRequestHandler {
    pub fn new(
        device: FuseDiskStateHandle,
        DiskFaultRequirements { has_io_faults, .. }: DiskFaultRequirements,
        busy_poll: FuseBusyPoller,
    ) -> Self {
        let generation = device.lock().mount_generation;
        Self {
            device,
            generation,
            is_cached: !has_io_faults,
            busy_poll,
            listings: Mutex::default(),
            next_handle: AtomicU64::new(0),
        }
    }

    fn cache_ttl(&self) -> &Duration {
        if self.is_cached { const { &Duration::from_secs(3600) } } else { &Duration::ZERO }
    }

    fn open_flags(&self) -> FopenFlags {
        if self.is_cached { FopenFlags::FOPEN_KEEP_CACHE } else { FopenFlags::empty() }
    }

    /// Locks the disk for a request that no fault can hit.
    fn state(&self) -> FsResult<MutexGuard<'_, NodeDiskState>> {
        self.device.lock_for_mount(self.generation)
    }

    /// Locks the disk for a request that transfers no data, after the faults have had their effect on it.
    fn access(&self, access: DiskAccessKind, inode: INodeNo) -> FsResult<MutexGuard<'_, NodeDiskState>> {
        self.device.access(self.generation, DiskAccess::without_data(access, inode.0))
    }

    fn listings(&self) -> MutexGuard<'_, FxHashMap<u64, DirectoryListing>> {
        self.listings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn create_inode(
        &self,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        owner: Owner,
        content: &[u8],
    ) -> FsResult<FileAttr> {
        let mut state = self.access(DiskAccessKind::Write, parent)?;
        state.require_space(parent.0, 1)?;
        let owner = FileOwner { user: owner.uid, group: owner.gid };
        let number = state.volume.create(parent.0, name, mode, owner, content)?;
        attributes_with_reference(&mut state, number)
    }

    /// Writes as many of the bytes as fit on the disk, and returns their number. Fails with `ENOSPC` if none does.
    fn write_data(&self, inode: u64, offset: u64, bytes: &[u8], is_synced: bool) -> FsResult<usize> {
        let mut state = self
            .device
            .access(self.generation, DiskAccess { kind: DiskAccessKind::Write, inode, offset, length: bytes.len() })?;
        let free = state.free_blocks();
        let content = &state.volume.inode(inode)?.content;
        let mut length = bytes.len();
        while length > 0 && content.missing_blocks(offset, length) > free {
            length = ((offset + length as u64 - 1) / BLOCK_SIZE * BLOCK_SIZE).saturating_sub(offset) as usize;
        }
        state.require_space(inode, if length == 0 { u64::MAX } else { 0 })?;
        state.volume.write(inode, offset, &bytes[..length])?;
        let state = self.device.observe(state, DiskOperationKind::Write, |volume| volume.path(inode));
        if is_synced {
            self.device.sync(state.ok_or(libc::EINTR)?, inode, true)?;
        }
        Ok(length)
    }
}
