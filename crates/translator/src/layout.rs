//! The addresses of the code cache in a tracee. It has a page of slots, which are words that translated code shares
//! with the tracer, then room for the registers of threads, then the lookup table for indirect branches, and then the code.

use linux::PAGE_SIZE;
use linux::tracee::TOOL_AREA;
use std::ops::Range;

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

/// The program's `rsp`, saved while a stub uses a stack of its own.
pub const SPILLED_RSP: u64 = BASE + 232;
/// Nonzero if the process may make [inline calls](crate::InlineCallAllowance). The next slots say which.
pub const MAY_ANSWER_CALLS: u64 = BASE + 240;
pub const EVENTS_LEFT: u64 = BASE + 248;
pub const MAY_WAKE: u64 = BASE + 256;
pub const CLOCK_SECONDS: u64 = BASE + 264;
pub const CLOCK_NANOSECONDS: u64 = BASE + 272;
pub const CLOCK_STEP: u64 = BASE + 280;
pub const CLOCK_READINGS_LEFT: u64 = BASE + 288;
/// The number of [inline switches](crate::InlineSwitchPlan) that the process may still make.
pub const SWITCHES_LEFT: u64 = BASE + 296;
/// The address at which the running thread's registers are saved at the next of those.
pub const RUNNING_CONTEXT: u64 = BASE + 304;
/// The address of the record that the running thread's turn gets then.
pub const NEXT_TURN_RECORD: u64 = BASE + 312;
/// The value of [`COUNTER`] at the start of a turn.
pub const TURN_COUNTER: u64 = BASE + 320;
/// The value of [`EVENTS_LEFT`] at the start of a turn.
pub const TURN_EVENTS: u64 = BASE + 328;
/// The value of [`PAUSES_LEFT`] at the start of a turn.
pub const TURN_PAUSES: u64 = BASE + 336;
/// The descriptor to which the process may write without stopping, or all ones.
pub const WRITABLE_DESCRIPTOR: u64 = BASE + 344;
/// The address of the latest entry of the [string log](crate::string_log), which grows downwards.
pub const STRING_LOG_TOP: u64 = BASE + 352;
/// The number of entries that still fit in that log.
pub const STRING_LOG_ROOM: u64 = BASE + 360;
/// The bytes that are still free in [`ACCESS_LOG`].
pub const ACCESS_LOG_ROOM: u64 = BASE + 368;
/// The address of the latest access of a site whose switch is on.
pub const ACCESS_ADDRESS: u64 = BASE + 376;
/// An access is a [switch point](crate::SwitchPoint) only if its address has this value under the mask that follows.
pub const SWITCH_WORD: u64 = BASE + 384;
pub const SWITCH_WORD_MASK: u64 = BASE + 392;
/// The number of switch points that the process passes before it stops at one.
pub const SWITCH_POINTS_TO_PASS: u64 = BASE + 400;
/// The end of the stack of the stub for inline calls, which takes the rest of the page.
pub const STUB_STACK_END: u64 = BASE + PAGE_SIZE;

/// The records of the turns between inline switches.
pub const TURN_RECORDS: u64 = STUB_STACK_END;
pub const TURN_RECORDS_SIZE: u64 = PAGE_SIZE;
/// The saved registers of the threads that take those turns.
pub const CONTEXTS: u64 = TURN_RECORDS + TURN_RECORDS_SIZE;
pub const CONTEXT_SIZE: u64 = 3 * PAGE_SIZE;
pub const MAX_CONTEXTS: u64 = 16;
/// The string log takes the room of those registers, since a run whose accesses are tracked makes no inline switch.
pub const STRING_LOG: Range<u64> = CONTEXTS..LOOKUP_TABLE;
/// A run with switch points makes none either. It has a byte for each system call, which is nonzero if the call is one.
pub const CALL_SWITCHES: Range<u64> = TURN_RECORDS..CONTEXTS;
/// The same for access sites.
pub const SITE_SWITCHES: Range<u64> = CALL_SWITCHES.end..LOOKUP_TABLE;
/// The log from which those sites are chosen beforehand.
pub const ACCESS_LOG: Range<u64> = SITE_SWITCHES;

/// The lookup table for indirect branches. The low 16 bits of a target select an entry, which points to a chain of
/// entry stubs.
pub const LOOKUP_TABLE: u64 = CONTEXTS + MAX_CONTEXTS * CONTEXT_SIZE;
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
