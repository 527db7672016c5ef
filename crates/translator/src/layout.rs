//! The addresses of the code cache in a tracee. It has a page of slots, which are words that translated code shares
//! with the tracer, then the lookup table for indirect branches, and then the code.

use linux::PAGE_SIZE;
use linux::tracee::TOOL_AREA;

pub const BASE: u64 = TOOL_AREA.start + (1 << 20);

/// The instruction counter, which [`crate::counter`] describes.
pub const COUNTER: u64 = BASE;
/// The program's value of the register that translated code is using as scratch.
pub const SPILL: u64 = BASE + 8;
/// The program's `rax`, saved while an indirect branch is looked up, stuck bits are forced, or an access is marked.
pub const SPILLED_RAX: u64 = BASE + 16;
/// The target of the latest indirect branch.
pub const BRANCH_TARGET: u64 = BASE + 24;
/// The number of the trace exit that was taken last.
pub const EXIT_ID: u64 = BASE + 32;
/// Nonzero if the process must return to the tracer before each system call.
pub const STOP_AT_SYSCALLS: u64 = BASE + 40;
/// The program's `rax`, `rcx` and `r11`, which the system call that traps to the tracer overwrites.
pub const TRAP_SPILLS: [u64; 3] = [BASE + 48, BASE + 56, BASE + 64];

/// The mask that is ANDed into a word with [stuck bits](crate::StuckBits).
pub const STUCK_KEEP: u64 = BASE + 72;
/// The mask that is ORed into a word with stuck bits.
pub const STUCK_SET: u64 = BASE + 80;
/// The address of the word with stuck bits, if it is in memory.
pub const STUCK_ADDRESS: u64 = BASE + 88;
/// The program's flags, saved with `lahf; seto al` while stuck bits are forced.
pub const SPILLED_FLAGS: u64 = BASE + 96;
/// The running value of [`TranslatorState::path_hash`](crate::TranslatorState::path_hash).
pub const PATH_HASH: u64 = BASE + 104;
/// Room to save one vector or mask register.
pub const SPILLED_VECTOR: u64 = BASE + 128;
/// The program's `rdx`, saved while a memory access is marked in shadow memory.
pub const SPILLED_RDX: u64 = BASE + 192;
/// The program's `fs` base, from which the addresses of thread-local accesses are computed.
pub const FS_BASE: u64 = BASE + 200;
/// The mask with which `pext` turns an address into an offset in shadow memory.
pub const SHADOW_BITS: u64 = BASE + 208;
/// Nonzero if the process must return to the tracer at [sync points](crate::GoldenComparisonPoint).
pub const STOP_AT_SYNC_POINTS: u64 = BASE + 216;
/// The number of `pause` instructions that the process may still execute before it returns to the tracer.
pub const PAUSES_LEFT: u64 = BASE + 224;

/// The lookup table for indirect branches. The low 16 bits of a target select an entry, which points to a chain of
/// entry stubs.
pub const LOOKUP_TABLE: u64 = BASE + PAGE_SIZE;
pub const LOOKUP_TABLE_ENTRIES: u64 = 1 << 16;

pub const CODE: u64 = LOOKUP_TABLE + 8 * LOOKUP_TABLE_ENTRIES;
pub const END: u64 = CODE + (64 << 20);

/// The shadow memory, which is mapped only while accesses are tracked. It has a byte for each word of memory, followed
/// by a counter for each branch.
pub const SHADOW: u64 = END.next_multiple_of(1 << 20);
pub const SHADOW_WORDS: u64 = 256 << 20;
pub const BRANCH_COUNTS: u64 = SHADOW + SHADOW_WORDS;
pub const MAX_BRANCHES: u64 = 1 << 20;
pub const SHADOW_SIZE: u64 = SHADOW_WORDS + 8 * MAX_BRANCHES;
