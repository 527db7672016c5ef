//! The state of a run in exact mode.

use super::SandboxedRunFiles;
use super::contexts::SavedThreadContext;
use super::processes::{MainProcessEnd, RealProcessSetup, SwitchedOutProcess};
use super::shared_memory::SharedMappingSnapshot;
use super::thread_order::HookedThreadOrder;
use super::usage::{ExactRunResourceUsage, ProcessUsageSample};
use crate::hook::{CallingThread, ExactRunFaultEvidence, InjectionHook};
use crate::kernel::{GoldenSandboxAccessLog, VirtualKernel};
use crate::termination::{MemoryFaultSignals, ProgramTermination};
use linux::tracee::Tracee;
use scheduler::{SchedulingPolicy, TaskId};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use translator::{TranslatorState, TranslatorStopCondition};

/// One run of a program in exact mode: its traced processes, whose instructions are counted, with its files, its
/// virtual kernel and any armed fault.
pub struct ExactModeRun {
    /// The process of the current thread, with the registers of that thread.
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
    /// The further stops that the run may make while one of its threads sleeps, as it does before it tries again.
    pub spare_stops_while_sleeping: u64,
    /// The most forks and execs for which both of those limits grow.
    pub max_credited_images: u64,
    /// The number of signal handlers that the run has entered.
    pub signals_handled: u64,
    pub memory_faults: MemoryFaultSignals,
    /// A description of each way in which a signal has killed a process other than the main one.
    pub killed_children: Vec<String>,
    /// Whether the run has ended processes that outlived the first one, and that could have gone on.
    pub has_cut_off_processes: bool,
    /// The number of threads, in all processes, beyond which the run counts as a hang.
    pub max_threads: usize,
    pub policy: SchedulingPolicy,
    /// The number of instructions from which the policy is preemptive in any case. A fault can make a program spin that
    /// otherwise never does, and that is no hang if another thread or a timer would end it.
    pub preemptive_from: u64,
    /// The CPU time that the run may still use once it has a second thread or a timer.
    pub cpu_time_once_scheduled: Option<Duration>,
    /// The process that a debugger is attached to. Its end is reported as the end of the run, and so is a breakpoint in
    /// any process.
    pub debugged_process: Option<TaskId>,
    /// Whether the run has skipped instructions by resuming from a checkpoint of the golden run.
    pub fast_forwarded: bool,
    pub effects: ExactRunFaultEvidence,
    pub kernel: VirtualKernel,
    pub(super) fault: Option<Box<dyn InjectionHook>>,
    /// When the armed fault is next triggered.
    pub(super) next_trigger: Option<TranslatorStopCondition>,
    /// The thread in which that has to happen, if it matters.
    pub(super) trigger_thread: Option<TaskId>,
    /// The threads that are blocked in a call whose return is to be reported.
    pub(super) awaited_returns: BTreeSet<TaskId>,
    /// The processes other than that of the current thread.
    pub(super) switched_out: BTreeMap<TaskId, SwitchedOutProcess>,
    /// The registers of the threads other than the current one.
    pub(super) contexts: BTreeMap<TaskId, Rc<SavedThreadContext>>,
    pub(super) setup: RealProcessSetup,
    /// The hook that chooses the threads in place of the seeded scheduler.
    pub(super) thread_order: Option<HookedThreadOrder>,
    /// Whether the current thread's time slice is over.
    pub(super) must_switch: bool,
    /// The number of instructions at which it will be.
    pub(super) slice_end: u64,
    /// How often another process has taken over since the run was started or forked.
    pub(super) process_switches: u64,
    pub(super) main_end: Option<MainProcessEnd>,
    pub(super) usage: ExactRunResourceUsage,
    /// What the current process had used when it was switched in, or when it ended.
    pub(super) own_usage: ProcessUsageSample,
    /// The CPU time of all other processes, including those that have ended.
    pub(super) cpu_time_elsewhere: Duration,
    /// The shared mappings of the current process when it was last prepared for a fork. A fork that still shares
    /// everything has private copies in their place.
    pub(super) shared_mappings: Rc<[SharedMappingSnapshot]>,
    pub(super) sharing: StateSharedWithParent,
    /// Whether the run has left the translator.
    pub(super) is_native: bool,
    /// Whether the run may answer simple calls and switch between spinning threads without a ptrace stop. It
    /// cannot be compared with another run afterwards.
    pub may_delegate: bool,
    /// Whether such a run has last stopped because a thread was spinning.
    pub(super) has_just_spun: bool,
    /// The descriptor that the run has written to, if that is why it has last stopped.
    pub(super) just_written: Option<u32>,
}

/// Why [`ExactModeRun::advance`] returned: the run reached the requested point, stopped before a system call, or ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExactRunStopReason {
    Reached,
    BeforeSyscall,
    /// The current thread has returned from a call that [`ExactModeRun::execute_syscall`] left blocked.
    SyscallReturned,
    Ended(ProgramTermination),
}

/// What a forked run still shares with the run that it was forked from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StateSharedWithParent {
    /// The fork shares its descriptors, its file tree and its other processes, and must not make a system call yet.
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

    /// Whether the current thread belongs to the first process, and that has not been taken down.
    pub fn is_in_main_process(&self) -> bool {
        self.kernel.tasks.current_process_id() == scheduler::MAIN_PID && !self.tracee.has_ended()
    }

    /// Whether the current thread belongs to the debugged process, and can execute its next instruction.
    pub fn is_in_debugged_process(&self) -> bool {
        let tasks = &self.kernel.tasks;
        self.debugged_process == Some(tasks.current_process_id()) && tasks.can_current_thread_run()
    }

    /// Describes the current thread as a hook sees it. The run must not have ended.
    pub fn calling_thread(&self) -> CallingThread<'static> {
        let (thread, process) = (self.kernel.tasks.current_thread(), self.kernel.tasks.current_process());
        CallingThread {
            number: thread.number(),
            process_number: process.number,
            image: process.image.id,
            parent_image: process.image.parent_id,
            program: Path::new(""),
            stack_base: process.image.stack_base,
        }
    }
}
