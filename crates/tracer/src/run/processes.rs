//! Creates and ends the threads and processes of an exact-mode run.
//!
//! A thread is only a saved context, so each process is one kernel thread and can be forked. A process is a real one,
//! and a child of the tracer whatever its parent in the run. Only one process runs at a time.

use super::contexts::SavedThreadContext;
use super::{ExactModeRun, HangReason, ProgramTermination};
use crate::clock_calls::SECOND;
use crate::kernel::{CloneRequest, SyscallHandlerContext, VirtualRlimits};
use crate::objects::ElfCache;
use anyhow::{Context, Result};
use libc::*;
use linux::process::signal_name;
use linux::status::ProcStatus;
use linux::tracee::Tracee;
use scheduler::{ChildStatusChange, MAIN_PID, ProcessRunState, TaskId};
use std::cell::RefCell;
use std::rc::Rc;
use translator::MappedCode;

/// The virtual time for which the processes that outlive the first one may go on in any case.
const MIN_GRACE_PERIOD: u64 = SECOND;
/// They may go on for this long if they mostly sleep, and so make no more than [`GRACE_PERIOD_STOPS`] stops.
const MAX_GRACE_PERIOD: u64 = 60 * SECOND;
const GRACE_PERIOD_STOPS: u64 = 2_000;

/// What the tracer has set up in a real process, which a fork of it inherits.
#[derive(Clone, Copy, Default)]
pub(super) struct RealProcessSetup {
    /// Whether `rdtsc` and `cpuid` raise a signal, as they must when the process runs natively.
    pub traps_instructions: bool,
    /// How many of the virtual kernel's sets of traced calls the process has a filter for.
    pub filters: usize,
}

/// A process of the run other than the one that is running.
#[derive(Clone)]
pub(super) struct SwitchedOutProcess {
    /// The stopped process. A forked run shares it with the original run until it needs its own.
    pub tracee: Rc<RefCell<Tracee>>,
    pub code: MappedCode,
    pub setup: RealProcessSetup,
    pub limits: VirtualRlimits,
    pub usage: super::usage::ProcessUsageSample,
}

/// How the first process has ended, in a run whose other processes have not.
#[derive(Clone, Copy)]
pub(super) struct MainProcessEnd {
    pub termination: ProgramTermination,
    /// The virtual time and the number of stops at which it ended.
    time: u64,
    stops: u64,
}

impl MainProcessEnd {
    /// Whether the other processes are given up at this virtual time and this number of stops.
    pub fn is_grace_period_over(&self, now: u64, stops: u64) -> bool {
        let is_busy = stops - self.stops > GRACE_PERIOD_STOPS;
        now - self.time > if is_busy { MIN_GRACE_PERIOD } else { MAX_GRACE_PERIOD }
    }
}

/// Stores an id where `clone` was asked to. Like the kernel, it ignores a bad address.
fn store_id(tracee: &mut Tracee, is_wanted: bool, address: u64, id: TaskId) {
    if is_wanted {
        let _ = tracee.write(address, &id.to_ne_bytes());
    }
}

impl ExactModeRun {
    /// Creates a thread or a process, and makes the current thread's call return its id.
    pub(super) fn create_task(&mut self, request: CloneRequest) -> Result<Option<ProgramTermination>> {
        let tasks = &mut self.kernel.tasks;
        if tasks.thread_count().max(tasks.processes().count()) >= self.max_threads {
            return Ok(Some(ProgramTermination::Hang(HangReason::Processes)));
        }
        self.tracee.answer_syscall(0);
        let mut context = SavedThreadContext::capture(&self.tracee)?;
        if request.stack != 0 {
            context.registers.rsp = request.stack;
        }
        if request.has(CLONE_SETTLS) {
            context.registers.fs_base = request.thread_pointer;
        }
        tasks.current_thread_mut().signal_mask = self.tracee.signal_mask()?;
        let thread = match request.has(CLONE_THREAD) {
            true => tasks.add_thread(),
            false => tasks.add_process(request.exit_signal, request.has(CLONE_VM)),
        };
        thread.clear_on_exit = if request.has(CLONE_CHILD_CLEARTID) { request.child_id_address } else { 0 };
        let id = thread.id;
        self.contexts.insert(id, context.into());
        if request.has(CLONE_THREAD) {
            store_id(&mut self.tracee, request.has(CLONE_CHILD_SETTID), request.child_id_address, id);
        } else {
            let child = if request.has(CLONE_VM) { self.tracee.fork_sharing_memory() } else { self.tracee.fork() };
            let mut child = child.context("the machine has no room for another process of the program")?;
            store_id(&mut child, request.has(CLONE_CHILD_SETTID), request.child_id_address, id);
            self.kernel.real_pids.insert(id, child.pid());
            let child = SwitchedOutProcess {
                tracee: Rc::new(child.into()),
                code: self.translator_state.code.clone(),
                setup: self.setup,
                limits: self.kernel.limits.clone(),
                usage: Default::default(),
            };
            self.switched_out.insert(id, child);
        }
        store_id(&mut self.tracee, request.has(CLONE_PARENT_SETTID), request.parent_id_address, id);
        self.tracee.answer_syscall(id.into());
        self.usage.peak_threads = self.usage.peak_threads.max(self.kernel.tasks.thread_count());
        Ok(None)
    }

    /// Ends the current thread, whose process has others.
    pub(super) fn end_thread(&mut self) -> Result<()> {
        self.tracee.skip_syscall();
        self.kernel.collect_pending_signals(&mut self.tracee)?;
        self.kernel.tasks.remove_current_thread();
        Ok(())
    }

    /// Ends the current process. Returns how the run has ended, if that was its last. The last process is left as it
    /// is, so that it can be inspected.
    pub(super) fn end_process(&mut self, termination: ProgramTermination) -> Result<Option<ProgramTermination>> {
        let change = match termination {
            ProgramTermination::Exit(status) => ChildStatusChange::Exited(status),
            ProgramTermination::Signal { number, .. } if number != SIGTRAP || self.debugged_process.is_none() => {
                ChildStatusChange::Killed(number)
            }
            _ => return Ok(Some(termination)),
        };
        let tasks = &self.kernel.tasks;
        let id = tasks.current_process_id();
        if self.debugged_process == Some(id) || tasks.threads().all(|thread| thread.process == id) {
            return Ok(Some(termination));
        }
        self.unshare_descriptors()?;
        if id == MAIN_PID {
            self.main_end = Some(MainProcessEnd { termination, time: self.kernel.virtual_time(), stops: self.stops });
        }
        if let ChildStatusChange::Killed(signal) = change {
            self.record_fatal_signal(signal);
        }
        self.release_futexes();
        self.pass_code_to_vfork_parent();
        self.record_process_usage();
        self.tracee.kill();
        self.kernel.real_pids.remove(&id);
        let parent = self.kernel.real_pids.get(&self.kernel.tasks.current_process().parent);
        let ignores_children =
            parent.map_or(Ok(false), |pid| ProcStatus::for_pid(pid)?.has_signal("SigIgn", SIGCHLD))?;
        self.kernel.tasks.end_current_process(change, ignores_children);
        self.forget_ended_threads();
        Ok(None)
    }

    /// Keeps what a row says about a signal that kills the current process, which is about to go.
    fn record_fatal_signal(&mut self, signal: i32) {
        if signal == SIGABRT && self.memory_faults.abort_message.is_none() {
            self.memory_faults.abort_message = crate::read_abort_message(&self.tracee, &ElfCache::default());
        }
        if self.kernel.tasks.current_process_id() != MAIN_PID && signal != SIGPIPE {
            self.memory_faults.record_child_death(signal);
            let description = format!("{} was killed by {}", self.program_name(), signal_name(signal));
            if !self.killed_children.contains(&description) {
                self.killed_children.push(description);
            }
        }
    }

    /// The file name of the executable of the current process.
    pub fn program_name(&self) -> String {
        program_name(&self.tracee)
    }

    /// Releases the robust mutexes of the current process's threads, which other processes may wait for.
    fn release_futexes(&mut self) {
        let tasks = &self.kernel.tasks;
        let threads: Vec<_> = tasks.threads_of(tasks.current_process_id()).map(|thread| thread.id).collect();
        let mut exit = SyscallHandlerContext {
            kernel: &mut self.kernel,
            tracee: &mut self.tracee,
            tree: &self.files.tree,
            access_log: None,
            number: SYS_exit_group,
            arguments: [0; 6],
            earlier_attempt: None,
        };
        threads.into_iter().for_each(|thread| exit.release_futexes_of(thread));
    }

    /// If the current process is a child of `vfork`, tells its parent what has become of their code.
    pub(super) fn pass_code_to_vfork_parent(&mut self) {
        let tasks = &self.kernel.tasks;
        let waits_for_child = ProcessRunState::InVfork(tasks.current_process_id());
        let parent = tasks.processes().find(|process| process.state == waits_for_child);
        if let Some(parent) = parent.and_then(|parent| self.switched_out.get_mut(&parent.id)) {
            parent.code = self.translator_state.code.clone();
        }
    }

    pub(super) fn forget_ended_threads(&mut self) {
        let tasks = &self.kernel.tasks;
        self.contexts.retain(|&id, _| tasks.thread(id).is_some() && id != tasks.current_thread_id());
    }
}

/// The file name of a process's executable, or nothing if the process has ended.
pub(super) fn program_name(tracee: &Tracee) -> String {
    let path = std::fs::read_link(format!("/proc/{}/exe", tracee.pid())).unwrap_or_default();
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
