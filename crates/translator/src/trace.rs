//! The description of a translated trace, which the translation produces and the code cache keeps.

use crate::branch_profile::BranchProfile;
use crate::counter::TraceInstructionCounts;
use crate::emit::{CodeBuffer, JumpFixup};
use crate::generated_code::GeneratedCodeSource;
use crate::switch_points::{AccessSiteId, AccessSiteTable};
use indexmap::IndexSet;

/// A point at which execution can leave a translated trace.
#[derive(Clone, Copy, Debug)]
pub struct TranslatedTraceExit {
    pub kind: TranslatedTraceExitKind,
    /// The program address at which execution continues. For an indirect branch, it is the address of the branch
    /// itself.
    pub pc: u64,
    /// The number of the trace's instructions that have been executed when this exit is taken.
    pub executed: u8,
}

/// The reason why execution leaves a trace at one of its exits.
#[derive(Clone, Copy, Debug)]
pub enum TranslatedTraceExitKind {
    /// A jump to a known address. Patching `jump` links it to another trace.
    Direct { jump: JumpFixup },
    /// An indirect jump, call or return, which has changed `rsp` by `stack_change`.
    Indirect { stack_change: i32 },
    /// The trace was not entered, because adding its cost to the counter passed the limit.
    Expired,
    /// The next instruction is a system call or a sync point at which the process is to stop.
    BeforeSyscall,
    /// The process has executed one `pause` instruction more than it may.
    Spinning,
    /// The trace was not entered, because the generated code that it was translated from has changed.
    Outdated,
    /// The next instruction does not fit in the [string log](crate::string_log).
    LogFull,
    /// The next instruction is a switch point at this site, or without a site does not fit in the access log.
    SwitchAtAccess(Option<AccessSiteId>),
    /// The next instruction is a system call that is a switch point.
    SwitchAtSyscall,
}

/// A point in translated code at which a signal or a traced system call can stop the process, with the program address
/// that it stands for.
#[derive(Clone, Copy)]
pub struct TranslatedCodeStopPoint {
    /// The offset from the start of the trace's translated code.
    pub code_offset: u16,
    /// The offset of the matching program address from the one at which the trace starts.
    pub native_offset: i64,
    /// The number of the trace's instructions that have been executed at this point.
    pub executed: u8,
    pub fixup: TranslatedRegisterFixup,
}

/// The correction that gives the registers their native values at a [`TranslatedCodeStopPoint`].
#[derive(Clone, Copy)]
pub enum TranslatedRegisterFixup {
    Nothing,
    /// The register with this number must be restored from the spill slot.
    Restore(u8),
    /// `syscall` has put a code cache address in `rcx`, which must become the program's address.
    ReturnAddress,
    /// The process was forcing stuck bits in memory, so `rax` and `rcx` must be restored.
    StuckMemory,
    /// The trace could not read the generated code that it was translated from. `rax` and `rcx` must be restored.
    UnreadableSource,
}

/// The machine code of a newly translated trace, with its exits and stop points.
pub struct TranslatedTrace {
    pub code: CodeBuffer,
    /// The address in the cache at which the trace is entered.
    pub entry: u64,
    /// What the trace checks when it is entered, if it is a translation of generated code.
    pub source: Option<GeneratedCodeSource>,
    pub cost: TraceInstructionCounts,
    pub exits: Vec<TranslatedTraceExit>,
    pub stop_points: Vec<TranslatedCodeStopPoint>,
    /// The address of the stub for the [`TranslatedTraceExitKind::Expired`] exit.
    pub expired_stub: u64,
    /// Whether the tracer must record the memory accesses of the trace's first instruction.
    pub needs_tracer: bool,
}

/// The addresses of the stubs that all traces share.
#[derive(Clone, Copy)]
pub struct PermanentStubs {
    /// The stub that stops the process for the tracer.
    pub trap: u64,
    pub inline_call: u64,
    pub inline_switch: u64,
}

/// Where in the code cache a new trace goes, and what it needs to know about the cache.
pub struct CodeCachePlacement<'a> {
    pub address: u64,
    /// The number that the trace's first exit gets.
    pub first_exit: u32,
    pub stubs: PermanentStubs,
    pub instrumentation: &'a mut InstrumentationOptions,
}

/// What translated code does besides counting instructions.
#[derive(Default)]
pub struct InstrumentationOptions {
    /// Whether each branch updates the hash of the control-flow path.
    pub hash_path: bool,
    /// The addresses of the branches whose executions are counted, in the order of their counters. It is `Some` exactly
    /// while memory accesses are tracked.
    pub counted_branches: Option<IndexSet<u64>>,
    pub sync_points: Vec<GoldenComparisonPoint>,
    pub branch_profile: BranchProfile,
    /// The sites whose accesses are logged or can be switch points, if any are.
    pub access_sites: Option<AccessSiteTable>,
}

/// A branch at which a faulted run can be stopped and compared with the golden run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GoldenComparisonPoint {
    pub branch: u64,
    /// The run stops on about one execution of the branch in 2^`sampling_bits`. A hash of the registers decides which,
    /// so runs in the same state stop alike.
    pub sampling_bits: u8,
}
