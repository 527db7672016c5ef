//! The traced system calls of a run in timed mode.

use super::{InjectionHook, TimedRun};
use crate::kernel::{GoldenAccessLog, SyscallDisposition, SyscallOverride, TracedSyscall, VirtualKernel};
use anyhow::Result;
use linux::process::Pid;
use linux::tracee::Tracee;
use sandbox::OverlayTree;
use std::time::Instant;
use std::{fmt, mem};

/// The error that ends a run whose file has grown past the cap.
#[derive(Debug)]
pub(super) struct OutputLimitExceeded;

impl fmt::Display for OutputLimitExceeded {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("the run wrote too much")
    }
}

impl std::error::Error for OutputLimitExceeded {}

impl TimedRun {
    /// The processes share one kernel, but each has random bytes of its own.
    pub(super) fn with_kernel<T>(
        &mut self,
        id: Pid,
        work: impl FnOnce(&mut Tracee, &mut VirtualKernel, &OverlayTree, Option<&mut GoldenAccessLog>) -> Result<T>,
    ) -> Result<T> {
        self.kernel.random = mem::take(&mut self.thread_state(id)?.2.random);
        let done = work(self.tracees.tracee_mut(id)?, &mut self.kernel, &self.files.tree, self.access_log.as_mut());
        self.thread_state(id)?.2.random = mem::take(&mut self.kernel.random);
        done
    }

    pub(super) fn handle_syscall(&mut self, id: Pid, foreign: bool, hook: &mut dyn InjectionHook) -> Result<()> {
        let (tracee, thread, process) = self.thread_state(id)?;
        if foreign {
            tracee.skip_syscall();
            tracee.registers.rax = -libc::ENOSYS as u64;
        }
        if foreign || !process.program.is_absolute() {
            return self.resume(id, 0);
        }
        thread.syscall_override = hook.before_syscall(tracee, process)?;
        thread.delayed_until = thread
            .syscall_override
            .and_then(|syscall_override| Instant::now().checked_add(syscall_override.delay?.length));
        if thread.delayed_until.is_some() { Ok(()) } else { self.execute_syscall(id, hook) }
    }

    pub(super) fn execute_syscall(&mut self, id: Pid, hook: &mut dyn InjectionHook) -> Result<()> {
        let (tracee, thread, _) = self.thread_state(id)?;
        thread.delayed_until = None;
        let (process, number) = (thread.process, tracee.registers.syscall_number());
        let syscall_override = thread.syscall_override.unwrap_or(SyscallOverride::new(tracee));
        if number == libc::SYS_exit_group {
            self.record_loaded_objects(process);
            self.measure_memory();
        }
        let disposition = self.with_kernel(id, |tracee, kernel, tree, access_log| match syscall_override {
            SyscallOverride { skip: true, .. } => Ok(SyscallDisposition::Returns(0)),
            SyscallOverride { arguments, .. } => {
                TracedSyscall { kernel, tracee, tree, access_log, number, arguments }.handle()
            }
        })?;
        let (tracee, thread, _) = self.thread_state(id)?;
        match disposition {
            SyscallDisposition::Returns(value) => {
                tracee.skip_syscall();
                tracee.registers.rax = value as u64;
                self.finish_syscall(id, hook)?;
            }
            SyscallDisposition::PassThroughWith(arguments) => {
                thread.syscall_override = Some(syscall_override);
                tracee.registers.set_syscall_arguments(arguments);
            }
            _ => tracee.registers.set_syscall_arguments(syscall_override.arguments),
        }
        self.resume(id, 0)
    }

    pub(super) fn finish_syscall(&mut self, id: Pid, hook: &mut dyn InjectionHook) -> Result<()> {
        let (tracee, thread, _) = self.thread_state(id)?;
        if let Some(syscall_override) = thread.syscall_override.take() {
            syscall_override.finish(tracee)?;
            hook.after_syscall(id, tracee.registers.rax as i64);
        }
        Ok(())
    }
}
