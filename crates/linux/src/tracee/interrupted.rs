//! System calls in a thread that faultload did not start, and has interrupted at an arbitrary point.
//!
//! Such a thread has neither the gadget nor the seccomp filter that [`Tracee::syscall`] relies on, and other threads may
//! be running its code. It is therefore pointed at a `syscall` instruction in its vDSO, and no code is changed.

use super::ptrace::{self, PtraceRestartMode};
use super::{Tracee, TraceeStop};
use crate::process::{self, Pid};
use crate::seccomp::{self, SeccompFilter, SeccompListener};
use crate::status::ProcStatus;
use crate::{PAGE_SIZE, maps};
use anyhow::{Context, Result, bail, ensure};
use libc::*;
use nix::errno::Errno;
use std::time::Duration;

const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];
/// How often a wait for the thread checks whether it has died.
const DEATH_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// A thread in which system calls can be made, after which it goes on as if it had only been interrupted.
pub struct InterruptedThread<'a> {
    pub tracee: &'a mut Tracee,
    /// The address of a `syscall` instruction in the thread's process.
    instruction: u64,
    /// Whether a `SIGSTOP`, which cannot be blocked, has been held back.
    was_stopped: bool,
}

impl Tracee {
    /// Runs `work` on a thread whose stop is the [`TraceeStop::Paused`] of an interrupt, and restores its state.
    pub fn while_interrupted<T>(&mut self, work: impl FnOnce(&mut InterruptedThread) -> Result<T>) -> Result<T> {
        let instruction = self.find_syscall_instruction()?;
        let (registers, mask) = (self.registers, self.signal_mask()?);
        self.set_signal_mask(u64::MAX)?;
        let mut thread = InterruptedThread { tracee: self, instruction, was_stopped: false };
        let result = work(&mut thread);
        // The kernel restarts the call that the thread was in only if it resumes from the same kind of stop.
        thread.tracee.skip_syscall();
        ptrace::interrupt(thread.tracee.pid)?;
        while thread.resume(PtraceRestartMode::Continue)? != TraceeStop::Paused {}
        if thread.was_stopped && !ProcStatus::for_pid(self.pid)?.has_signal("ShdPnd", SIGCONT)? {
            process::send_signal(self.pid, SIGSTOP)?;
        }
        self.registers = registers;
        self.flush_registers()?;
        self.set_signal_mask(mask)?;
        result
    }

    fn find_syscall_instruction(&self) -> Result<u64> {
        let mappings = maps::read(self.pid)?;
        let vdso = mappings.iter().find(|mapping| mapping.is_named("[vdso]")).context("it has no vDSO")?;
        let mut code = vec![0; vdso.size() as usize];
        self.peek(vdso.range.start, &mut code)?;
        let offset = code.windows(SYSCALL_INSTRUCTION.len()).position(|bytes| bytes == SYSCALL_INSTRUCTION);
        Ok(vdso.range.start + offset.context("its vDSO makes no system call")? as u64)
    }
}

/// Attaches to the first thread of a process, runs `work` on it, and lets it go. The caller must have called
/// [`process::block_sigchld`], and has to [reap](process::reap) a process that dies meanwhile.
pub fn with_interrupted<T>(pid: Pid, work: impl FnOnce(&mut Tracee) -> Result<T>) -> Result<T> {
    ptrace::seize(pid, PTRACE_O_TRACESYSGOOD).context("cannot trace it")?;
    let mut tracee = Tracee::from_stopped(pid);
    let interrupt_and_work = || {
        ptrace::interrupt(pid)?;
        while let TraceeStop::Signal(signal) = next_stop(&mut tracee)? {
            // Any stop uses up the interrupt.
            ptrace::interrupt(pid)?;
            tracee.restart(PtraceRestartMode::Continue, signal)?;
        }
        work(&mut tracee)
    };
    let result = interrupt_and_work();
    // Without a status, dropping the tracee would kill it.
    tracee.exit_status = Some(0);
    let detached = ptrace::detach(pid);
    result.and_then(|value| Ok(detached.map(|()| value)?))
}

fn next_stop(tracee: &mut Tracee) -> Result<TraceeStop> {
    loop {
        if let Some((_, status)) = process::wait_raw_timeout(tracee.pid, DEATH_CHECK_INTERVAL)? {
            return tracee.decode_status(status);
        }
        // The death of a first thread is not reported until the other threads have been reaped.
        ensure!(ProcStatus::for_pid(tracee.pid)?.field("State")? != "Z", "it has ended");
    }
}

impl InterruptedThread<'_> {
    fn resume(&mut self, mode: PtraceRestartMode) -> Result<TraceeStop> {
        self.tracee.restart(mode, 0)?;
        let stop = next_stop(self.tracee)?;
        match stop {
            TraceeStop::Signal(SIGSTOP) => self.was_stopped = true,
            TraceeStop::SyscallEntry { .. } | TraceeStop::SyscallExit | TraceeStop::Paused => {}
            other => bail!("a remote system call ended with {other:?}"),
        }
        Ok(stop)
    }

    /// Makes a system call in the thread. The inner error is the call's own.
    fn syscall(&mut self, number: i64, arguments: &[u64]) -> Result<Result<u64, Errno>> {
        self.tracee.skip_syscall();
        let registers = &mut self.tracee.registers;
        registers.set_syscall_arguments(std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0)));
        registers.rip = self.instruction;
        registers.rax = number as u64;
        // The entry to a call is reported in the same way as its exit.
        for _ in 0..2 {
            while self.resume(PtraceRestartMode::UntilSyscall)? != TraceeStop::SyscallExit {}
        }
        Ok(match self.tracee.registers.syscall_result() {
            errno @ -4095..0 => Err(Errno::from_raw(-errno as i32)),
            value => Ok(value as u64),
        })
    }

    /// Maps private memory into the process, at `address` unless that is 0, and returns its address.
    fn map(&mut self, address: u64, size: u64, protection: i32) -> Result<u64> {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | if address == 0 { 0 } else { MAP_FIXED_NOREPLACE };
        let arguments = [address, size, (PROT_READ | protection) as u64, flags as u64, u64::MAX, 0];
        self.syscall(SYS_mmap, &arguments)?.context("cannot map memory into it")
    }

    /// Does what [`Tracee::install_gadget`] does for a program that has just been loaded.
    pub fn install_gadget(&mut self) -> Result<()> {
        for (address, size, protection) in super::remote::GADGET_MAPPINGS {
            self.map(address, size, protection)?;
        }
        self.tracee.write_gadget()
    }

    fn install_filter(&mut self, filter: &SeccompFilter, flags: u64) -> Result<Result<u64, Errno>> {
        let page = self.map(0, PAGE_SIZE, PROT_WRITE)?;
        self.tracee.poke(page, &filter.serialize_at(page))?;
        let flags = flags | seccomp::INSTALL_FLAGS | SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
        let arguments = [SECCOMP_SET_MODE_FILTER.into(), flags, page];
        let mut installed = self.syscall(SYS_seccomp, &arguments)?;
        if installed == Err(Errno::EACCES) {
            self.syscall(SYS_prctl, &[PR_SET_NO_NEW_PRIVS as u64, 1])?.context("cannot set no_new_privs")?;
            installed = self.syscall(SYS_seccomp, &arguments)?;
        }
        self.syscall(SYS_munmap, &[page, PAGE_SIZE])??;
        Ok(installed)
    }

    /// Installs a seccomp filter on every thread of the process. A process without `CAP_SYS_ADMIN` gets `no_new_privs`,
    /// which the kernel requires for that.
    pub fn add_filter(&mut self, filter: &SeccompFilter) -> Result<()> {
        self.install_filter(filter, 0)?.map(drop).context("cannot give it a seccomp filter")
    }

    /// Installs a filter as [`Self::add_filter`] does, and returns the listener for its `Notify` rules. Returns `None`
    /// and installs nothing if one of the process's filters has a listener already.
    pub fn add_filter_with_listener(&mut self, filter: &SeccompFilter) -> Result<Option<SeccompListener>> {
        let descriptor = match self.install_filter(filter, SECCOMP_FILTER_FLAG_NEW_LISTENER)? {
            Err(Errno::EBUSY) => return Ok(None),
            installed => installed.context("cannot give it a seccomp filter")?,
        };
        let listener = process::duplicate_descriptor(self.tracee.pid, descriptor as i32);
        self.syscall(SYS_close, &[descriptor])??;
        Ok(Some(SeccompListener(listener?)))
    }
}
