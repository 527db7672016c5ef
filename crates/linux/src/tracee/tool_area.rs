//! The addresses and the system call number that faultload reserves for itself inside every tracee.

use crate::{PAGE_SIZE, TOOL_AREA};

/// The system call number that means "stop for the tracer". Unlike `int3`, it leaves the program's signal state alone.
///
/// The kernel has never implemented this call. A container's seccomp filter allows it, whereas a made-up number would
/// fail there without the tracer seeing it.
pub const TRAP_SYSCALL: u64 = libc::SYS_epoll_wait_old as u64;

/// The return address of the system calls that the tracer injects into a tracee. Seccomp filters must allow calls that
/// return here.
pub const GADGET_RETURN: u64 = TOOL_AREA.start + 2;

/// The address of `syscall; ret`, through which translated code makes a `write` that the tracer need not see.
pub const WRITE_GADGET: u64 = TOOL_AREA.start + 18;
/// The return address of that call, for which seccomp filters must allow it.
pub const WRITE_GADGET_RETURN: u64 = WRITE_GADGET + 2;

/// The address of a buffer in the tracee for the arguments and results of injected system calls.
pub const SCRATCH: u64 = TOOL_AREA.start + PAGE_SIZE;

pub const SCRATCH_SIZE: u64 = 8 * PAGE_SIZE;
