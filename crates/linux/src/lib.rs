//! Typed wrappers around the Linux interfaces that faultload uses. All of its unsafe code is here, except for that of
//! the `guard` library.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("faultload runs on x86-64 Linux only");

pub mod cleanup;
mod conntrack;
pub mod descriptors;
pub mod directory_lock;
pub mod elf;
pub mod heap;
pub mod instruction_traps;
pub mod maps;
pub mod memory;
pub mod memory_usage;
pub mod netlink;
mod nftables;
pub mod packets;
pub mod privileges;
pub mod process;
pub mod redirect;
pub mod seccomp;
pub mod skewed_clock;
pub mod status;
pub mod tracee;
pub mod unwind;

use std::io;
use std::ops::Range;

pub const PAGE_SIZE: u64 = 4096;

/// The address range that faultload reserves in every tracee. It is at least seven bit flips away from where the kernel
/// puts programs, heaps, libraries and stacks, so that a corrupted pointer is unlikely to reach it.
pub const TOOL_AREA: Range<u64> = 0x1a6c_0000_0000..0x1a6d_0000_0000;

/// Turns the C convention of -1 and `errno` into a `Result`.
fn check_errno(status: impl Into<i64>) -> io::Result<i64> {
    match status.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
