//! The reasons for which a tracee stops, and the details of a signal that stopped it.

/// The reason why a traced thread has stopped and returned control to the tracer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceeStop {
    /// The thread is entering a traced system call, which has not run yet. A `foreign` call uses the 32-bit convention.
    SyscallEntry { foreign: bool },
    /// A system call that the tracer let run has returned.
    SyscallExit,
    /// The thread has loaded a new program, and is still inside `execve`.
    Exec,
    /// A signal is about to be delivered.
    Signal(i32),
    /// The thread was interrupted by the tracer, or stopped for an event that needs no handling.
    Paused,
    /// The kernel killed the thread with this signal for something that it did, such as leaving no room for a signal
    /// frame.
    Killed(i32),
    /// The thread sleeps in a call that only another process could complete, and none will. It cannot be resumed, only
    /// dropped.
    Blocked,
    /// The thread has passed a limit of its [`TraceeWatchdog`](super::TraceeWatchdog). It cannot be resumed, only
    /// dropped.
    LimitExceeded,
}

/// A signal's `siginfo_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SignalInfo(pub [u64; 16]);

impl SignalInfo {
    /// Describes a signal by its number and `si_code`. `details` are the first two words after those: the sender's
    /// process and user id, or a timer's id, and then a value or a child's status.
    pub fn new(signal: i32, code: i32, details: [u64; 2]) -> Self {
        let mut words = [0; 16];
        words[..4].copy_from_slice(&[(signal as u32).into(), (code as u32).into(), details[0], details[1]]);
        Self(words)
    }

    pub fn signal(&self) -> i32 {
        self.0[0] as i32
    }

    /// The signal's `si_code`, which says why the kernel raised it.
    pub fn code(&self) -> i32 {
        self.0[1] as i32
    }

    /// Whether a process sent the signal, in which case it carries a sender in place of a fault address.
    pub fn is_user_sent(&self) -> bool {
        self.code() <= 0
    }

    /// The faulting address of a signal that the processor raised.
    pub fn address(&self) -> u64 {
        self.0[2]
    }

    pub fn set_address(&mut self, address: u64) {
        self.0[2] = address;
    }

    /// Replaces the process id of the sender, and keeps the user id beside it.
    pub fn set_sender(&mut self, pid: u32) {
        self.0[2] = self.0[2] >> 32 << 32 | u64::from(pid);
    }
}
