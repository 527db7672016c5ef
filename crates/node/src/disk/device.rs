//! A volume with its ailments, as the thread that serves the kernel and the one that takes orders share it.

use super::block::BLOCK_SIZE;
use super::faults::{DiskAccess, DiskAccessKind, DiskFaults};
use super::volume::{FsResult, MemoryFileSystem};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub struct DiskState {
    pub volume: MemoryFileSystem,
    pub faults: DiskFaults,
    pub capacity: u64,
    /// Counts the mounts. One that has lost power can linger, and must not touch the volume.
    pub mount_generation: u64,
    /// Counts the faults that have begun or ended.
    pub fault_changes: u64,
}

#[derive(Clone)]
pub struct SharedDisk(Arc<(Mutex<DiskState>, Condvar)>);

impl DiskState {
    pub fn free_blocks(&self) -> u64 {
        self.capacity.min(self.faults.capacity()).saturating_sub(self.volume.used_bytes()) / BLOCK_SIZE
    }

    pub fn require_space(&mut self, inode: u64, blocks: u64) -> FsResult {
        if blocks > self.free_blocks() {
            self.faults.record_out_of_space(&self.volume, inode);
            return Err(libc::ENOSPC);
        }
        Ok(())
    }
}

impl SharedDisk {
    pub fn new(state: DiskState) -> Self {
        Self(Arc::new((Mutex::new(state), Condvar::new())))
    }

    pub fn lock(&self) -> MutexGuard<'_, DiskState> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the wait of an access that a fault is holding up.
    pub fn wake(&self) {
        self.0.1.notify_all();
    }

    pub fn lock_for_mount(&self, mount: u64) -> FsResult<MutexGuard<'_, DiskState>> {
        Some(self.lock()).filter(|state| state.mount_generation == mount).ok_or(libc::EIO)
    }

    /// Lets the ailments have their way with an access. Like a real disk, it does one at a time.
    pub fn access(&self, mount: u64, request: DiskAccess) -> FsResult<MutexGuard<'_, DiskState>> {
        let mut state = self.lock_for_mount(mount)?;
        let DiskState { volume, faults, .. } = &mut *state;
        let delay = faults.check_access(volume, request)?;
        if delay > Duration::ZERO {
            state = self.0.1.wait_timeout(state, delay).unwrap_or_else(PoisonError::into_inner).0;
        }
        Some(state).filter(|state| state.mount_generation == mount).ok_or(libc::EIO)
    }
}

impl DiskAccess {
    /// Of no data.
    pub fn without_data(access: DiskAccessKind, inode: u64) -> Self {
        Self { kind: access, inode, offset: 0, length: 0 }
    }
}
