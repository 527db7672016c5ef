//! The traced system calls of a run in timed mode.

use crate::readiness::starts_listening;
use crate::server::TimedRunProcessRole;
use crate::state::{TimedModeRun, TimedRunStoppedThread};
use anyhow::{Result, ensure};
use linux::maps;
use linux::process::Pid;
use linux::tracee::{Tracee, TraceeSet, TraceeStop};
use sandbox::{OverlayTree, SandboxFileWriter};
use std::mem;
use std::time::Instant;
use tracer::hook::InjectionHook;
use tracer::kernel::{
    GoldenSandboxAccessLog, SyscallDisposition, SyscallHandlerContext, SyscallOverride, VirtualKernel,
};
use tracer::objects;
use tracer::run::{ProgramTermination, make_image_deterministic};
use tracer::stop_loop::TraceeStopAction;

impl TimedModeRun {
    /// Runs `work` with the virtual kernel as one thread sees it. All processes share that kernel, but each has its own
    /// stream of random bytes.
    fn with_kernel<T>(
        &mut self,
        id: Pid,
        work: impl FnOnce(&mut Tracee, &mut VirtualKernel, &OverlayTree, Option<&mut GoldenSandboxAccessLog>) -> Result<T>,
    ) -> Result<T> {
        self.kernel.random = mem::take(&mut self.stopped_thread(id)?.process.random);
        let is_program = self.stopped_thread(id)?.thread.role == TimedRunProcessRole::Program;
        let (writer, access_log) = match &mut self.server {
            Some(server) if !is_program => (Some(SandboxFileWriter::Server), server.access_log.as_mut()),
            server => (server.as_ref().map(|_| SandboxFileWriter::Program), self.access_log.as_mut()),
        };
        self.kernel.file_writer = writer;
        let result = work(self.tracees.tracee_mut(id)?, &mut self.kernel, &self.files.tree, access_log);
        self.stopped_thread(id)?.process.random = mem::take(&mut self.kernel.random);
        result
    }

    /// Shows a system call to the hook, and then executes it unless the hook delays it.
    pub(crate) fn enter_syscall(
        &mut self,
        id: Pid,
        foreign: bool,
        hook: &mut dyn InjectionHook,
    ) -> Result<TraceeStopAction<ProgramTermination>> {
        let TimedRunStoppedThread { tracee, thread, process } = self.stopped_thread(id)?;
        if foreign {
            tracee.answer_syscall(-i64::from(libc::ENOSYS));
        } else if process.role != TimedRunProcessRole::Program && process.has_loaded_program() {
            let [socket, ..] = tracee.registers.syscall_arguments();
            process.is_listener |= process.role == TimedRunProcessRole::Server
                && starts_listening(id, tracee.registers.syscall_number(), socket as i32);
            self.execute_syscall(id, &mut ())?;
        } else if process.has_loaded_program() {
            thread.syscall_override = hook.before_syscall(tracee, process.calling_thread(thread))?;
            let delay = thread.syscall_override.and_then(|syscall_override| syscall_override.delay);
            thread.delayed_until = delay.and_then(|delay| Instant::now().checked_add(delay.length));
            if thread.delayed_until.is_some() {
                return Ok(TraceeStopAction::Hold);
            }
            self.execute_syscall(id, hook)?;
        }
        Ok(TraceeStopAction::Resume)
    }

    /// Answers the system call that a thread is entering, or prepares the thread to make it in the real kernel.
    pub(crate) fn execute_syscall(&mut self, id: Pid, hook: &mut dyn InjectionHook) -> Result<()> {
        let TimedRunStoppedThread { tracee, thread, .. } = self.stopped_thread(id)?;
        thread.delayed_until = None;
        let process = thread.process;
        let number = tracee.registers.syscall_number();
        let syscall_override = thread.syscall_override.unwrap_or(SyscallOverride::new(tracee));
        if number == libc::SYS_exit_group {
            self.record_loaded_objects(process);
            self.measure_memory();
        }
        let disposition = self.with_kernel(id, |tracee, kernel, tree, access_log| match syscall_override {
            SyscallOverride { skip: true, .. } => Ok(SyscallDisposition::Returns(0)),
            SyscallOverride { arguments, .. } => {
                SyscallHandlerContext { kernel, tracee, tree, access_log, number, arguments, earlier_attempt: None }
                    .handle()
            }
        })?;
        let TimedRunStoppedThread { tracee, thread, .. } = self.stopped_thread(id)?;
        match disposition {
            SyscallDisposition::Returns(value) => {
                tracee.answer_syscall(value);
                self.finish_syscall(id, hook)?;
            }
            SyscallDisposition::PassThroughWith(arguments) => {
                thread.syscall_override = Some(syscall_override);
                tracee.registers.set_syscall_arguments(arguments);
            }
            _ => tracee.registers.set_syscall_arguments(syscall_override.arguments),
        }
        Ok(())
    }

    /// Completes the override of a system call that has returned, and tells the hook the result.
    pub(crate) fn finish_syscall(&mut self, id: Pid, hook: &mut dyn InjectionHook) -> Result<()> {
        let TimedRunStoppedThread { tracee, thread, .. } = self.stopped_thread(id)?;
        if let Some(syscall_override) = thread.syscall_override.take() {
            syscall_override.finish(tracee)?;
            if thread.role == TimedRunProcessRole::Program {
                hook.after_syscall(id, tracee.registers.syscall_result())?;
            }
        }
        Ok(())
    }

    /// Completes an `execve`, and prepares the program that it has loaded.
    pub(crate) fn finish_exec(&mut self, id: Pid, hook: &mut dyn InjectionHook) -> Result<()> {
        self.image_count += 1;
        let image_id = self.image_count;
        let is_first = self.stopped_thread(id)?.thread.role == TimedRunProcessRole::Program && !self.has_started;
        self.with_kernel(id, |tracee, kernel, _, access_log| {
            ensure!(tracee.finish_syscall()? == TraceeStop::SyscallExit, "an exec did not return");
            make_image_deterministic(tracee, kernel, access_log)
        })?;
        let TimedRunStoppedThread { tracee, thread, process } = self.stopped_thread(id)?;
        if thread.syscall_override.take().is_some() {
            hook.after_syscall(id, 0)?;
        }
        process.image_id = image_id;
        process.parent_image_id = 0;
        process.program = sandbox::inner_path(&std::fs::read_link(format!("/proc/{id}/exe"))?);
        process.stack_base = tracee.registers.stack_pointer();
        if is_first {
            hook.on_start(id)?;
            self.started = Instant::now();
            self.has_started = true;
        }
        Ok(())
    }

    /// Adds the libraries that a process has loaded to a golden run's access log.
    fn record_loaded_objects(&mut self, process: Pid) {
        if let Some(access_log) = &mut self.access_log {
            // The mappings are unreadable only if another thread has ended the process first.
            let code = maps::read(process).unwrap_or_default().into_iter().filter(|mapping| mapping.executable);
            access_log.objects.extend(code.filter_map(|mapping| objects::mapped_file(&mapping)));
        }
    }
}
