//! Context switches between the threads of an exact-mode run, and access to the threads that are not running.

use super::processes::{SwitchedOutProcess, program_name};
use super::{AwaitedResource, ExactModeRun};
use crate::kernel::load_signal_stack;
use anyhow::{Context, Result};
use linux::tracee::{GeneralPurposeRegisters, Tracee, XsaveState};
use scheduler::{ProcessImage, TaskId};
use std::mem;
use std::rc::Rc;

/// The registers of a thread that is not running.
#[derive(PartialEq)]
pub struct SavedThreadContext {
    pub registers: GeneralPurposeRegisters,
    pub vectors: XsaveState,
}

impl SavedThreadContext {
    pub(super) fn capture(tracee: &Tracee) -> Result<Self> {
        // A thread is never switched out inside a call that the real kernel is still to make.
        let registers = GeneralPurposeRegisters { orig_rax: u64::MAX, ..tracee.registers.normalized() };
        Ok(Self { registers, vectors: tracee.vector_state()? })
    }
}

/// A thread of an exact-mode run, as it is shown to a user.
pub struct InspectedThread<'a> {
    /// The thread's number, counted from 1 in order of creation across all processes of the run.
    pub number: u32,
    /// The number of the thread's process, counted from 1 in order of creation.
    pub process_number: u32,
    /// The file name of that process's executable.
    pub program: String,
    pub image: ProcessImage,
    /// The number of the system call that the thread is blocked in, if any.
    pub blocked_in: Option<i64>,
    pub awaited: AwaitedResource,
    /// The thread's process, with the thread's general-purpose registers.
    pub tracee: &'a Tracee,
}

impl ExactModeRun {
    /// Makes another thread the current one, and loads its registers, its signal mask and its signal stack.
    pub(super) fn switch_context(&mut self, next: TaskId) -> Result<()> {
        let (thread, process) = (self.kernel.tasks.current_thread_id(), self.kernel.tasks.current_process_id());
        if next == thread {
            return Ok(());
        }
        let mut loaded_mask = None;
        if self.kernel.tasks.thread(thread).is_some() {
            self.kernel.collect_pending_signals(&mut self.tracee)?;
            self.kernel.tasks.current_thread_mut().signal_mask = *loaded_mask.insert(self.tracee.signal_mask()?);
            self.contexts.insert(thread, SavedThreadContext::capture(&self.tracee)?.into());
        }
        self.kernel.tasks.switch_to(next);
        if self.kernel.tasks.current_process_id() != process {
            self.switch_process(process)?;
            loaded_mask = None;
        }
        let context = self.contexts.remove(&next).context("a thread has no saved registers")?;
        self.tracee.registers = context.registers;
        self.tracee.set_vector_state(&context.vectors)?;
        let scheduler::VirtualThread { signal_mask, signal_stack, .. } = *self.kernel.tasks.current_thread();
        if loaded_mask != Some(signal_mask) {
            self.tracee.set_signal_mask(signal_mask)?;
        }
        if mem::replace(&mut self.kernel.tasks.current_process_mut().loaded_signal_stack, signal_stack) != signal_stack
        {
            load_signal_stack(&mut self.tracee, signal_stack)?;
        }
        Ok(())
    }

    /// Replaces the real process of `previous` with that of the current thread.
    fn switch_process(&mut self, previous: TaskId) -> Result<()> {
        let incoming = self.switched_out.remove(&self.kernel.tasks.current_process_id());
        let SwitchedOutProcess { tracee, code, setup, limits, usage } = incoming.context("a process is missing")?;
        let tracee = Rc::into_inner(tracee).context("a run has advanced while it had a fork")?.into_inner();
        let usage = self.exchange_usage(usage);
        let mut outgoing = mem::replace(&mut self.tracee, tracee);
        self.tracee.watchdog = mem::take(&mut outgoing.watchdog);
        let code = mem::replace(&mut self.translator_state.code, code);
        let setup = mem::replace(&mut self.setup, setup);
        let limits = mem::replace(&mut self.kernel.limits, limits);
        if !outgoing.has_ended() {
            let tracee = Rc::new(outgoing.into());
            self.switched_out.insert(previous, SwitchedOutProcess { tracee, code, setup, limits, usage });
        }
        self.process_switches += 1;
        Ok(())
    }

    /// Returns the registers of a thread, by its id, unless it is the current one or has exited.
    pub fn saved_context(&self, thread: TaskId) -> Option<&SavedThreadContext> {
        self.contexts.get(&thread).map(|context| &**context)
    }

    /// The stack pointers of the other threads of the current process.
    pub fn other_stack_pointers(&self) -> Vec<u64> {
        let tasks = &self.kernel.tasks;
        let threads = tasks.threads_of(tasks.current_process_id());
        threads.filter_map(|thread| Some(self.saved_context(thread.id)?.registers.stack_pointer())).collect()
    }

    /// Shows every thread of the run to `inspect`, in order of creation, and returns its results.
    pub fn inspect_threads<T>(&mut self, mut inspect: impl FnMut(InspectedThread) -> Result<T>) -> Result<Vec<T>> {
        let tasks = &self.kernel.tasks;
        let mut results = Vec::new();
        for thread in tasks.threads() {
            let process = tasks.process(thread.process).context("a thread has no process")?;
            let mut other = self.switched_out.get(&process.id).map(|other| other.tracee.borrow_mut());
            let tracee = other.as_deref_mut().unwrap_or(&mut self.tracee);
            let loaded = tracee.registers;
            tracee.registers = self.contexts.get(&thread.id).map_or(loaded, |context| context.registers);
            let result = inspect(InspectedThread {
                number: thread.number(),
                process_number: process.number,
                program: program_name(tracee),
                image: process.image,
                blocked_in: thread.blocked.as_ref().map(|call| call.number),
                awaited: AwaitedResource::of(thread, tasks, tracee),
                tracee,
            });
            tracee.registers = loaded;
            results.push(result?);
        }
        Ok(results)
    }
}
