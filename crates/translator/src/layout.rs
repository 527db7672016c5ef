//! Where the cache lies in a tracee: a page of slots, the table for indirect branches, then code.

use linux::PAGE_SIZE;
use linux::tracee::TOOL_AREA;

pub const BASE: u64 = TOOL_AREA.start + (1 << 20);

/// See [`crate::counter`].
pub const COUNTER: u64 = BASE;
/// The program's value of the register that the running stub has borrowed.
pub const SPILL: u64 = BASE + 8;
/// The program's `rax`, during the lookup of an indirect branch or the forcing of a stuck word.
pub const SPILLED_RAX: u64 = BASE + 16;
/// Where the latest indirect branch leads.
pub const BRANCH_TARGET: u64 = BASE + 24;
/// Which exit was taken.
pub const EXIT_ID: u64 = BASE + 32;
pub const STOP_AT_SYSCALLS: u64 = BASE + 40;
/// The program's `rax`, `rcx` and `r11`, which the call that stops for the tracer destroys.
pub const TRAP_SPILLS: [u64; 3] = [BASE + 48, BASE + 56, BASE + 64];

/// What is done to a [stuck word](crate::Defect): bits kept, bits set, and for memory its address.
pub const STUCK_KEEP: u64 = BASE + 72;
pub const STUCK_SET: u64 = BASE + 80;
pub const STUCK_ADDRESS: u64 = BASE + 88;
/// The program's flags while that is done, as `lahf; seto al` gives them.
pub const SPILLED_FLAGS: u64 = BASE + 96;
/// See [`crate::Reading::path`].
pub const PATH_HASH: u64 = BASE + 104;
/// Room for one vector or mask register.
pub const SPILLED_VECTOR: u64 = BASE + 128;
/// For the marking of [touches](crate::Touched): the program's `rdx`, its `fs` base, and a mask.
pub const SPILLED_RDX: u64 = BASE + 192;
pub const FS_BASE: u64 = BASE + 200;
pub const SHADOW_BITS: u64 = BASE + 208;
pub const STOP_AT_SYNC_POINTS: u64 = BASE + 216;

/// By the low 16 bits of a native address, the first of a chain of entry stubs.
pub const LOOKUP_TABLE: u64 = BASE + PAGE_SIZE;
pub const LOOKUP_TABLE_ENTRIES: u64 = 1 << 16;

pub const CODE: u64 = LOOKUP_TABLE + 8 * LOOKUP_TABLE_ENTRIES;
pub const END: u64 = CODE + (64 << 20);

/// Mapped only while touches are noted: a byte for each word, and then a count for each branch.
pub const SHADOW: u64 = END.next_multiple_of(1 << 20);
pub const SHADOW_WORDS: u64 = 256 << 20;
pub const BRANCH_COUNTS: u64 = SHADOW + SHADOW_WORDS;
pub const MAX_BRANCHES: u64 = 1 << 20;
pub const SHADOW_SIZE: u64 = SHADOW_WORDS + 8 * MAX_BRANCHES;
