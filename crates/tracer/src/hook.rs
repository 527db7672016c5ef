//! The hook through which a fault, or an observer, acts on a run.
//!
//! In exact mode a hook is triggered at an instruction count, and again whenever it asks to be. Timed mode counts no
//! instructions, so it pauses running threads and shows them to the hook instead. In both modes a hook can intercept
//! system calls.

use crate::kernel::{SyscallOverride, VirtualKernel};
use anyhow::{Result, bail};
use linux::process::Pid;
use linux::tracee::{Tracee, TraceeStop};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;
use translator::{Translator, TranslatorState, TranslatorStopCondition};

/// Callbacks through which a fault is injected into a traced run, or through which a run is observed.
pub trait InjectionHook {
    /// Called when a thread enters a traced system call. Returns how the call is to be changed, if at all. Exact mode
    /// accepts only an override that skips the call.
    fn before_syscall(&mut self, _: &mut Tracee, _: CallingThread) -> Result<Option<SyscallOverride>> {
        Ok(None)
    }

    /// Exact mode: applies the fault, at its instruction count and at each later one that it has asked for.
    fn on_trigger(&mut self, _: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        bail!("this fault needs timed mode")
    }

    /// Exact mode: whether [`on_trigger`](Self::on_trigger) uses the run's open files. A forked run then gets its own
    /// copies of them first.
    fn uses_open_files(&self) -> bool {
        false
    }

    /// Exact mode: whether [`on_trigger`](Self::on_trigger) changes a file that the run need not have open. A forked
    /// run then gets its own file tree first.
    fn changes_files_by_path(&self) -> bool {
        false
    }

    /// Exact mode: whether [`on_trigger`](Self::on_trigger) may leave a signal pending, which is then delivered.
    fn may_raise_signals(&self) -> bool {
        false
    }

    /// Exact mode: called when the run hits a breakpoint. Returns whether the fault had set it, and has handled it.
    fn handle_breakpoint(&mut self, _: &mut Tracee) -> Result<bool> {
        Ok(false)
    }

    /// Timed mode: the system calls that the hook needs to see, besides those that the tracer emulates.
    fn traced_syscalls(&self) -> Vec<i64> {
        Vec::new()
    }

    /// Timed mode: called when the program has been loaded, before its first instruction.
    fn on_start(&mut self, _program: Pid) -> Result<()> {
        Ok(())
    }

    /// Timed mode: called when a system call returns whose arguments or result the hook or the tracer has overridden.
    fn after_syscall(&mut self, _thread: Pid, _result: i64) -> Result<()> {
        Ok(())
    }

    /// Timed mode: the time since the start of the run from which the hook wants running threads paused for it.
    fn sample_after(&self) -> Option<Duration> {
        None
    }

    /// Timed mode: called with a thread that was paused for the hook. If the hook steps the thread into another stop,
    /// it returns that stop.
    fn on_thread_paused(&mut self, _: &mut Tracee, _: CallingThread, _elapsed: Duration) -> Result<Option<TraceeStop>> {
        Ok(None)
    }

    /// Timed mode: called after each attempt to pause a thread for the hook, even if no thread was running.
    fn on_attempt_finished(&mut self, _elapsed: Duration) {}

    /// Timed mode: whether the hook has no further use for the run, which is then cut short.
    fn has_given_up(&self) -> bool {
        false
    }
}

/// The unit type is the hook that leaves a run alone.
impl InjectionHook for () {}

/// Identifies the thread that a hook is called for, and the program that its process runs.
#[derive(Clone, Copy)]
pub struct CallingThread<'a> {
    /// The thread's number, counted from 1 in order of creation across all processes of the run.
    pub number: u32,
    /// The number of the thread's process, counted from 1 in order of creation.
    pub process_number: u32,
    /// A number for the process's address space, which changes with each fork and exec.
    pub image: u64,
    /// The `image` of the process that this one was forked from, or 0 after an exec.
    pub parent_image: u64,
    /// The path of the executable. It is empty in exact mode.
    pub program: &'a Path,
    /// The stack pointer at the program's first instruction. The arguments and the environment lie above it.
    pub stack_base: u64,
}

/// The parts of an exact-mode run that a fault can read and change when it is triggered.
pub struct ExactRunInjectionContext<'a> {
    pub tracee: &'a mut Tracee,
    pub translator: &'a mut Translator,
    pub translator_state: &'a mut TranslatorState,
    pub kernel: &'a mut VirtualKernel,
    pub effects: &'a mut ExactRunFaultEvidence,
    pub caller: CallingThread<'static>,
    /// The stack pointers of the other threads of the process.
    pub other_stack_pointers: Vec<u64>,
}

impl ExactRunInjectionContext<'_> {
    /// The number of instructions that the run has executed.
    pub fn instructions(&self) -> u64 {
        self.translator_state.count.instructions
    }

    /// Records that the fault has changed memory, and discards any translations of code in that range.
    pub fn record_memory_write(&mut self, changed: Range<u64>) -> Result<()> {
        self.effects.modified_ranges.push(changed.clone());
        self.translator.remap(self.tracee, self.translator_state, changed, false)
    }
}

/// What an exact-mode fault needs from the run after it has been triggered.
pub enum FaultHookNextAction {
    /// The fault is over, and is removed from the run.
    Done,
    /// The fault needs no further trigger, but still intercepts system calls and breakpoints.
    StayArmed,
    /// The fault is to be triggered again when this condition is met, in whichever thread runs then.
    TriggerAgain(TranslatorStopCondition),
    /// The fault is to be triggered again in the same thread, as soon as that can run and this condition is met. It is
    /// over if the thread exits first.
    TriggerInThread(TranslatorStopCondition),
    /// The fault is over, and has left the process in a stop that the run must handle.
    HandleStop(TraceeStop),
}

impl FaultHookNextAction {
    /// Asks for another trigger in the same thread, once the run has executed this many more instructions.
    pub fn after(instructions: u64, run: &ExactRunInjectionContext) -> Self {
        Self::TriggerInThread(TranslatorStopCondition::instructions(run.instructions().saturating_add(instructions)))
    }
}

/// A record of what a fault has done to an exact-mode run.
#[derive(Default)]
pub struct ExactRunFaultEvidence {
    /// Whether the fault has changed something that the program could observe.
    pub applied: bool,
    /// Whether the run reached the fault's target, even if the fault then changed nothing.
    pub reached: bool,
    /// The memory that the fault has changed.
    pub modified_ranges: Vec<Range<u64>>,
    /// Text to append to the fault's description, such as the later faults of `--per-run`.
    pub description_suffix: String,
}
