//! A volume with its ailments, as the thread that serves the kernel and the one that takes orders share it.

use super::ailments::{Access, Ailments, Touch};
use super::block::BLOCK;
use super::volume::{Done, Volume};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub struct State {
    pub volume: Volume,
    pub ailments: Ailments,
    pub capacity: u64,
    /// Counts the mounts. One that has lost power can linger, and must not touch the volume.
    pub mount: u64,
    /// Counts the faults that have begun or ended.
    pub changes: u64,
}

#[derive(Clone)]
pub struct Device(Arc<(Mutex<State>, Condvar)>);

impl State {
    pub fn free_blocks(&self) -> u64 {
        self.capacity.min(self.ailments.capacity()).saturating_sub(self.volume.used_bytes()) / BLOCK
    }

    pub fn need_room(&mut self, inode: u64, blocks: u64) -> Done {
        if blocks > self.free_blocks() {
            self.ailments.note_lack_of_room(&self.volume, inode);
            return Err(libc::ENOSPC);
        }
        Ok(())
    }
}

impl Device {
    pub fn new(state: State) -> Self {
        Self(Arc::new((Mutex::new(state), Condvar::new())))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the wait of an access that a fault is holding up.
    pub fn wake(&self) {
        self.0.1.notify_all();
    }

    pub fn of_mount(&self, mount: u64) -> Done<MutexGuard<'_, State>> {
        Some(self.lock()).filter(|state| state.mount == mount).ok_or(libc::EIO)
    }

    /// Lets the ailments have their way with an access. Like a real disk, it does one at a time.
    pub fn access(&self, mount: u64, touch: Touch) -> Done<MutexGuard<'_, State>> {
        let mut state = self.of_mount(mount)?;
        let State { volume, ailments, .. } = &mut *state;
        let delay = ailments.admit(volume, touch)?;
        if delay > Duration::ZERO {
            state = self.0.1.wait_timeout(state, delay).unwrap_or_else(PoisonError::into_inner).0;
        }
        Some(state).filter(|state| state.mount == mount).ok_or(libc::EIO)
    }
}

impl Touch {
    /// Of no data.
    pub fn of(access: Access, inode: u64) -> Self {
        Self { access, inode, offset: 0, length: 0 }
    }
}
