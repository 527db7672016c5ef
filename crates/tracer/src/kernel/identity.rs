//! System calls about the process itself in exact mode: its ids, limits and signals. It is told that it is alone on a
//! machine with one core.

use super::syscall::{SyscallDisposition, SyscallHandlerContext, fail_with};
use super::virtual_time::UPTIME;
use crate::termination::ProgramTermination;
use anyhow::Result;
use libc::*;
use linux::process;
use linux::tracee::SCRATCH;
use nix::errno::Errno;

/// The process id that the program is given in every exact-mode run.
pub const VIRTUAL_PID: u32 = 4242;

fn is_self(pid: u64) -> bool {
    pid as u32 == VIRTUAL_PID
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    pub(super) fn handle_process_info(&mut self) -> Result<i64> {
        let [first, second, third, ..] = self.arguments;
        Ok(match self.number {
            SYS_getpid | SYS_gettid | SYS_set_tid_address | SYS_getpgrp | SYS_getpgid | SYS_getsid | SYS_setsid => {
                VIRTUAL_PID.into()
            }
            // The raw call returns 20 minus the nice value.
            SYS_getpriority => 20,
            SYS_sched_getscheduler => SCHED_OTHER.into(),
            SYS_sched_getaffinity if second < 8 => return fail_with(Errno::EINVAL),
            SYS_sched_getaffinity => self.write_words(third, &[1]).map(|()| 8)?,
            SYS_getcpu => {
                for address in [first, second].into_iter().filter(|&address| address != 0) {
                    self.write_bytes(address, &[0; 4])?;
                }
                0
            }
            SYS_sysinfo => {
                let total = process::total_memory()?;
                // The uptime, no load, half of the memory free, no swap, one process, and sizes in bytes.
                self.write_words(first, &[UPTIME, 0, 0, 0, total, total / 2, 0, 0, 0, 0, 1, 0, 0, 1]).map(|()| 0)?
            }
            _ => return self.unknown_syscall(),
        })
    }

    /// Makes `capget` or `capset` for the process itself, which their header may name by its virtual id.
    pub(super) fn handle_capabilities(&mut self) -> Result<i64> {
        let header = std::mem::replace(&mut self.arguments[0], SCRATCH);
        let [version_and_pid] = self.read_words(header)?;
        let (version, pid) = (version_and_pid & u64::from(u32::MAX), version_and_pid >> 32);
        if pid != 0 && !is_self(pid) {
            return fail_with(Errno::ESRCH);
        }
        self.write_words(SCRATCH, &[version])?;
        let result = self.execute()?;
        // The kernel replaces a version that it does not know by its own.
        let [kernel_version] = self.read_words(SCRATCH)?;
        if kernel_version != version {
            self.write_words(header, &[kernel_version | pid << 32])?;
        }
        Ok(result)
    }

    pub(super) fn handle_rlimit(&mut self) -> Result<i64> {
        let (resource, new, old) = match (self.number, self.arguments) {
            (SYS_getrlimit, [resource, old, ..]) => (resource, 0, old),
            (SYS_setrlimit, [resource, new, ..]) => (resource, new, 0),
            (_, [pid, resource, new, old, ..]) if pid as u32 == 0 || is_self(pid) => (resource, new, old),
            _ => return fail_with(Errno::ESRCH),
        };
        let resource = resource as u32 as usize;
        let Some(&before) = self.kernel.limits.reported.get(resource) else { return fail_with(Errno::EINVAL) };
        if new != 0 {
            self.kernel.limits.reported[resource] = match self.read_words(new)? {
                [soft, hard] if soft > hard => return fail_with(Errno::EINVAL),
                [_, hard] if hard > before[1] => return fail_with(Errno::EPERM),
                limit => limit,
            };
            self.kernel.limits.apply(self.tracee.pid())?;
        }
        self.write_words_unless_null(old, &before).map(|()| 0)
    }

    /// Handles the calls that send a signal. The process can signal only itself.
    pub(super) fn handle_kill(&mut self) -> Result<SyscallDisposition> {
        let targets = if matches!(self.number, SYS_tgkill | SYS_rt_tgsigqueueinfo) { 2 } else { 1 };
        let own_group = |pid: u64| self.number == SYS_kill && (pid as u32 == 0 || is_self(pid.wrapping_neg()));
        if !self.arguments[..targets].iter().all(|&pid| is_self(pid) || own_group(pid)) {
            return fail_with(Errno::ESRCH);
        }
        // The kernel does not let a tracer intercept these two signals.
        if let signal @ (SIGKILL | SIGSTOP) = self.arguments[targets] as i32 {
            return Ok(SyscallDisposition::Terminates(ProgramTermination::from_unhandled_signal(signal, SI_USER)));
        }
        self.arguments[..targets].fill(self.tracee.pid().as_raw() as u64);
        self.execute().map(SyscallDisposition::Signalled)
    }

    /// Lets the real kernel make a `clone3` in timed mode, unless the child would escape the tracer or the sandbox. A
    /// seccomp filter cannot decide that, because the flags are in memory.
    pub(super) fn handle_timed_clone3(&mut self) -> Result<SyscallDisposition> {
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        match self.read_words(self.arguments[0])? {
            [flags] if flags as i32 & super::filter::ESCAPING_CLONE_FLAGS != 0 => fail_with(Errno::EPERM),
            [flags] if flags & CLONE_INTO_CGROUP != 0 => fail_with(Errno::ENOSYS),
            _ => Ok(SyscallDisposition::PassThrough),
        }
    }

    /// Refuses to create a thread or a child process, which only timed mode supports.
    pub(super) fn handle_clone(&mut self) -> Result<SyscallDisposition> {
        let flags = match self.number {
            SYS_clone => self.arguments[0],
            SYS_clone3 => self.read_words::<1>(self.arguments[0])?[0],
            _ => 0,
        };
        self.unsupported(if flags as i32 & CLONE_THREAD != 0 { "threads" } else { "child processes" }, Errno::EAGAIN)
    }
}
