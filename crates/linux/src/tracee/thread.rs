//! One thread under ptrace: starting it, resuming it, and reading its state when it stops.

use super::ptrace::{self, PtraceRestartMode, event_of};
use super::ticks::wait_until_tick;
use super::{GeneralPurposeRegisters, SignalInfo, TRAP_SYSCALL, TraceeStop, TraceeWatchdog, XsaveState};
use crate::process::{self, Pid};
use crate::seccomp;
use anyhow::{Context, Result, anyhow, bail};
use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Read, Write};

/// A thread under ptrace. Dropping it kills its process.
///
/// Its methods need the thread to be stopped, and return with it stopped. Only a [`TraceeSet`](super::TraceeSet) leaves
/// it running.
pub struct Tracee {
    pub(super) pid: Pid,
    /// The registers as of the latest stop. Changes reach the kernel when the thread resumes.
    pub registers: GeneralPurposeRegisters,
    /// The registers as the kernel has them, which saves writing them back when nothing has changed.
    kernel_registers: GeneralPurposeRegisters,
    /// Whether the thread is stopped inside a system call that has not returned yet.
    in_syscall: bool,
    /// The raw wait status, once the thread has exited.
    pub(super) exit_status: Option<i32>,
    /// The thread's `/proc/PID/mem`, opened on first use.
    pub(super) memory: OnceCell<File>,
    pub watchdog: TraceeWatchdog,
}

pub(super) const PTRACE_OPTIONS: i32 =
    libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACESECCOMP | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD;

/// Reads the reason that a child wrote to a pipe when it could not start the program.
pub(super) fn read_launch_error(error_reader: &mut impl Read) -> anyhow::Error {
    // An unreadable pipe only costs the detail of an error that is reported anyway.
    let reason = io::read_to_string(error_reader).unwrap_or_default();
    anyhow!(if reason.is_empty() { "the kernel could not load the program".into() } else { reason })
}

/// Tells the parent why a child cannot start the program, and returns the status for that child to exit with.
pub(super) fn report_launch_error(mut error_writer: impl Write, error: &anyhow::Error) -> i32 {
    if write!(error_writer, "{error:#}").is_ok() { 1 } else { 2 }
}

impl Tracee {
    /// Starts a traced program. The child runs `prepare`, installs `filter` and runs `exec`. Returns with the tracee
    /// stopped at the program's first instruction.
    pub fn launch(
        prepare: impl FnOnce() -> Result<()>,
        filter: &seccomp::SeccompFilter,
        exec: impl FnOnce() -> anyhow::Error,
    ) -> Result<Self> {
        process::block_sigchld()?;
        let (mut error_reader, mut error_writer) = io::pipe()?;
        let pid = process::fork(move || {
            let start = || -> Result<()> {
                process::reset_signals()?;
                prepare()?;
                ptrace::trace_me().context("ptrace is not allowed")?;
                process::send_signal(Pid::this(), libc::SIGSTOP)?;
                filter.install().context("seccomp filters are not allowed")
            };
            let error = start().err().unwrap_or_else(exec);
            report_launch_error(&mut error_writer, &error)
        })?;
        let mut tracee = Self::from_stopped(pid);
        loop {
            let status = process::wait_raw(pid)?;
            if !libc::WIFSTOPPED(status) {
                tracee.exit_status = Some(status);
                return Err(read_launch_error(&mut error_reader));
            }
            if libc::WSTOPSIG(status) == libc::SIGSTOP {
                ptrace::set_options(pid, PTRACE_OPTIONS)?;
            }
            if event_of(status) == libc::PTRACE_EVENT_EXEC {
                tracee.decode_status(status)?;
                tracee.finish_syscall()?;
                return Ok(tracee);
            }
            let fatal = if libc::WSTOPSIG(status) == libc::SIGSEGV { libc::SIGSEGV } else { 0 };
            ptrace::restart(pid, PtraceRestartMode::Continue, fatal)?;
        }
    }

    /// Wraps a thread that this process already traces. Its registers are read at its next stop.
    pub(super) fn from_stopped(pid: Pid) -> Self {
        Self {
            pid,
            registers: GeneralPurposeRegisters::default(),
            kernel_registers: GeneralPurposeRegisters::default(),
            in_syscall: false,
            exit_status: None,
            memory: OnceCell::new(),
            watchdog: TraceeWatchdog::default(),
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Whether the thread is stopped for a ptrace event inside a system call, which will overwrite the result register.
    pub fn is_in_syscall(&self) -> bool {
        self.in_syscall
    }

    /// Runs the tracee to its next stop. If it is entering a system call, the call runs unless it was
    /// [skipped](Self::skip_syscall).
    pub fn resume(&mut self) -> Result<TraceeStop> {
        self.resume_and_wait(PtraceRestartMode::Continue, 0)
    }

    /// Runs the system call that the tracee is stopped in, and stops the tracee when the call returns.
    pub fn finish_syscall(&mut self) -> Result<TraceeStop> {
        self.resume_and_wait(PtraceRestartMode::UntilSyscall, 0)
    }

    /// Cancels the system call that the tracee is entering. The program sees whatever is left in the registers.
    pub fn skip_syscall(&mut self) {
        self.registers.orig_rax = u64::MAX;
    }

    /// Skips the system call that the tracee is entering, and makes it return `result`.
    pub fn answer_syscall(&mut self, result: i64) {
        self.skip_syscall();
        self.registers.set_syscall_result(result);
    }

    /// Reinstates a system call that was skipped, either directly or to make way for an injected call.
    pub fn restore_syscall(&mut self, number: i64) {
        self.registers.orig_rax = number as u64;
    }

    /// Executes one instruction. Returns `None` if it completed, and otherwise the stop that came first.
    pub fn step(&mut self) -> Result<Option<TraceeStop>> {
        if self.in_syscall {
            // Otherwise the end of the skipped call would be reported as the step.
            self.finish_syscall()?;
        }
        self.step_with(0)
    }

    /// Delivers a signal that has a handler. Returns `None` if the tracee has reached the handler's first instruction.
    pub fn enter_handler(&mut self, signal: i32) -> Result<Option<TraceeStop>> {
        self.step_with(signal)
    }

    fn step_with(&mut self, signal: i32) -> Result<Option<TraceeStop>> {
        let stop = self.resume_and_wait(PtraceRestartMode::SingleStep, signal)?;
        // An instruction reports TRAP_TRACE, a system call TRAP_BRKPT, and the entry to a handler SIGTRAP.
        let stepped = stop == TraceeStop::Signal(libc::SIGTRAP)
            && matches!(self.signal_info()?.code(), libc::TRAP_TRACE | libc::TRAP_BRKPT | libc::SIGTRAP);
        Ok((!stepped).then_some(stop))
    }

    /// Reads the details of the signal that the tracee is stopped for.
    pub fn signal_info(&self) -> Result<SignalInfo> {
        Ok(ptrace::signal_info(self.pid)?)
    }

    /// Queues a signal for this thread alone, as the kernel does with `SIGPIPE`.
    pub fn raise(&self, signal: i32) -> io::Result<()> {
        // SAFETY: tkill takes no pointers. The id cannot have been reused, because this process traces the thread.
        crate::check_errno(unsafe { libc::syscall(libc::SYS_tkill, self.pid.as_raw(), signal) }).map(drop)
    }

    /// Whether any signal is queued for the thread or its process, blocked or not.
    pub fn has_pending_signal(&self) -> Result<bool> {
        Ok(self.has_pending_thread_signal()? || ptrace::has_queued_signal(self.pid, libc::PTRACE_PEEKSIGINFO_SHARED)?)
    }

    /// Whether any signal is queued for this thread alone, blocked or not.
    pub fn has_pending_thread_signal(&self) -> Result<bool> {
        Ok(ptrace::has_queued_signal(self.pid, 0)?)
    }

    pub fn set_signal_info(&mut self, info: &SignalInfo) -> Result<()> {
        Ok(ptrace::set_signal_info(self.pid, info)?)
    }

    /// Reads the set of signals that the thread blocks.
    pub fn signal_mask(&self) -> Result<u64> {
        Ok(ptrace::signal_mask(self.pid)?)
    }

    pub fn set_signal_mask(&mut self, mask: u64) -> Result<()> {
        Ok(ptrace::set_signal_mask(self.pid, mask)?)
    }

    /// Reads the x87, vector and mask registers.
    pub fn vector_state(&self) -> Result<XsaveState> {
        const MAX_XSAVE_SIZE: usize = 16 << 10;
        let mut bytes = vec![0; MAX_XSAVE_SIZE];
        let length = ptrace::read_xsave_area(self.pid, &mut bytes)?;
        bytes.truncate(length);
        Ok(XsaveState(bytes))
    }

    pub fn set_vector_state(&mut self, state: &XsaveState) -> Result<()> {
        Ok(ptrace::write_xsave_area(self.pid, &state.0)?)
    }

    /// Hands changed registers to the kernel now, rather than when the tracee resumes. A fault calls this to learn that
    /// it was applied.
    pub fn flush_registers(&mut self) -> io::Result<()> {
        if self.registers != self.kernel_registers {
            ptrace::write_registers(self.pid, &self.registers)?;
            self.kernel_registers = self.registers;
        }
        Ok(())
    }

    pub(super) fn restart(&mut self, mode: PtraceRestartMode, signal: i32) -> io::Result<()> {
        self.flush_registers()?;
        ptrace::restart(self.pid, mode, signal)
    }

    fn resume_and_wait(&mut self, mode: PtraceRestartMode, signal: i32) -> Result<TraceeStop> {
        self.restart(mode, signal).context("ptrace")?;
        self.wait_for_stop()
    }

    /// Waits until the running tracee stops, or until its watchdog finds it blocked or past a limit.
    pub(super) fn wait_for_stop(&mut self) -> Result<TraceeStop> {
        // The first tick can come at any moment of a wait, and the callers of short waits expect no limit to end them.
        let mut has_waited_an_interval = false;
        loop {
            if let Some(status) = wait_until_tick(self.pid)? {
                return self.decode_status(status);
            }
            if std::mem::replace(&mut has_waited_an_interval, true)
                && let Some(stop) = self.watchdog.check(self.pid)?
            {
                return Ok(stop);
            }
        }
    }

    /// Classifies a raw wait status, and reads the registers if the thread is stopped.
    pub(super) fn decode_status(&mut self, status: i32) -> Result<TraceeStop> {
        if !libc::WIFSTOPPED(status) {
            self.exit_status = Some(status);
            // The tracer intercepts the program's own exits and signals, so these two ends came from outside.
            if libc::WIFEXITED(status) || libc::WTERMSIG(status) == libc::SIGKILL {
                bail!("a run was killed from outside; is the machine out of memory?");
            }
            return Ok(TraceeStop::Killed(libc::WTERMSIG(status)));
        }
        ptrace::read_registers(self.pid, &mut self.registers).context("ptrace")?;
        self.kernel_registers = self.registers;
        self.in_syscall = !matches!(event_of(status), 0 | libc::PTRACE_EVENT_STOP);
        Ok(match event_of(status) {
            libc::PTRACE_EVENT_SECCOMP => {
                // The tracer's own trap is by far the most common, and is never foreign.
                let foreign = self.registers.orig_rax != TRAP_SYSCALL
                    && ptrace::event_message(self.pid)? == u64::from(seccomp::COMPAT_SYSCALL);
                TraceeStop::SyscallEntry { foreign }
            }
            libc::PTRACE_EVENT_EXEC => {
                self.memory.take();
                TraceeStop::Exec
            }
            libc::PTRACE_EVENT_STOP => TraceeStop::Paused,
            _ if libc::WSTOPSIG(status) == libc::SIGTRAP | 0x80 => TraceeStop::SyscallExit,
            _ => TraceeStop::Signal(libc::WSTOPSIG(status)),
        })
    }

    /// Kills the process, unless it has ended, and waits until it is gone and its files are closed.
    pub fn kill(&mut self) {
        if self.exit_status.replace(libc::SIGKILL).is_none() && process::send_signal(self.pid, libc::SIGKILL).is_ok() {
            while process::wait_raw(self.pid).is_ok_and(|status| libc::WIFSTOPPED(status)) {}
        }
    }

    pub fn has_ended(&self) -> bool {
        self.exit_status.is_some()
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        self.kill();
    }
}
