//! Handles the ptrace stops of a run in exact mode, whether it runs under the translator or natively.

use super::ExactModeRun;
use crate::kernel::{self, SyscallDisposition, SyscallHandlerContext, SyscallOverride};
use crate::termination::{HangReason, ProgramTermination};
use crate::x86_64;
use anyhow::{Result, bail};
use linux::tracee::{SyscallWouldBlockError, TraceeStop};
use translator::{EmulatedInstruction, Translator};

impl ExactModeRun {
    /// Returns `termination` or, if there is none, a hang if the run has passed its budget of stops, time or memory.
    pub(super) fn check_limits(
        &mut self,
        termination: Option<ProgramTermination>,
    ) -> Result<Option<ProgramTermination>> {
        let pid = self.tracee.pid();
        Ok(match termination {
            None if self.stops > self.max_stops => Some(ProgramTermination::Hang(HangReason::Syscalls)),
            None if self.cpu_queries > self.max_cpu_queries => Some(ProgramTermination::Hang(HangReason::CpuQueries)),
            None if self.tracee.watchdog.has_too_much_memory(pid) => Some(ProgramTermination::Hang(HangReason::Memory)),
            None if self.tracee.watchdog.is_overdue(pid)? => Some(ProgramTermination::Hang(HangReason::Time)),
            termination => termination,
        })
    }

    pub(super) fn emulate_instruction(&mut self, emulated: EmulatedInstruction) -> Result<()> {
        match emulated {
            EmulatedInstruction::Cpuid => self.cpu_queries += 1,
            EmulatedInstruction::Rdtsc | EmulatedInstruction::Rdtscp => self.stops += 1,
        }
        x86_64::skip_instruction(&mut self.tracee)?;
        self.kernel.emulate_instruction(emulated, &mut self.tracee);
        Ok(())
    }

    /// Handles a ptrace stop, and leaves the process ready to continue. Returns how the run ended, if it did.
    pub(super) fn handle_stop(
        &mut self,
        stop: TraceeStop,
        translator: &mut Translator,
    ) -> Result<Option<ProgramTermination>> {
        self.kernel.sync_alarm(&mut self.tracee);
        match stop {
            TraceeStop::SyscallEntry { foreign: true } => {
                self.tracee.answer_syscall(-i64::from(libc::ENOSYS));
                self.stops += 1;
                Ok(None)
            }
            TraceeStop::SyscallEntry { foreign: false } => match self.handle_syscall(translator) {
                Err(error) if error.is::<SyscallWouldBlockError>() => {
                    Ok(Some(ProgramTermination::Hang(HangReason::Blocked)))
                }
                served => served,
            },
            TraceeStop::SyscallExit | TraceeStop::Paused => self.deliver_pending_signal(translator),
            TraceeStop::Exec => match self.tracee.finish_syscall()? {
                TraceeStop::SyscallExit => self.prepare_image(translator).map(|()| None),
                other => bail!("exec ended with {other:?}"),
            },
            TraceeStop::Signal(signal) => self.handle_signal(signal, translator),
            TraceeStop::Killed(number) => Ok(Some(ProgramTermination::Signal { number, code: libc::SI_KERNEL })),
            TraceeStop::Blocked => Ok(Some(ProgramTermination::Hang(HangReason::Blocked))),
            TraceeStop::LimitExceeded if self.tracee.watchdog.is_out_of_memory => {
                Ok(Some(ProgramTermination::Hang(HangReason::Memory)))
            }
            TraceeStop::LimitExceeded => Ok(Some(ProgramTermination::Hang(HangReason::Time))),
        }
    }

    fn handle_syscall(&mut self, translator: &mut Translator) -> Result<Option<ProgramTermination>> {
        let number = self.tracee.registers.syscall_number();
        let arguments = self.tracee.registers.syscall_arguments();
        if let Some(call_override) = self.intercepted_call()? {
            self.stops += 1;
            self.tracee.skip_syscall();
            call_override.finish(&mut self.tracee)?;
            return if call_override.signal.is_some() { self.deliver_pending_signal(translator) } else { Ok(None) };
        }
        // These two calls sometimes stop only under the translator, and a native run must get the same count.
        self.stops += u64::from(!matches!(number, libc::SYS_rt_sigreturn | libc::SYS_mmap));
        if kernel::changes_files(number, &arguments) {
            self.unshare_tree()?;
        }
        let syscall = SyscallHandlerContext {
            kernel: &mut self.kernel,
            tracee: &mut self.tracee,
            tree: &self.files.tree,
            access_log: self.access_log.as_mut(),
            number,
            arguments,
        };
        match syscall.handle()? {
            SyscallDisposition::Returns(value) => self.tracee.answer_syscall(value),
            SyscallDisposition::Signalled(value) => {
                self.tracee.answer_syscall(value);
                return self.deliver_pending_signal(translator);
            }
            SyscallDisposition::Remapped { value, range, executable } => {
                self.tracee.answer_syscall(value);
                translator.remap(&self.tracee, &mut self.translator_state, range, executable)?;
            }
            SyscallDisposition::PassThrough | SyscallDisposition::PassThroughWith(_) => {
                let stop = self.tracee.finish_syscall()?;
                return self.handle_stop(stop, translator);
            }
            SyscallDisposition::Terminates(termination) => return Ok(Some(termination)),
        }
        Ok(None)
    }

    /// Returns the override with which the armed fault replaces the system call that the run is entering, if it does.
    fn intercepted_call(&mut self) -> Result<Option<SyscallOverride>> {
        let thread = self.calling_thread();
        let Some(fault) = &mut self.fault else { return Ok(None) };
        match fault.before_syscall(&mut self.tracee, thread)? {
            None => Ok(None),
            skipping @ Some(SyscallOverride { skip: true, result: Some(_), .. }) => Ok(skipping),
            Some(_) => bail!("in exact mode a fault can only replace a system call that it intercepts"),
        }
    }
}
