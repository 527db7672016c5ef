//! The state of a run in exact mode.

use super::RunFiles;
use crate::hook::{CallingThread, FaultEffects, InjectionHook};
use crate::kernel::{GoldenAccessLog, VirtualKernel};
use crate::termination::Termination;
use linux::tracee::Tracee;
use std::path::Path;
use translator::{StopCondition, TranslatorState};

pub struct ExactRun {
    pub tracee: Tracee,
    pub translator_state: TranslatorState,
    pub files: RunFiles,
    /// Only a golden run keeps one.
    pub access_log: Option<GoldenAccessLog>,
    /// The traced calls, trapped instructions and signals so far: few instructions, but slow.
    pub stops: u64,
    pub max_stops: u64,
    /// How many handlers it has entered.
    pub signals_handled: u64,
    /// Where the stack pointer was at the start. The arguments and the environment lie above.
    pub stack_base: u64,
    /// How many programs the process has loaded.
    pub exec_count: u64,
    /// Some of its instructions were taken over from the golden run.
    pub fast_forwarded: bool,
    pub effects: FaultEffects,
    pub kernel: VirtualKernel,
    pub(super) fault: Option<Box<dyn InjectionHook>>,
    /// When the fault acts next.
    pub(super) next_trigger: Option<StopCondition>,
    pub(super) sharing: ForkSharing,
    pub(super) is_native: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdvanceOutcome {
    Reached,
    BeforeSyscall,
    Ended(Termination),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ForkSharing {
    Everything,
    Tree,
    Nothing,
}

impl ExactRun {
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
