//! The state of a run in exact mode.

use super::SandboxedRunFiles;
use crate::hook::{CallingThread, ExactRunFaultEvidence, InjectionHook};
use crate::kernel::{GoldenSandboxAccessLog, VirtualKernel};
use crate::termination::{MemoryFaultSignals, ProgramTermination};
use linux::tracee::Tracee;
use std::path::Path;
use translator::{TranslatorState, TranslatorStopCondition};

/// One run of a program in exact mode: a single traced process whose instructions are counted, with its files, its
/// virtual kernel and any armed fault.
pub struct ExactModeRun {
    pub tracee: Tracee,
    pub translator_state: TranslatorState,
    pub files: SandboxedRunFiles,
    /// The record of what the program accesses, which only a golden run keeps.
    pub access_log: Option<GoldenSandboxAccessLog>,
    /// The number of traced system calls, trapped instructions and signals so far. They take few instructions but much
    /// time.
    pub stops: u64,
    /// The number of stops beyond which the run counts as a hang.
    pub max_stops: u64,
    /// The number of `cpuid` and `xgetbv` instructions that have stopped for the tracer. They are counted apart from the
    /// other stops, because a native run need not stop for them.
    pub cpu_queries: u64,
    /// The number of those instructions beyond which the run counts as a hang.
    pub max_cpu_queries: u64,
    /// The number of signal handlers that the run has entered.
    pub signals_handled: u64,
    pub memory_faults: MemoryFaultSignals,
    /// The stack pointer at the program's first instruction. The arguments and the environment lie above it.
    pub stack_base: u64,
    /// The number of programs that the process has loaded.
    pub exec_count: u64,
    /// Whether the run has skipped instructions by resuming from a checkpoint of the golden run.
    pub fast_forwarded: bool,
    pub effects: ExactRunFaultEvidence,
    pub kernel: VirtualKernel,
    pub(super) fault: Option<Box<dyn InjectionHook>>,
    /// When the armed fault is next triggered.
    pub(super) next_trigger: Option<TranslatorStopCondition>,
    pub(super) sharing: StateSharedWithParent,
    /// Whether the run has left the translator.
    pub(super) is_native: bool,
}

/// Why [`ExactModeRun::advance`] returned: the run reached the requested point, stopped before a system call, or ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExactRunStopReason {
    Reached,
    BeforeSyscall,
    Ended(ProgramTermination),
}

/// What a forked run still shares with the run that it was forked from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StateSharedWithParent {
    /// The fork shares its descriptors and its file tree, and must not make a system call yet.
    Everything,
    /// The fork has its own descriptors, and must not change a file yet.
    Tree,
    Nothing,
}

impl ExactModeRun {
    /// The number of instructions that the run has executed under the translator.
    pub fn instructions(&self) -> u64 {
        self.translator_state.count.instructions
    }

    /// Describes the run's only thread as a hook sees it.
    pub fn calling_thread(&self) -> CallingThread<'static> {
        CallingThread {
            number: 1,
            image: self.exec_count,
            parent_image: 0,
            program: Path::new(""),
            stack_base: self.stack_base,
        }
    }
}
