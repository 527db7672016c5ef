//! Where the translator stops a process, and what it reports then.

use crate::instruction::EmulatedInstruction;
use crate::switch_points::SwitchPoint;
use linux::tracee::TraceeStop;

/// The limits at which [`Translator::run`](crate::Translator::run) stops a process, whichever it reaches first.
#[derive(Clone, Copy)]
pub struct TranslatorStopCondition {
    /// Stop when the process has executed this many instructions in all.
    pub instructions: u64,
    /// Stop just before the [fault site](crate::FaultSiteFilter) with this number, counted from 0.
    pub site: u64,
    /// Stop just before any system call.
    pub before_syscall: bool,
    /// Stop just before any [sync point](crate::GoldenComparisonPoint), and report it as
    /// [`TranslatorStopReason::BeforeSyscall`].
    pub before_sync_point: bool,
    /// Single-step every instruction, which is slow, so that it is fetched from the program's current memory and not
    /// from the code cache.
    pub single_step: bool,
}

impl TranslatorStopCondition {
    /// The condition that never stops a process, so that it runs to its end.
    pub const END: Self = Self {
        instructions: u64::MAX,
        site: u64::MAX,
        before_syscall: false,
        before_sync_point: false,
        single_step: false,
    };

    pub fn instructions(instructions: u64) -> Self {
        Self { instructions, ..Self::END }
    }

    pub fn site(site: u64) -> Self {
        Self { site, ..Self::END }
    }
}

/// The reason why [`Translator::run`](crate::Translator::run) returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TranslatorStopReason {
    /// The process has reached the instruction count or the fault site at which it was to stop.
    Reached,
    /// The next instruction is a system call or a sync point.
    BeforeSyscall,
    /// The next instruction must be emulated. It has been counted, and the caller has to set its result and advance
    /// `rip`.
    Emulate(EmulatedInstruction),
    /// The process has executed `xgetbv`, so `rax` shows which register sets the real processor has.
    Xgetbv,
    /// The process stopped for a system call or a signal, or ended. The system call has been counted, but an
    /// instruction that faulted has not.
    Stopped(TraceeStop),
    /// The process has executed `pause` while [`TranslatorState::pauses_left`](crate::TranslatorState::pauses_left) was 0.
    Spinning,
    /// The process has [switched threads by itself](crate::InlineSwitchPlan), so the limits are those of another thread.
    Switched,
    /// The next instruction is a switch point.
    SwitchPoint(SwitchPoint),
}
