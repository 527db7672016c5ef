//! The queues of threads that wait on futexes.

use crate::{FutexWait, TaskId, VirtualTaskTable, VirtualThread, WakeCondition};

impl VirtualThread {
    pub fn futex_wait(&self) -> Option<FutexWait> {
        match self.blocked.as_ref()?.until {
            WakeCondition::Futex(wait) => Some(wait),
            _ => None,
        }
    }
}

impl VirtualTaskTable {
    /// Lists the threads whose wait on a futex `is_selected`, given their process. The longest waiting comes first.
    pub fn futex_waiters(&self, mut is_selected: impl FnMut(TaskId, FutexWait) -> bool) -> Vec<TaskId> {
        let mut waiters: Vec<_> = self
            .threads()
            .filter_map(|thread| {
                Some((thread.futex_wait().filter(|&wait| is_selected(thread.process, wait))?, thread.id))
            })
            .collect();
        waiters.sort_by_key(|(wait, _)| wait.ticket);
        waiters.into_iter().map(|(_, thread)| thread).collect()
    }

    /// Ends a thread's wait on a futex.
    pub fn wake_from_futex(&mut self, thread: TaskId) {
        if let Some(call) = self.threads.get_mut(&thread).and_then(|thread| thread.blocked.as_mut()) {
            call.until = WakeCondition::Woken;
        }
    }

    /// Makes a thread wait on another futex, which lies `distance` bytes from the one that it waits on.
    pub fn move_futex_waiter(&mut self, thread: TaskId, distance: u64) {
        let call = self.threads.get_mut(&thread).and_then(|thread| thread.blocked.as_mut());
        if let Some(WakeCondition::Futex(wait)) = call.map(|call| &mut call.until) {
            wait.address = wait.address.wrapping_add(distance);
        }
    }
}
