//! A thread under ptrace. Between calls of these methods it is always stopped, unless it is one of a [`Family`].

mod attached;
mod family;
mod memory;
mod registers;
mod remote;
mod watch;

pub use attached::Attached;
pub use family::{Family, News};
pub use registers::{Registers, VectorState};
pub use remote::{GADGET_RETURN, SCRATCH, SCRATCH_SIZE, Stuck, TOOL_AREA, TRAP_CALL};
pub use watch::Watch;

use crate::process::{self, Pid};
use crate::{checked, seccomp};
use anyhow::{Context, Result, anyhow, bail};
use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Read, Write};

/// Why a tracee gave control back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Its filter traced a system call, which has not run yet. A foreign one uses the 32-bit convention.
    Call {
        foreign: bool,
    },
    /// A system call that was let run has returned.
    Returned,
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
    Overdue,
}

/// A signal's `siginfo_t`.
#[derive(Clone, Copy)]
pub struct SignalDetails([u64; 16]);

impl SignalDetails {
    pub fn code(&self) -> i32 {
        self.0[1] as i32
    }

    /// Sent by a process, and so it has a sender in place of an address.
    pub fn was_sent(&self) -> bool {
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
    written: Registers,
    /// Stopped on the way into a system call.
    in_call: bool,
    /// Its raw status, once it is gone.
    ended: Option<i32>,
    memory: OnceCell<File>,
    pub watch: Watch,
}

fn ptrace(request: u32, pid: Pid, address: usize, data: usize) -> io::Result<i64> {
    // SAFETY: this module's callers pass numbers, or the address of a live buffer of the size that `request` uses.
    checked(unsafe { libc::syscall(libc::SYS_ptrace, request, pid.as_raw(), address, data) })
}

const OPTIONS: i32 =
    libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACESECCOMP | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD;

/// What a child wrote to a pipe before it gave up.
fn failure_to_start(complaint: &mut impl Read) -> anyhow::Error {
    let reason = io::read_to_string(complaint).unwrap_or_default();
    anyhow!(if reason.is_empty() { "the kernel could not load the program".into() } else { reason })
}

impl Tracee {
    /// Forks, runs `prepare`, installs `filter` and runs `exec`. Returns at the new program's first instruction.
    pub fn launch(
        prepare: impl FnOnce() -> Result<()>,
        filter: &seccomp::Filter,
        exec: impl FnOnce() -> anyhow::Error,
    ) -> Result<Self> {
        process::hold_child_signals()?;
        let (mut complaint, mut complain) = io::pipe()?;
        let pid = process::fork(move || {
            let start = || -> Result<()> {
                process::reset_signals()?;
                prepare()?;
                ptrace(libc::PTRACE_TRACEME, Pid::from_raw(0), 0, 0).context("ptrace is not allowed")?;
                process::send_signal(Pid::this(), libc::SIGSTOP)?;
                filter.install().context("seccomp filters are not allowed")
            };
            let error = start().err().unwrap_or_else(exec);
            i32::from(write!(complain, "{error:#}").is_err()) + 1
        })?;
        let mut tracee = Self::stopped(pid);
        loop {
            let status = process::wait_raw(pid)?;
            if !libc::WIFSTOPPED(status) {
                tracee.ended = Some(status);
                return Err(failure_to_start(&mut complaint));
            }
            if libc::WSTOPSIG(status) == libc::SIGSTOP {
                ptrace(libc::PTRACE_SETOPTIONS, pid, 0, OPTIONS as usize)?;
            }
            if status >> 16 == libc::PTRACE_EVENT_EXEC {
                tracee.interpret(status)?;
                tracee.finish_call()?;
                return Ok(tracee);
            }
            let fatal = if libc::WSTOPSIG(status) == libc::SIGSEGV { libc::SIGSEGV } else { 0 };
            ptrace(libc::PTRACE_CONT, pid, 0, fatal as usize)?;
        }
    }

    fn stopped(pid: Pid) -> Self {
        let registers = Registers::default();
        let (memory, watch) = Default::default();
        Self { pid, registers, written: registers, in_call: false, ended: None, memory, watch }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Runs to the next stop. A traced call that it is stopped in runs too, unless it was [skipped](Self::skip_call).
    pub fn resume(&mut self) -> Result<Stop> {
        self.go(libc::PTRACE_CONT, 0)
    }

    /// Lets the call that it is stopped in run, and stops when that returns.
    pub fn finish_call(&mut self) -> Result<Stop> {
        self.go(libc::PTRACE_SYSCALL, 0)
    }

    /// Drops the call that it is stopped in. The program sees whatever is put in the registers.
    pub fn skip_call(&mut self) {
        self.registers.orig_rax = u64::MAX;
    }

    /// Has a call made after all that was skipped, or that gave way to the tracer's own.
    pub fn restore_call(&mut self, number: i64) {
        self.registers.orig_rax = number as u64;
    }

    /// Executes one instruction. `None` means that it completed.
    pub fn step(&mut self) -> Result<Option<Stop>> {
        if self.in_call {
            // Otherwise the end of the skipped call would be reported as the step.
            self.finish_call()?;
        }
        self.step_with(0)
    }

    /// Delivers a signal that has a handler. `None` means that the tracee is at the handler's first instruction.
    pub fn enter_handler(&mut self, signal: i32) -> Result<Option<Stop>> {
        self.step_with(signal)
    }

    fn step_with(&mut self, signal: i32) -> Result<Option<Stop>> {
        let stop = self.go(libc::PTRACE_SINGLESTEP, signal)?;
        // An instruction reports TRAP_TRACE, a system call TRAP_BRKPT, and the entry to a handler SIGTRAP.
        let stepped = stop == Stop::Signal(libc::SIGTRAP)
            && matches!(self.signal_details()?.code(), libc::TRAP_TRACE | libc::TRAP_BRKPT | libc::SIGTRAP);
        Ok((!stepped).then_some(stop))
    }

    pub fn signal_details(&self) -> Result<SignalDetails> {
        let mut details = SignalDetails([0; 16]);
        ptrace(libc::PTRACE_GETSIGINFO, self.pid, 0, &raw mut details.0 as usize)?;
        Ok(details)
    }

    /// Blocked or not.
    pub fn has_pending_signal(&self) -> Result<bool> {
        let mut details = SignalDetails([0; 16]);
        for flags in [0, libc::PTRACE_PEEKSIGINFO_SHARED] {
            let wanted = libc::ptrace_peeksiginfo_args { off: 0, flags, nr: 1 };
            if ptrace(libc::PTRACE_PEEKSIGINFO, self.pid, &raw const wanted as usize, &raw mut details.0 as usize)? > 0
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn set_signal_details(&mut self, details: &SignalDetails) -> Result<()> {
        ptrace(libc::PTRACE_SETSIGINFO, self.pid, 0, &raw const details.0 as usize)?;
        Ok(())
    }

    fn restart(&mut self, request: u32, signal: i32) -> io::Result<()> {
        if self.registers != self.written {
            ptrace(libc::PTRACE_SETREGS, self.pid, 0, &raw const self.registers as usize)?;
        }
        ptrace(request, self.pid, 0, signal as usize).map(drop)
    }

    fn go(&mut self, request: u32, signal: i32) -> Result<Stop> {
        self.restart(request, signal).context("ptrace")?;
        loop {
            if let Some((_, status)) = process::wait_raw_for(self.pid, watch::TICK)? {
                return self.interpret(status);
            }
            if let Some(stop) = self.watch.inspect(self.pid)? {
                return Ok(stop);
            }
        }
    }

    fn interpret(&mut self, status: i32) -> Result<Stop> {
        if !libc::WIFSTOPPED(status) {
            self.ended = Some(status);
            // Exits and signals sent by the program are traced, so these two came from outside.
            if libc::WIFEXITED(status) || libc::WTERMSIG(status) == libc::SIGKILL {
                bail!("a run was killed from outside; is the machine out of memory?");
            }
            return Ok(Stop::Killed(libc::WTERMSIG(status)));
        }
        ptrace(libc::PTRACE_GETREGS, self.pid, 0, &raw mut self.registers as usize).context("ptrace")?;
        self.written = self.registers;
        self.in_call = !matches!(status >> 16, 0 | libc::PTRACE_EVENT_STOP);
        Ok(match status >> 16 {
            libc::PTRACE_EVENT_SECCOMP => {
                let mut data = 0u64;
                if self.registers.orig_rax != TRAP_CALL {
                    ptrace(libc::PTRACE_GETEVENTMSG, self.pid, 0, &raw mut data as usize)?;
                }
                Stop::Call { foreign: data == u64::from(seccomp::FOREIGN_CALL) }
            }
            libc::PTRACE_EVENT_EXEC => {
                self.memory.take();
                Stop::Exec
            }
            libc::PTRACE_EVENT_STOP => Stop::Paused,
            _ if libc::WSTOPSIG(status) == libc::SIGTRAP | 0x80 => Stop::Returned,
            _ => Stop::Signal(libc::WSTOPSIG(status)),
        })
    }
}

impl Drop for Tracee {
    /// Ends the process and waits until it is gone.
    fn drop(&mut self) {
        if self.ended.is_none() && process::send_signal(self.pid, libc::SIGKILL).is_ok() {
            while process::wait_raw(self.pid).is_ok_and(|status| libc::WIFSTOPPED(status)) {}
        }
    }
}
