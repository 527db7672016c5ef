//! The threads and processes of a run in exact mode, and the choice of which thread runs next. This crate does no I/O:
//! the `tracer` tells it what the program asks for, and carries out what it decides.
//!
//! One thread runs at a time. It keeps the processor until it blocks, yields or ends, or until it has made a number of
//! traced system calls that is drawn from the seed. The next thread is drawn from the seed too. A native run sees all
//! of these events, so it has the same schedule as a translated one.
//!
//! A thread that waits for another by spinning makes no such call. If the golden run does that, the campaign uses
//! [`SchedulingPolicy::Preemptive`], which also switches after a number of instructions.
//!
//! All of this state is plain data, so that a fork can copy it and two runs can be compared.

#![forbid(unsafe_code)]

mod blocked_call;
mod children;
mod foresight;
mod futexes;
mod locks;
mod schedule;
mod signals;
mod table;
mod task;
mod timers;

pub use blocked_call::{BlockedSyscall, FutexWait, WakeCondition};
pub use children::{ChildSelector, ChildStatusChange};
pub use foresight::{EVENTS_WITHIN_ANY_SLICE, INSTRUCTIONS_WITHIN_ANY_SLICE};
pub use locks::{FileLock, FileLockHolder, FileLockOwner, FileLockTable};
pub use schedule::SchedulingPolicy;
pub use signals::{PendingSignals, signal_bit};
pub use table::VirtualTaskTable;
pub use task::{
    INIT_PID, MAIN_PID, ProcessImage, ProcessRunState, TaskId, VirtualProcess, VirtualThread, thread_number,
};
pub use timers::{ExpiredTimerDescriptor, TimerNotification, VirtualTimer, VirtualTimerId};
