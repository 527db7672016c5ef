//! The virtual kernel: system calls as a faulted program sees them, contained and the same in every run.
//!
//! Calls that can neither do harm nor vary go straight to the real kernel (see [`filter`]). The rest stop for the
//! tracer and are answered here, either from the state in [`VirtualKernel`] or by making the real call and normalising
//! its result. Nothing is recorded and replayed, so a run that a fault sends down a new path is served like any other.
//!
//! In timed mode the real kernel keeps processes, signals and timers, and only files, socket addresses, the date and
//! random bytes are handled here.

mod access_log;
mod directories;
mod dispatch;
mod files;
pub mod filter;
mod footprint;
mod identity;
mod inodes;
mod ipc;
mod locks;
mod memory;
mod paths;
mod pid_isolation;
mod procfs;
mod random;
mod random_stream;
mod rlimits;
mod sockets;
mod stat;
mod state;
mod syscall;
mod syscall_override;
mod time;
mod virtual_time;
mod waiting;
mod wall_clock;

pub use crate::x86_64::VirtualCpuid;
pub use access_log::GoldenSandboxAccessLog;
pub use files::{changes_files, read_open_flags};
pub use footprint::SyscallFootprint;
pub use identity::VIRTUAL_PID;
pub use paths::{fd_path, proc_fd_link};
pub use pid_isolation::PID_TARGETING_SYSCALLS;
pub use random_stream::TraceeRandomStream;
pub use rlimits::ContainmentLimits;
pub use state::VirtualKernel;
pub use syscall::{SyscallDisposition, SyscallHandlerContext};
pub use syscall_override::{SyscallDelay, SyscallOverride};
pub use wall_clock::VirtualWallClock;
