//! Handles the ptrace stops of a run in exact mode, whether it runs under the translator or natively.

use super::ExactModeRun;
use super::scheduling::TimeSliceEnd;
use crate::kernel::{self, SyscallDisposition, SyscallHandlerContext, SyscallOverride};
use crate::termination::{HangReason, ProgramTermination};
use crate::x86_64;
use anyhow::{Result, bail};
use linux::tracee::{SyscallWouldBlockError, TraceeStop};
use scheduler::BlockedSyscall;
use translator::{EmulatedInstruction, Translator};

/// What each credited fork or exec adds to the limits. Starting a small program takes about half of these.
const STOPS_PER_IMAGE: u64 = 100;
const CPU_QUERIES_PER_IMAGE: u64 = 100;
/// The stops that are left to a thread when it wakes, however long another has polled.
const STOPS_AFTER_SLEEP: u64 = 5_000;

impl ExactModeRun {
    /// Returns `termination` or, if there is none, a hang if the run has passed its budget of stops, time or memory.
    pub(super) fn check_limits(
        &mut self,
        termination: Option<ProgramTermination>,
    ) -> Result<Option<ProgramTermination>> {
        let pid = self.tracee.pid();
        let is_alive = !self.tracee.has_ended();
        self.grant_stops_to_sleepers();
        let images = self.kernel.tasks.images_created().min(self.max_credited_images);
        let max_cpu_queries = self.max_cpu_queries.saturating_add(images * CPU_QUERIES_PER_IMAGE);
        let termination = match termination {
            None if self.stops > self.max_stops.saturating_add(images * STOPS_PER_IMAGE) => {
                Some(ProgramTermination::Hang(HangReason::Syscalls))
            }
            None if self.cpu_queries > max_cpu_queries => Some(ProgramTermination::Hang(HangReason::CpuQueries)),
            None if is_alive && self.tracee.watchdog.has_too_much_memory(pid) => {
                Some(ProgramTermination::Hang(HangReason::Memory))
            }
            None if is_alive && self.tracee.watchdog.is_overdue(pid)? => {
                Some(ProgramTermination::Hang(HangReason::Time))
            }
            termination => termination,
        };
        // Whatever becomes of the processes that outlive the first one, the run ends as that one did.
        Ok(match (termination, self.main_end) {
            (Some(ProgramTermination::Unsupported(_) | ProgramTermination::Spins), _) => termination,
            _ if self.debugged_process.is_some() => termination,
            (Some(last), Some(main_end)) => {
                self.has_cut_off_processes |= matches!(last, ProgramTermination::Hang(reason)
                    if !matches!(reason, HangReason::Blocked | HangReason::Deadlock));
                Some(main_end.termination)
            }
            _ => termination,
        })
    }

    /// Keeps the limit on stops ahead of a run in which one thread polls while another sleeps.
    fn grant_stops_to_sleepers(&mut self) {
        let tasks = &self.kernel.tasks;
        let is_sleeping = |thread: &scheduler::VirtualThread| {
            thread.id != tasks.current_thread_id()
                && thread.blocked.as_ref().is_some_and(|call| call.deadline.is_some())
        };
        let wanted =
            (self.stops + STOPS_AFTER_SLEEP).saturating_sub(self.max_stops).min(self.spare_stops_while_sleeping);
        if wanted > 0 && tasks.threads().any(is_sleeping) {
            self.spare_stops_while_sleeping -= wanted;
            self.max_stops += wanted;
        }
    }

    pub(super) fn emulate_instruction(&mut self, emulated: EmulatedInstruction) -> Result<()> {
        match emulated {
            EmulatedInstruction::Cpuid => self.cpu_queries += 1,
            EmulatedInstruction::Rdtsc | EmulatedInstruction::Rdtscp => self.count_event(),
        }
        x86_64::skip_instruction(&mut self.tracee)?;
        self.kernel.emulate_instruction(emulated, &mut self.tracee);
        self.fire_timers()
    }

    /// Handles a ptrace stop, and leaves the process ready to continue. Returns how the run ended, if it did.
    pub(super) fn handle_stop(
        &mut self,
        stop: TraceeStop,
        translator: &mut Translator,
    ) -> Result<Option<ProgramTermination>> {
        match stop {
            TraceeStop::SyscallEntry { foreign: true } => {
                self.tracee.answer_syscall(-i64::from(libc::ENOSYS));
                self.count_event();
                Ok(None)
            }
            TraceeStop::SyscallEntry { foreign: false } => self.handle_syscall(translator),
            TraceeStop::SyscallExit | TraceeStop::Paused => {
                self.kernel.may_have_real_signal = true;
                Ok(None)
            }
            TraceeStop::Exec => match self.tracee.finish_syscall()? {
                TraceeStop::SyscallExit => self.prepare_image(translator).map(|()| None),
                other => bail!("exec ended with {other:?}"),
            },
            TraceeStop::Signal(signal) => self.handle_signal(signal, translator),
            TraceeStop::Killed(number) => {
                self.end_process(ProgramTermination::Signal { number, code: libc::SI_KERNEL })
            }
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
            self.count_event();
            self.tracee.skip_syscall();
            self.kernel.may_have_real_signal |= call_override.signal.is_some();
            return call_override.finish(&mut self.tracee).map(|()| None);
        }
        // These two calls sometimes stop only under the translator, and a native run must get the same count.
        if !matches!(number, libc::SYS_rt_sigreturn | libc::SYS_mmap) {
            self.count_event();
        }
        if kernel::changes_files(number, &arguments) || number == libc::SYS_bind {
            self.unshare_tree()?;
        }
        self.serve_syscall(number, arguments, None, translator)
    }

    /// Has the virtual kernel answer the current thread's call, and carries the answer out. `earlier_attempt` is given
    /// if the thread was blocked in the call.
    pub(super) fn serve_syscall(
        &mut self,
        number: i64,
        arguments: [u64; 6],
        earlier_attempt: Option<BlockedSyscall>,
        translator: &mut Translator,
    ) -> Result<Option<ProgramTermination>> {
        let syscall = SyscallHandlerContext {
            kernel: &mut self.kernel,
            tracee: &mut self.tracee,
            tree: &self.files.tree,
            access_log: self.access_log.as_mut(),
            number,
            arguments,
            earlier_attempt,
        };
        let disposition = match syscall.handle() {
            Err(error) if error.is::<SyscallWouldBlockError>() => {
                return Ok(Some(ProgramTermination::Hang(HangReason::Blocked)));
            }
            disposition => disposition?,
        };
        match disposition {
            SyscallDisposition::Returns(value) => {
                self.tracee.answer_syscall(value);
                self.fire_timers()?;
            }
            SyscallDisposition::Blocks => self.tracee.skip_syscall(),
            SyscallDisposition::Restarts => {
                self.tracee.skip_syscall();
                x86_64::repeat_syscall(&mut self.tracee.registers, number);
            }
            SyscallDisposition::Yields => {
                self.tracee.answer_syscall(0);
                self.end_slice(TimeSliceEnd::Yielded);
            }
            SyscallDisposition::Remapped { value, range, executable } => {
                self.tracee.answer_syscall(value);
                if !self.is_native {
                    translator.remap(&self.tracee, &mut self.translator_state, range, executable)?;
                }
            }
            // A native run has no need to stop again when the call returns, unless the scheduler acts then.
            SyscallDisposition::PassThrough | SyscallDisposition::PassThroughWith(_)
                if self.is_native && !self.needs_scheduling() => {}
            SyscallDisposition::PassThrough | SyscallDisposition::PassThroughWith(_) => {
                self.just_written = (number == libc::SYS_write).then_some(arguments[0] as u32);
                let stop = self.tracee.finish_syscall()?;
                return self.handle_stop(stop, translator);
            }
            SyscallDisposition::Clones(request) => return self.create_task(request),
            SyscallDisposition::ExitsThread => self.end_thread()?,
            SyscallDisposition::ExitsProcess(status) => return self.end_process(ProgramTermination::Exit(status)),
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
