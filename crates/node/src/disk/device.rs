//! The state of a disk, which the threads that serve the kernel share with the one that serves the node agent.

use super::faults::{DiskAccess, DiskFaults};
use super::watch::DiskWatches;
use disk::{BLOCK_SIZE, FsResult, PowerLossMemoryFileSystem};
use results::service::DiskOperationKind;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The files on a node's disk, and the faults that are active on it.
pub struct NodeDiskState {
    pub volume: PowerLossMemoryFileSystem,
    pub faults: DiskFaults,
    pub watches: DiskWatches,
    /// The number of bytes that the disk holds when no fault makes it smaller.
    pub capacity: u64,
    /// The number of the current mount. A mount that has lost power can linger, and must not touch the volume.
    pub mount_generation: u64,
    /// How many times a fault has begun or ended.
    pub fault_changes: u64,
}

/// A handle to a [`NodeDiskState`] that threads can share.
#[derive(Clone)]
pub struct FuseDiskStateHandle {
    state: Arc<Mutex<NodeDiskState>>,
    fault_ended: Arc<Condvar>,
}

impl NodeDiskState {
    pub fn free_blocks(&self) -> u64 {
        self.capacity.min(self.faults.capacity()).saturating_sub(self.volume.used_bytes()) / BLOCK_SIZE
    }

    /// Fails with `ENOSPC` unless `blocks` more blocks fit. That counts as a hit of each fault that fills the disk.
    pub fn require_space(&mut self, inode: u64, blocks: u64) -> FsResult {
        if blocks > self.free_blocks() {
            self.faults.record_out_of_space(&self.volume, inode);
            return Err(libc::ENOSPC);
        }
        Ok(())
    }
}

impl FuseDiskStateHandle {
    pub fn new(state: NodeDiskState) -> Self {
        Self { state: Arc::new(Mutex::new(state)), fault_ended: Arc::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, NodeDiskState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Cuts short the wait of an access that a fault is delaying, or that a watch has let go.
    pub fn wake(&self) {
        self.fault_ended.notify_all();
    }

    /// Locks the disk for the mount with this generation number. Fails with `EIO` if a later mount has replaced it.
    pub fn lock_for_mount(&self, mount: u64) -> FsResult<MutexGuard<'_, NodeDiskState>> {
        Some(self.lock()).filter(|state| state.mount_generation == mount).ok_or(libc::EIO)
    }

    /// Locks the disk for an access, which the active faults may first fail or delay. Like a real disk, a mount does
    /// one access at a time.
    pub fn access(&self, mount: u64, request: DiskAccess) -> FsResult<MutexGuard<'_, NodeDiskState>> {
        let mut state = self.lock_for_mount(mount)?;
        let NodeDiskState { volume, faults, .. } = &mut *state;
        let delay = faults.check_access(volume, request)?;
        if delay > Duration::ZERO {
            state = self.fault_ended.wait_timeout(state, delay).unwrap_or_else(PoisonError::into_inner).0;
        }
        Some(state).filter(|state| state.mount_generation == mount).ok_or(libc::EIO)
    }

    /// Shows an operation to the watches, and waits for as long as one holds it. `path` gives the path of the
    /// operation's file. Returns the disk again, unless the node is being killed.
    ///
    /// An operation that has had its effect must then still succeed, or the kernel's caches would miss that effect.
    pub fn observe<'a>(
        &self,
        mut state: MutexGuard<'a, NodeDiskState>,
        operation: DiskOperationKind,
        path: impl FnOnce(&PowerLossMemoryFileSystem) -> PathBuf,
    ) -> Option<MutexGuard<'a, NodeDiskState>> {
        let NodeDiskState { volume, watches, .. } = &mut *state;
        let Some(max_hold) = watches.observe(operation, || path(volume)) else { return Some(state) };
        let mount = state.mount_generation;
        let waited = self.fault_ended.wait_timeout_while(state, max_hold, |state| state.watches.is_holding());
        let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
        let is_aborted = state.watches.finish_hold();
        Some(state).filter(|state| !is_aborted && state.mount_generation == mount)
    }

    /// Syncs a file. It fails if a watch holds the sync until the node is killed, so that no thread can take it for done.
    pub fn sync(&self, state: MutexGuard<'_, NodeDiskState>, inode: u64, is_data_only: bool) -> FsResult {
        let state = self.observe(state, DiskOperationKind::Sync, |volume| volume.path(inode));
        state.map_or(Err(libc::EINTR), |mut state| state.volume.sync(inode, is_data_only))
    }
}
