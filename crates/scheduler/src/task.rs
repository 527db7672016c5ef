//! What is known about one thread and one process.

use crate::{BlockedSyscall, PendingSignals, VirtualTimer, VirtualTimerId};
use std::collections::BTreeMap;

/// The id by which a program knows one of its threads or processes. It is the same in every run.
pub type TaskId = u32;

/// The id of the program's first process. Later threads and processes get the following ids.
pub const MAIN_PID: TaskId = 4242;
/// The id of the parent of the first process and of orphans, which is no part of the run.
pub const INIT_PID: TaskId = 1;

/// A thread of the program. The real kernel knows only of its process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VirtualThread {
    pub id: TaskId,
    pub process: TaskId,
    /// The system call that the thread is blocked in, if any.
    pub blocked: Option<BlockedSyscall>,
    /// The signals that the thread blocks. For the running thread, the real kernel may have a newer mask.
    pub signal_mask: u64,
    pub pending: PendingSignals,
    /// The three words of the thread's `stack_t`, if it has an alternate signal stack.
    pub signal_stack: Option<[u64; 3]>,
    /// The address that is cleared and woken when the thread exits, or 0.
    pub clear_on_exit: u64,
    /// The address of the head of the thread's list of robust futexes, or 0.
    pub robust_list: u64,
}

impl VirtualThread {
    pub fn number(&self) -> u32 {
        thread_number(self.id)
    }
}

/// Returns a thread's number, counted from 1 in order of creation across all processes of the run.
pub fn thread_number(id: TaskId) -> u32 {
    id - MAIN_PID + 1
}

/// The address space of a process between two calls of `execve`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProcessImage {
    /// A number that changes with each fork and exec.
    pub id: u64,
    /// The `id` of the image that this one was forked from, or 0 after an exec.
    pub parent_id: u64,
    /// The stack pointer at the program's first instruction. The arguments and the environment lie above it.
    pub stack_base: u64,
}

/// Whether the threads of a process may run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ProcessRunState {
    #[default]
    Running,
    /// A signal has stopped the process.
    Stopped,
    /// The process waits for the child with this id, which shares its memory, to load a program or to exit.
    InVfork(TaskId),
    /// The process has ended, and its parent has not waited for it yet.
    Zombie,
}

/// A process of the program, as the program sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VirtualProcess {
    pub id: TaskId,
    /// The process's number, counted from 1 in order of creation.
    pub number: u32,
    pub parent: TaskId,
    pub group: TaskId,
    pub session: TaskId,
    pub image: ProcessImage,
    pub state: ProcessRunState,
    /// The latest change of state that the parent has not waited for yet.
    pub unreported: Option<crate::ChildStatusChange>,
    /// The signals for the process that every thread blocked when they were sent.
    pub pending: PendingSignals,
    pub timers: BTreeMap<VirtualTimerId, VirtualTimer>,
    /// The signal that the parent gets when the process ends, or 0.
    pub exit_signal: i32,
    /// The signal that the process gets when its parent ends, or 0.
    pub parent_death_signal: i32,
    /// Whether the process adopts the orphans among its descendants.
    pub is_subreaper: bool,
    /// Whether the process has a `signalfd`, whose readiness only the process itself can test.
    pub has_signal_descriptor: bool,
    /// The alternate signal stack that the real kernel has for the process.
    pub loaded_signal_stack: Option<[u64; 3]>,
}
