//! A thread under ptrace. Between calls of these methods it is always stopped, unless it is one of a [`Family`].

mod attached;
mod memory;
mod registers;
mod remote;
mod tree;
mod watchdog;

pub use attached::AttachedProcesses;
pub use registers::{Registers, XsaveState};
pub use remote::{GADGET_RETURN, SCRATCH, SCRATCH_SIZE, SyscallBlockedError, TOOL_AREA, TRAP_SYSCALL};
pub use tree::{TracedProcessTree, TraceeEvent};
pub use watchdog::TraceeWatchdog;

use crate::process::{self, Pid};
use crate::{check_errno, seccomp};
use anyhow::{Context, Result, anyhow, bail};
use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Read, Write};

/// Why a tracee gave control back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceeStop {
    /// Its filter traced a system call, which has not run yet. A foreign one uses the 32-bit convention.
    SyscallEntry {
        foreign: bool,
    },
    /// A system call that was let run has returned.
    SyscallExit,
    Exec,
    /// A signal is about to be delivered.
    Signal(i32),
    /// Its [`Family`] asked it to stop wherever it was.
    Paused,
    /// The kernel killed it for something that it did, such as an unusable signal frame.
    Killed(i32),
    /// It waits for something that no other process can provide. It can only be dropped.
    Blocked,
    /// It passed a limit of its [`Watch`]. It can only be dropped.
    LimitExceeded,
}

/// A signal's `siginfo_t`.
#[derive(Clone, Copy)]
pub struct SignalInfo([u64; 16]);

impl SignalInfo {
    pub fn code(&self) -> i32 {
        self.0[1] as i32
    }

    /// Sent by a process, and so it has a sender in place of an address.
    pub fn is_user_sent(&self) -> bool {
        self.code() <= 0
    }

    pub fn address(&self) -> u64 {
        self.0[2]
    }

    pub fn set_address(&mut self, address: u64) {
        self.0[2] = address;
    }

    pub fn set_sender(&mut self, pid: u32) {
        self.0[2] = self.0[2] >> 32 << 32 | u64::from(pid);
    }
}

pub struct Tracee {
    pid: Pid,
    /// Changes take effect when the tracee goes on.
    pub registers: Registers,
    /// What the kernel has, to skip writing registers that did not change.
    kernel_registers: Registers,
    /// Stopped on the way into a system call.
    in_syscall: bool,
    /// Its raw status, once it is gone.
    exit_status: Option<i32>,
    memory: OnceCell<File>,
    pub watchdog: TraceeWatchdog,
}

fn ptrace(request: u32, pid: Pid, address: usize, data: usize) -> io::Result<i64> {
    // SAFETY: this module's callers pass numbers, or the address of a live buffer of the size that `request` uses.
    check_errno(unsafe { libc::syscall(libc::SYS_ptrace, request, pid.as_raw(), address, data) })
}

const PTRACE_OPTIONS: i32 =
    libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACESECCOMP | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD;

/// What a child wrote to a pipe before it gave up.
fn read_launch_error(error_reader: &mut impl Read) -> anyhow::Error {
    let reason = io::read_to_string(error_reader).unwrap_or_default();
    anyhow!(if reason.is_empty() { "the kernel could not load the program".into() } else { reason })
}

impl Tracee {
    /// Forks, runs `prepare`, installs `filter` and runs `exec`. Returns at the new program's first instruction.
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
                ptrace(libc::PTRACE_TRACEME, Pid::from_raw(0), 0, 0).context("ptrace is not allowed")?;
                process::send_signal(Pid::this(), libc::SIGSTOP)?;
                filter.install().context("seccomp filters are not allowed")
            };
            let error = start().err().unwrap_or_else(exec);
            i32::from(write!(error_writer, "{error:#}").is_err()) + 1
        })?;
        let mut tracee = Self::from_stopped(pid);
        loop {
            let status = process::wait_raw(pid)?;
            if !libc::WIFSTOPPED(status) {
                tracee.exit_status = Some(status);
                return Err(read_launch_error(&mut error_reader));
            }
            if libc::WSTOPSIG(status) == libc::SIGSTOP {
                ptrace(libc::PTRACE_SETOPTIONS, pid, 0, PTRACE_OPTIONS as usize)?;
            }
            if status >> 16 == libc::PTRACE_EVENT_EXEC {
                tracee.decode_status(status)?;
                tracee.finish_syscall()?;
                return Ok(tracee);
            }
            let fatal = if libc::WSTOPSIG(status) == libc::SIGSEGV { libc::SIGSEGV } else { 0 };
            ptrace(libc::PTRACE_CONT, pid, 0, fatal as usize)?;
        }
    }

    fn from_stopped(pid: Pid) -> Self {
        let registers = Registers::default();
        let (memory, watch) = Default::default();
        Self {
            pid,
            registers,
            kernel_registers: registers,
            in_syscall: false,
            exit_status: None,
            memory,
            watchdog: watch,
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Runs to the next stop. A traced call that it is stopped in runs too, unless it was [skipped](Self::skip_call).
    pub fn resume(&mut self) -> Result<TraceeStop> {
        self.resume_and_wait(libc::PTRACE_CONT, 0)
    }

    /// Lets the call that it is stopped in run, and stops when that returns.
    pub fn finish_syscall(&mut self) -> Result<TraceeStop> {
        self.resume_and_wait(libc::PTRACE_SYSCALL, 0)
    }

    /// Drops the call that it is stopped in. The program sees whatever is put in the registers.
    pub fn skip_syscall(&mut self) {
        self.registers.orig_rax = u64::MAX;
    }

    /// Has a call made after all that was skipped, or that gave way to the tracer's own.
    pub fn restore_syscall(&mut self, number: i64) {
        self.registers.orig_rax = number as u64;
    }

    /// Executes one instruction. `None` means that it completed.
    pub fn step(&mut self) -> Result<Option<TraceeStop>> {
        if self.in_syscall {
            // Otherwise the end of the skipped call would be reported as the step.
            self.finish_syscall()?;
        }
        self.step_with(0)
    }

    /// Delivers a signal that has a handler. `None` means that the tracee is at the handler's first instruction.
    pub fn enter_handler(&mut self, signal: i32) -> Result<Option<TraceeStop>> {
        self.step_with(signal)
    }

    fn step_with(&mut self, signal: i32) -> Result<Option<TraceeStop>> {
        let stop = self.resume_and_wait(libc::PTRACE_SINGLESTEP, signal)?;
        // An instruction reports TRAP_TRACE, a system call TRAP_BRKPT, and the entry to a handler SIGTRAP.
        let stepped = stop == TraceeStop::Signal(libc::SIGTRAP)
            && matches!(self.signal_info()?.code(), libc::TRAP_TRACE | libc::TRAP_BRKPT | libc::SIGTRAP);
        Ok((!stepped).then_some(stop))
    }

    pub fn signal_info(&self) -> Result<SignalInfo> {
        let mut details = SignalInfo([0; 16]);
        ptrace(libc::PTRACE_GETSIGINFO, self.pid, 0, &raw mut details.0 as usize)?;
        Ok(details)
    }

    /// Blocked or not.
    pub fn has_pending_signal(&self) -> Result<bool> {
        let mut details = SignalInfo([0; 16]);
        for flags in [0, libc::PTRACE_PEEKSIGINFO_SHARED] {
            let wanted = libc::ptrace_peeksiginfo_args { off: 0, flags, nr: 1 };
            if ptrace(libc::PTRACE_PEEKSIGINFO, self.pid, &raw const wanted as usize, &raw mut details.0 as usize)? > 0
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn set_signal_info(&mut self, details: &SignalInfo) -> Result<()> {
        ptrace(libc::PTRACE_SETSIGINFO, self.pid, 0, &raw const details.0 as usize)?;
        Ok(())
    }

    fn restart(&mut self, request: u32, signal: i32) -> io::Result<()> {
        if self.registers != self.kernel_registers {
            ptrace(libc::PTRACE_SETREGS, self.pid, 0, &raw const self.registers as usize)?;
        }
        ptrace(request, self.pid, 0, signal as usize).map(drop)
    }

    fn resume_and_wait(&mut self, request: u32, signal: i32) -> Result<TraceeStop> {
        self.restart(request, signal).context("ptrace")?;
        loop {
            if let Some((_, status)) = process::wait_raw_timeout(self.pid, watchdog::POLL_INTERVAL)? {
                return self.decode_status(status);
            }
            if let Some(stop) = self.watchdog.check(self.pid)? {
                return Ok(stop);
            }
        }
    }

    fn decode_status(&mut self, status: i32) -> Result<TraceeStop> {
        if !libc::WIFSTOPPED(status) {
            self.exit_status = Some(status);
            // Exits and signals sent by the program are traced, so these two came from outside.
            if libc::WIFEXITED(status) || libc::WTERMSIG(status) == libc::SIGKILL {
                bail!("a run was killed from outside; is the machine out of memory?");
            }
            return Ok(TraceeStop::Killed(libc::WTERMSIG(status)));
        }
        ptrace(libc::PTRACE_GETREGS, self.pid, 0, &raw mut self.registers as usize).context("ptrace")?;
        self.kernel_registers = self.registers;
        self.in_syscall = !matches!(status >> 16, 0 | libc::PTRACE_EVENT_STOP);
        Ok(match status >> 16 {
            libc::PTRACE_EVENT_SECCOMP => {
                let mut data = 0u64;
                if self.registers.orig_rax != TRAP_SYSCALL {
                    ptrace(libc::PTRACE_GETEVENTMSG, self.pid, 0, &raw mut data as usize)?;
                }
                TraceeStop::SyscallEntry { foreign: data == u64::from(seccomp::COMPAT_SYSCALL) }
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
}

impl Drop for Tracee {
    /// Ends the process and waits until it is gone.
    fn drop(&mut self) {
        if self.exit_status.is_none() && process::send_signal(self.pid, libc::SIGKILL).is_ok() {
            while process::wait_raw(self.pid).is_ok_and(|status| libc::WIFSTOPPED(status)) {}
        }
    }
}
