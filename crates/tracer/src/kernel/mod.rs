//! The virtual kernel: system calls as a faulted program sees them, contained and the same in every run.
//!
//! Calls that can neither do harm nor vary go straight to the real kernel (see [`filter`]). The rest stop for the
//! tracer and are answered here, either from the state in [`VirtualKernel`] or by making the real call and normalising
//! its result. Nothing is recorded and replayed, so a run that a fault sends down a new path is served like any other.
//!
//! In exact mode, threads, processes, signals, timers and locks are kept in the `scheduler` crate's table, and no call
//! blocks in the real kernel. In timed mode the real kernel keeps processes, signals and timers, and only files, socket addresses, the date and
//! random bytes are handled here.

mod access_log;
mod blocking;
mod channels;
mod directories;
mod dispatch;
mod files;
pub mod filter;
mod footprint;
mod futex;
mod identity;
mod inodes;
mod ipc;
mod locks;
mod memory;
mod named_pipes;
mod paths;
mod pid_isolation;
mod procfs;
mod random;
mod random_stream;
mod rlimits;
mod signal_queue;
mod signals;
mod sockets;
mod stat;
mod state;
mod syscall;
mod syscall_override;
mod tasks;
mod time;
mod timers;
mod transfers;
mod virtual_time;
mod waiting;
mod wall_clock;

pub use crate::x86_64::VirtualCpuid;
pub use access_log::GoldenSandboxAccessLog;
pub(crate) use channels::ChannelTable;
pub use files::{changes_files, read_open_flags};
pub use footprint::SyscallFootprint;
pub use paths::{fd_path, proc_fd_link};
pub use pid_isolation::PID_TARGETING_SYSCALLS;
pub use random_stream::TraceeRandomStream;
pub use rlimits::ContainmentLimits;
pub(crate) use rlimits::VirtualRlimits;
pub(crate) use signal_queue::is_ignored_by_default;
pub(crate) use signals::load_signal_stack;
pub use state::{VirtualKernel, VirtualMachineShape};
pub use syscall::{SyscallDisposition, SyscallHandlerContext};
pub use syscall_override::{SyscallDelay, SyscallOverride};
pub use tasks::CloneRequest;
pub use wall_clock::VirtualWallClock;
