//! The handler of each kind of FUSE request.

use super::{FuseRequestHandler, attributes, attributes_with_reference, file_type};
use crate::disk::device::NodeDiskState;
use crate::disk::faults::{DiskAccess, DiskAccessKind};
use disk::{BLOCK_SIZE, FileOwner, FsResult, MAX_NAME_BYTES, ROOT_INODE};
use fuser::*;
use libc::{O_ACCMODE, O_DSYNC, O_RDONLY, S_IFDIR, S_IFLNK, S_IFMT};
use results::service::DiskOperationKind;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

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

impl FuseRequestHandler {
    fn send_entry(&self, reply: ReplyEntry, found: FsResult<FileAttr>) {
        answer!(self, reply, found, attr => reply.entry(self.cache_ttl(), &attr, Generation(0)))
    }
}

impl Filesystem for FuseRequestHandler {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let wanted = if self.is_cached { InitFlags::FUSE_WRITEBACK_CACHE } else { InitFlags::FUSE_AUTO_INVAL_DATA };
        config.add_capabilities(wanted).map_err(|_| std::io::ErrorKind::Unsupported.into())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let look = |mut state: MutexGuard<NodeDiskState>| match state.volume.lookup(parent.0, name) {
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
        let get = |mut state: MutexGuard<NodeDiskState>| {
            let actual = attributes(&mut state, inode.0)?;
            // The kernel drops the cached pages of a file whose time has changed, so that reads reach a new fault. It
            // asks with a handle before a read, and without one for `stat`, so programs still see the true time.
            let nudge = Duration::from_nanos(handle.map_or(0, |_| state.fault_changes));
            Ok(FileAttr { mtime: actual.mtime + nudge, ..actual })
        };
        answer!(self, reply, self.state().and_then(get), attr => reply.attr(self.cache_ttl(), &attr))
    }

    fn setattr(
        &self,
        _: &Request,
        number: INodeNo,
        mode: Option<u32>,
        user: Option<u32>,
        group: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let change = |mut state: MutexGuard<NodeDiskState>| {
            if let Some(size) = size {
                let is_shorter = size < state.volume.inode(number.0)?.content.size();
                state.volume.resize(number.0, size)?;
                if is_shorter {
                    state = self.device.observe(state, DiskOperationKind::Truncate, |volume| volume.path(number.0))?;
                }
            }
            let inode = state.volume.inode(number.0)?;
            inode.mode = mode.map_or(inode.mode, |mode| inode.mode & S_IFMT | mode & !S_IFMT);
            inode.owner =
                FileOwner { user: user.unwrap_or(inode.owner.user), group: group.unwrap_or(inode.owner.group) };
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
        let link = |mut state: MutexGuard<NodeDiskState>| {
            state.volume.link(parent.0, name, inode.0).and_then(|()| attributes_with_reference(&mut state, inode.0))
        };
        self.send_entry(reply, self.access(DiskAccessKind::Write, inode).and_then(link))
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let remove = |mut state: MutexGuard<NodeDiskState>| {
            state.volume.remove(parent.0, name)?;
            self.device.observe(state, DiskOperationKind::Remove, |volume| volume.path(parent.0).join(name)).map(drop)
        };
        answer!(self, reply, self.access(DiskAccessKind::Write, parent).and_then(remove))
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply)
    }

    fn rename(
        &self,
        _: &Request,
        from: INodeNo,
        old: &OsStr,
        to: INodeNo,
        new: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let rename = |mut state: MutexGuard<NodeDiskState>| {
            state.volume.rename((from.0, old), (to.0, new), flags.bits())?;
            self.device.observe(state, DiskOperationKind::Rename, |volume| volume.path(to.0).join(new)).map(drop)
        };
        answer!(self, reply, self.access(DiskAccessKind::Write, from).and_then(rename))
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let is_read_only = flags.0 & O_ACCMODE == O_RDONLY;
        let opened = self.access(DiskAccessKind::Open, inode).and_then(|mut state| {
            let NodeDiskState { volume, faults, .. } = &mut *state;
            if !is_read_only && faults.is_read_only() {
                faults.check_access(volume, DiskAccess::without_data(DiskAccessKind::Write, inode.0))?;
            }
            volume.adjust_handles(inode.0, 1)
        });
        answer!(self, reply, opened, () => reply.opened(FileHandle(0), self.open_flags()))
    }

    /// Creates and opens a file in one step. A disk with I/O faults refuses this, so that the kernel asks for `mknod`
    /// and `open`, each of which a fault can hit.
    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let made = if self.is_cached { self.create_inode(parent, name, mode, owner, &[]) } else { Err(libc::ENOSYS) };
        let opened = made.and_then(|attr| self.state()?.volume.adjust_handles(attr.ino.0, 1).map(|()| attr));
        let (ttl, flags) = (self.cache_ttl(), self.open_flags());
        answer!(self, reply, opened, attr => reply.created(ttl, &attr, Generation(0), FileHandle(0), flags))
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        answer!(self, reply, self.state().and_then(|mut state| state.volume.adjust_handles(inode.0, -1)))
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let request = DiskAccess { kind: DiskAccessKind::Read, inode: inode.0, offset, length: size as usize };
        let read = |mut state: MutexGuard<NodeDiskState>| {
            let NodeDiskState { volume, faults, .. } = &mut *state;
            let mut bytes = volume.inode(inode.0)?.content.read(offset, request.length);
            faults.corrupt(volume, request, &mut bytes);
            Ok(bytes)
        };
        answer!(self, reply, self.device.access(self.generation, request).and_then(read), bytes => reply.data(&bytes))
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let written = self.write_data(inode.0, offset, bytes, flags.0 & O_DSYNC != 0);
        answer!(self, reply, written, length => reply.written(length as u32))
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
        let allocate = |mut state: MutexGuard<NodeDiskState>| {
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
            if mode == 0 && offset + length > state.volume.inode(inode.0)?.content.size() {
                state.volume.resize(inode.0, offset + length)?;
            }
            state.volume.allocate(inode.0, offset, length as usize)
        };
        answer!(self, reply, self.access(DiskAccessKind::Write, inode).and_then(allocate))
    }

    fn fsync(&self, _: &Request, inode: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let synced = match self.access(DiskAccessKind::Sync, inode) {
            Ok(state) => self
                .device
                .observe(state, DiskOperationKind::Sync, |volume| volume.path(inode.0))
                .and_then(|mut state| state.volume.sync(inode.0, data_only)),
            Err(errno) => self.state().and_then(|mut state| state.volume.fail_sync(inode.0)).and(Err(errno)),
        };
        answer!(self, reply, synced)
    }

    fn fsyncdir(&self, request: &Request, inode: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.fsync(request, inode, handle, data_only, reply)
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(self.next_handle.fetch_add(1, Ordering::Relaxed)), FopenFlags::empty());
        self.busy_poll.spin()
    }

    fn readdir(&self, _: &Request, inode: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let list = |state: MutexGuard<NodeDiskState>| {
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
        let blocks = self.state().map(|state| (state.volume.used_blocks, state.free_blocks()));
        let block_size = BLOCK_SIZE as u32;
        answer!(self, reply, blocks, (used, free) => {
            reply.statfs(used + free, free, free, FILES, FILES, block_size, MAX_NAME_BYTES as u32, block_size)
        })
    }
}
