//! System calls that cannot finish yet. The tracer tries such a call again when its condition may have come true.

/// A system call in which a thread is blocked.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockedSyscall {
    pub number: i64,
    pub arguments: [u64; 6],
    pub until: WakeCondition,
    /// The virtual time at which the call times out, in nanoseconds.
    pub deadline: Option<u64>,
    /// What the call has achieved so far, such as the number of bytes that it has written.
    pub progress: u64,
    /// The signals that do not wake the thread.
    pub signal_mask: u64,
    /// The value of [`VirtualTaskTable::progress`](crate::VirtualTaskTable::progress) when the call was last tried.
    pub tried_at: u64,
}

/// What a blocked call waits for, besides its deadline and a signal.
#[derive(Clone, Debug, PartialEq)]
pub enum WakeCondition {
    Nothing,
    Futex(FutexWait),
    /// Another thread has woken the futex that the call waited on.
    Woken,
    /// One of these descriptors has one of the `POLL*` events that are given with it.
    Descriptors(Vec<(i32, i16)>),
    /// A child of the process has changed its state.
    Child,
    /// Any other thread has run. This serves the calls whose condition can be tested only by trying them.
    OtherThreadRan,
}

/// A thread's place in the queue of a futex.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FutexWait {
    pub address: u64,
    pub bitset: u32,
    /// Whether the futex may be in memory that another process has too.
    pub may_be_shared: bool,
    /// A number that is lower for a thread that began to wait earlier.
    pub ticket: u64,
}
