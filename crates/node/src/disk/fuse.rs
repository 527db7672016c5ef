//! Answers the kernel's FUSE requests for one mount of a [`SharedDisk`].

use super::busy_poll::BusyPoll;
use super::device::{DiskState, SharedDisk};
use super::faults::{DiskAccess, DiskAccessKind};
use super::protocol::DiskFeatures;
use disk::{BLOCK_SIZE, FileOwner, FsResult, MAX_NAME_BYTES, ROOT_INODE};
use fuser::*;
use libc::{O_ACCMODE, O_DSYNC, O_RDONLY, S_IFDIR, S_IFLNK, S_IFMT};
use rustc_hash::FxHashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

/// The entries of a directory when a handle first read it, so that removing some while listing it skips none.
type DirectoryListing = Vec<(u64, FileType, OsString)>;

/// The handler of FUSE requests for one mount of a node's disk. A power loss replaces it with a new one.
pub struct FuseMount {
    device: SharedDisk,
    /// The value that the disk's `mount_generation` has while this mount is the current one.
    generation: u64,
    /// Whether the kernel may cache data and write it back later. Otherwise each write and each error happens at once.
    is_cached: bool,
    /// Whether a power loss may undo changes to directories.
    loses_entries: bool,
    busy_poll: BusyPoll,
    /// The listing of each open directory, by file handle.
    listings: Mutex<FxHashMap<u64, DirectoryListing>>,
    next_handle: AtomicU64,
}

/// Sends the `errno` of a failed result to the kernel, or else replies as `$send` says. Then spins for the next
/// request.
macro_rules! answer {
    ($mount:ident, $reply:ident, $done:expr, $value:pat => $send:expr) => {{
        match $done {
            Ok($value) => $send,
            Err(errno) => $reply.error(Errno::from_i32(errno)),
        }
        $mount.busy_poll.spin()
    }};
    ($mount:ident, $reply:ident, $done:expr) => {
        answer!($mount, $reply, $done, () => $reply.ok())
    };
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
fn attributes(state: &mut DiskState, number: u64) -> FsResult<FileAttr> {
    if state.faults.is_lost() {
        let DiskState { volume, faults, .. } = state;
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
fn attributes_with_reference(state: &mut DiskState, number: u64) -> FsResult<FileAttr> {
    attributes(state, number).inspect(|_| state.volume.adjust_references(number, 1))
}

impl FuseMount {
    pub fn new(
        device: SharedDisk,
        DiskFeatures { has_io_faults, loses_entries, .. }: DiskFeatures,
        busy_poll: BusyPoll,
    ) -> Self {
        let generation = device.lock().mount_generation;
        Self {
            device,
            generation,
            is_cached: !has_io_faults,
            loses_entries,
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
    fn state(&self) -> FsResult<MutexGuard<'_, DiskState>> {
        self.device.lock_for_mount(self.generation)
    }

    /// Locks the disk for a request that transfers no data, after the faults have had their effect on it.
    fn access(&self, access: DiskAccessKind, inode: INodeNo) -> FsResult<MutexGuard<'_, DiskState>> {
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
        let number = state.volume.create(parent.0, name, mode, FileOwner { user: owner.uid, group: owner.gid })?;
        state.volume.update_content(number, |data| data.write(0, content))?;
        state.volume.sync(number)?;
        attributes_with_reference(&mut state, number)
    }

    fn send_entry(&self, reply: ReplyEntry, found: FsResult<FileAttr>) {
        answer!(self, reply, found, attr => reply.entry(self.cache_ttl(), &attr, Generation(0)))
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
        state.volume.update_content(inode, |content| content.write(offset, &bytes[..length]))?;
        if is_synced {
            state.volume.sync(inode)?;
        }
        Ok(length)
    }
}

impl Filesystem for FuseMount {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let wanted = if self.is_cached { InitFlags::FUSE_WRITEBACK_CACHE } else { InitFlags::FUSE_AUTO_INVAL_DATA };
        config.add_capabilities(wanted).map_err(|_| std::io::ErrorKind::Unsupported.into())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let look = |mut state: MutexGuard<DiskState>| match state.volume.lookup(parent.0, name) {
            // Inode 0 lets the kernel remember that there is no such name.
            Err(libc::ENOENT) if self.is_cached => {
                attributes(&mut state, parent.0).map(|attr| FileAttr { ino: INodeNo(0), ..attr })
            }
            found => attributes_with_reference(&mut state, found?),
        };
        self.send_entry(reply, self.state().and_then(look))
    }

    fn forget(&self, _: &Request, inode: INodeNo, count: u64) {
        // The references of a mount that has lost power are gone already.
        if let Ok(mut state) = self.state() {
            state.volume.adjust_references(inode.0, -(count as i64));
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        let get = |mut state: MutexGuard<DiskState>| {
            let actual = attributes(&mut state, inode.0)?;
            // The kernel drops the cached pages of a file whose time has changed, so that reads reach a new fault. It
            // asks with a handle before a read, and without one for `stat`, so programs still see the true time.
            let nudge = Duration::from_nanos(handle.map_or(0, |_| state.fault_changes));
            Ok(FileAttr { mtime: actual.mtime + nudge, ..actual })
        };
        answer!(self, reply, self.state().and_then(get), attr => reply.attr(self.cache_ttl(), &attr))
    }

    #[rustfmt::skip]
    fn setattr(
        &self, _: &Request, number: INodeNo, mode: Option<u32>, user: Option<u32>, group: Option<u32>, size: Option<u64>,
        _: Option<TimeOrNow>, modified: Option<TimeOrNow>, _: Option<SystemTime>, _: Option<FileHandle>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool, reply: ReplyAttr,
    ) {
        let change = |mut state: MutexGuard<DiskState>| {
            if let Some(size) = size {
                state.volume.update_content(number.0, |content| content.resize(size))?;
            }
            let inode = state.volume.inode(number.0)?;
            inode.mode = mode.map_or(inode.mode, |mode| inode.mode & S_IFMT | mode & !S_IFMT);
            inode.owner = FileOwner { user: user.unwrap_or(inode.owner.user), group: group.unwrap_or(inode.owner.group) };
            inode.modified = match modified {
                Some(TimeOrNow::SpecificTime(time)) => time,
                Some(TimeOrNow::Now) => SystemTime::now(),
                None => inode.modified,
            };
            attributes(&mut state, number.0)
        };
        let changed = self.access(DiskAccessKind::Write, number).and_then(change);
        answer!(self, reply, changed, attr => reply.attr(self.cache_ttl(), &attr))
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        let target = self.state().and_then(|mut state| Ok(state.volume.inode(inode.0)?.content.read(0, usize::MAX)));
        answer!(self, reply, target, target => reply.data(&target))
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.send_entry(reply, self.create_inode(parent, name, mode, owner, &[]))
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, owner: Owner, reply: ReplyEntry) {
        self.send_entry(reply, self.create_inode(parent, name, mode | S_IFDIR, owner, &[]))
    }

    fn symlink(&self, _: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner, reply: ReplyEntry) {
        self.send_entry(reply, self.create_inode(parent, name, S_IFLNK | 0o777, owner, target.as_os_str().as_bytes()))
    }

    fn link(&self, _: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let link = |mut state: MutexGuard<DiskState>| {
            state
                .volume
                .set_entry(parent.0, name, Some(inode.0))
                .and_then(|()| attributes_with_reference(&mut state, inode.0))
        };
        self.send_entry(reply, self.access(DiskAccessKind::Write, inode).and_then(link))
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(
            self,
            reply,
            self.access(DiskAccessKind::Write, parent).and_then(|mut state| state.volume.remove(parent.0, name))
        )
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply)
    }

    #[rustfmt::skip]
    fn rename(
        &self, _: &Request, from: INodeNo, old: &OsStr, to: INodeNo, new: &OsStr, flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let rename = |mut state: MutexGuard<DiskState>| state.volume.rename((from.0, old), (to.0, new), flags.bits());
        answer!(self, reply, self.access(DiskAccessKind::Write, from).and_then(rename))
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let is_read_only = flags.0 & O_ACCMODE == O_RDONLY;
        let opened = self.access(DiskAccessKind::Open, inode).and_then(|mut state| {
            let DiskState { volume, faults, .. } = &mut *state;
            if !is_read_only && faults.is_read_only() {
                faults.check_access(volume, DiskAccess::without_data(DiskAccessKind::Write, inode.0))?;
            }
            volume.adjust_handles(inode.0, 1)
        });
        answer!(self, reply, opened, () => reply.opened(FileHandle(0), self.open_flags()))
    }

    /// Creates and opens a file in one step. A disk with I/O faults refuses this, so that the kernel asks for `mknod`
    /// and `open`, each of which a fault can hit.
    #[rustfmt::skip]
    fn create(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: i32, _: bool, owner: Owner, reply: ReplyCreate,
    ) {
        let made = if self.is_cached { self.create_inode(parent, name, mode, owner, &[]) } else { Err(libc::ENOSYS) };
        let opened = made.and_then(|attr| self.state()?.volume.adjust_handles(attr.ino.0, 1).map(|()| attr));
        answer!(self, reply, opened, attr => reply.created(self.cache_ttl(), &attr, Generation(0), FileHandle(0), self.open_flags()))
    }

    #[rustfmt::skip]
    fn release(&self, _: &Request, inode: INodeNo, _: FileHandle, _: OpenFlags, _: Option<LockOwner>, _: bool, reply: ReplyEmpty) {
        answer!(self, reply, self.state().and_then(|mut state| state.volume.adjust_handles(inode.0, -1)))
    }

    #[rustfmt::skip]
    fn read(
        &self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags, _: Option<LockOwner>, reply: ReplyData,
    ) {
        let request = DiskAccess { kind: DiskAccessKind::Read, inode: inode.0, offset, length: size as usize };
        let read = |mut state: MutexGuard<DiskState>| {
            let DiskState { volume, faults, .. } = &mut *state;
            let mut bytes = volume.inode(inode.0)?.content.read(offset, request.length);
            faults.corrupt(volume, request, &mut bytes);
            Ok(bytes)
        };
        answer!(self, reply, self.device.access(self.generation, request).and_then(read), bytes => reply.data(&bytes))
    }

    #[rustfmt::skip]
    fn write(
        &self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, bytes: &[u8], _: WriteFlags, flags: OpenFlags,
        _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        answer!(self, reply, self.write_data(inode.0, offset, bytes, flags.0 & O_DSYNC != 0), length => reply.written(length as u32))
    }

    fn fallocate(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let allocate = |mut state: MutexGuard<DiskState>| {
            if mode & !libc::FALLOC_FL_KEEP_SIZE != 0 {
                return Err(libc::EOPNOTSUPP);
            }
            let is_huge = length > state.capacity;
            let missing = if is_huge {
                u64::MAX
            } else {
                state.volume.inode(inode.0)?.content.missing_blocks(offset, length as usize)
            };
            state.require_space(inode.0, missing)?;
            state.volume.update_content(inode.0, |content| {
                if mode == 0 && offset + length > content.size() {
                    content.resize(offset + length);
                }
                content.allocate(offset, length as usize)
            })
        };
        answer!(self, reply, self.access(DiskAccessKind::Write, inode).and_then(allocate))
    }

    fn fsync(&self, _: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(self, reply, self.access(DiskAccessKind::Sync, inode).and_then(|mut state| state.volume.sync(inode.0)))
    }

    fn fsyncdir(&self, request: &Request, inode: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        if self.is_cached && !self.loses_entries {
            // The kernel treats `ENOSYS` as success, and sends no more such requests.
            return reply.error(Errno::ENOSYS);
        }
        self.fsync(request, inode, handle, data_only, reply)
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(self.next_handle.fetch_add(1, Ordering::Relaxed)), FopenFlags::empty());
        self.busy_poll.spin()
    }

    fn readdir(&self, _: &Request, inode: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let list = |state: MutexGuard<DiskState>| {
            let inodes = &state.volume.inodes;
            let directory = inodes.get(&inode.0).ok_or(libc::ESTALE)?;
            let dots = [(inode.0, "."), (directory.parent.max(ROOT_INODE), "..")]
                .map(|(number, name)| (number, FileType::Directory, name.into()));
            let entries =
                directory.entries.iter().map(|(name, number)| (*number, file_type(inodes[number].mode), name.clone()));
            Ok(dots.into_iter().chain(entries).collect())
        };
        let mut listings = self.listings();
        if offset == 0 || !listings.contains_key(&handle.0) {
            match self.state().and_then(list) {
                Ok(listing) => listings.insert(handle.0, listing),
                Err(errno) => return reply.error(Errno::from_i32(errno)),
            };
        }
        for ((number, kind, name), next_offset) in listings[&handle.0].iter().zip(1..).skip(offset as usize) {
            let is_full = reply.add(INodeNo(*number), next_offset, *kind, name);
            if is_full {
                break;
            }
        }
        reply.ok()
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.listings().remove(&handle.0);
        reply.ok();
        self.busy_poll.spin()
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        const FILES: u64 = 1 << 32;
        answer!(self, reply, self.state().map(|state| (state.volume.used_blocks, state.free_blocks())), (used, free) => {
            reply.statfs(used + free, free, free, FILES, FILES, BLOCK_SIZE as u32, MAX_NAME_BYTES as u32, BLOCK_SIZE as u32)
        })
    }
}
