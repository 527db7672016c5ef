//! Works out what a blocked thread waits for, and who has it.

use linux::tracee::Tracee;
use scheduler::{MAIN_PID, VirtualThread, WakeCondition, thread_number};

/// The value of a C library's mutex while it is locked and has waiters.
const CONTENDED_MUTEX: u32 = 2;

/// What a thread waits for, as far as that is known. Threads are given by their numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum AwaitedResource {
    Unknown,
    /// The `pthread_mutex_t` at an address. Its holder may have ended.
    Mutex {
        address: u64,
        holder: u32,
    },
    /// Any other futex.
    Futex {
        address: u64,
    },
    EndOfThread(u32),
    EndOfChild,
}

impl AwaitedResource {
    pub fn is_end_of_task(self) -> bool {
        matches!(self, Self::EndOfThread(_) | Self::EndOfChild)
    }

    /// Inspects a thread of a run. `tracee` is its process.
    pub(super) fn of(thread: &VirtualThread, tasks: &scheduler::VirtualTaskTable, tracee: &Tracee) -> Self {
        let address = match thread.blocked.as_ref().map(|call| &call.until) {
            Some(WakeCondition::Futex(wait)) => wait.address,
            Some(WakeCondition::Child) => return Self::EndOfChild,
            _ => return Self::Unknown,
        };
        if let Some(joined) = tasks.threads_of(thread.process).find(|other| other.clear_on_exit == address) {
            return Self::EndOfThread(joined.number());
        }
        // glibc's mutex has the lock, a count of recursive locks, and then the id of its holder.
        let ids = MAIN_PID..MAIN_PID + tasks.threads_created();
        match tracee.read_words(address).map(|[lock, holder]| (lock as u32, holder as u32)) {
            Ok((CONTENDED_MUTEX, holder)) if ids.contains(&holder) => {
                Self::Mutex { address, holder: thread_number(holder) }
            }
            _ => Self::Futex { address },
        }
    }
}
