//! Threads under ptrace.
//!
//! A [`Tracee`] is one traced thread. Exact mode drives a single one. [`TracedProcessTree`] follows a program that it
//! starts, with all its threads and descendants, and [`AttachedProcesses`] follows processes that were already running.
//! All three implement [`TraceeSet`], so that one stop loop can serve them.

mod attached;
mod events;
mod interrupted;
mod memory;
mod ptrace;
mod registers;
mod remote;
mod stop;
mod thread;
pub(crate) mod ticks;
mod tool_area;
mod tree;
mod watchdog;

pub use crate::TOOL_AREA;
pub use attached::{AttachedProcesses, delay_exit_notification};
pub use events::{AllTraceesExited, TraceeEvent, TraceeSet};
pub use interrupted::{InterruptedThread, with_interrupted};
pub use registers::{GeneralPurposeRegisters, XsaveState};
pub use remote::SyscallWouldBlockError;
pub use stop::{SignalInfo, TraceeStop};
pub use thread::Tracee;
pub use tool_area::{GADGET_RETURN, SCRATCH, SCRATCH_SIZE, TRAP_SYSCALL, WRITE_GADGET, WRITE_GADGET_RETURN};
pub use tree::TracedProcessTree;
pub use watchdog::TraceeWatchdog;
