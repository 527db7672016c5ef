//! Faults in processes that run natively, whether timed mode started them or they were already running as a service.
//!
//! [`LiveBitFlip`] and [`LiveSyscallFault`] attach to a service with ptrace and never detach. They must therefore be
//! injected from a process of their own, whose exit releases the service.

mod bit_flip;
mod syscall_fault;
mod thread_flip;

pub use bit_flip::LiveBitFlip;
pub use syscall_fault::LiveSyscallFault;
pub use thread_flip::{AppliedFlip, BitFlipAttemptOutcome, flip_stopped_thread};

/// The longest that a live fault waits for a ptrace stop before it checks whether its time is up.
const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(10);
