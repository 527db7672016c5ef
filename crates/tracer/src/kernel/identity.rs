//! Who the process is and what it may use. It is alone on a machine with one core.

use super::time::UPTIME;
use super::{SyscallDisposition, TracedSyscall, VirtualKernel, fail_with};
use crate::run::Termination;
use anyhow::Result;
use libc::*;
use linux::privileges::{lower_own_hard_limit, set_soft_limit};
use linux::process::{self, Pid};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::fs;

/// The process id that every run is told.
pub const VIRTUAL_PID: u32 = 4242;
const RLIMIT_COUNT: usize = 16;

/// Caps that contain a run, in bytes. The program is not told of them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ContainmentLimits {
    pub file_size: u64,
    pub memory: u64,
}

/// The soft and hard limits that the program is told, whatever those of the user's shell.
#[derive(Clone)]
pub(super) struct VirtualRlimits {
    reported: [[u64; 2]; RLIMIT_COUNT],
    caps: ContainmentLimits,
}

impl VirtualRlimits {
    pub fn new(caps: ContainmentLimits) -> Self {
        let mut reported = [[RLIM_INFINITY; 2]; RLIMIT_COUNT];
        reported[RLIMIT_STACK as usize][0] = 8 << 20;
        reported[RLIMIT_NOFILE as usize] = [1024, 4096];
        reported[RLIMIT_CORE as usize][0] = 0;
        Self { reported, caps }
    }
}

impl VirtualKernel {
    pub fn apply_limits(&self, pid: Pid) -> Result<()> {
        let VirtualRlimits { reported, caps } = &self.limits;
        let capped = [
            (RLIMIT_FSIZE, caps.file_size),
            (RLIMIT_DATA, caps.memory),
            (RLIMIT_STACK, caps.memory),
            (RLIMIT_NOFILE, RLIM_INFINITY),
            // Shared and unwritable mappings count here only, and runtimes reserve a great deal of the latter.
            (RLIMIT_AS, RLIM_INFINITY),
        ];
        for (resource, cap) in capped {
            set_soft_limit(pid, resource, reported[resource as usize][0].min(cap))?;
        }
        // Unlike 0, this also keeps a dump from being piped to the machine's crash reporter.
        Ok(set_soft_limit(pid, RLIMIT_CORE, 1)?)
    }

    /// For timed mode, where the real kernel keeps the limits and the program could raise them.
    pub fn cap_own_limits(&self) -> Result<()> {
        self.apply_limits(Pid::this())?;
        let ContainmentLimits { file_size, memory } = self.limits.caps;
        let caps = [(RLIMIT_FSIZE, file_size), (RLIMIT_DATA, memory), (RLIMIT_CORE, 1)];
        Ok(caps.into_iter().try_for_each(|(resource, cap)| lower_own_hard_limit(resource, cap))?)
    }

    /// Whether the program itself has asked for the limit on the size of files that it is under.
    pub fn has_own_file_size_limit(&self, pid: Pid) -> bool {
        let (limits, cap) = (fs::read_to_string(format!("/proc/{pid}/limits")), self.limits.caps.file_size);
        let real = || limits.ok()?.split("Max file size").nth(1)?.split_whitespace().next()?.parse::<u64>().ok();
        match self.wall_clock {
            Some(_) => real().is_some_and(|limit| limit < cap),
            None => self.limits.reported[RLIMIT_FSIZE as usize][0] <= cap,
        }
    }
}

fn is_self(pid: u64) -> bool {
    pid as u32 == VIRTUAL_PID
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl TracedSyscall<'_> {
    pub(super) fn handle_process_info(&mut self) -> Result<i64> {
        let [first, second, third, ..] = self.arguments;
        Ok(match self.number {
            SYS_getpid | SYS_gettid | SYS_set_tid_address | SYS_getpgrp | SYS_getpgid | SYS_getsid | SYS_setsid => {
                VIRTUAL_PID.into()
            }
            SYS_getpriority => 20,
            SYS_sched_getscheduler => SCHED_OTHER.into(),
            SYS_sched_getaffinity if second < 8 => return fail_with(Errno::EINVAL),
            SYS_sched_getaffinity => self.write_words(third, &[1]).map(|()| 8)?,
            SYS_getcpu => {
                [first, second]
                    .into_iter()
                    .filter(|&place| place != 0)
                    .try_for_each(|place| self.write_bytes(place, &[0; 4]))?;
                0
            }
            SYS_sysinfo => {
                let total = process::total_memory()?;
                self.write_words(first, &[UPTIME, 0, 0, 0, total, total / 2, 0, 0, 0, 0, 1, 0, 0, 1]).map(|()| 0)?
            }
            _ => return self.unknown_syscall(),
        })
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
            self.kernel.apply_limits(self.tracee.pid())?;
        }
        self.write_words_unless_null(old, &before).map(|()| 0)
    }

    /// There is nobody else to signal.
    pub(super) fn handle_kill(&mut self) -> Result<SyscallDisposition> {
        let targets = if matches!(self.number, SYS_tgkill | SYS_rt_tgsigqueueinfo) { 2 } else { 1 };
        let own_group = |pid: u64| self.number == SYS_kill && (pid as u32 == 0 || is_self(pid.wrapping_neg()));
        if !self.arguments[..targets].iter().all(|&pid| is_self(pid) || own_group(pid)) {
            return fail_with(Errno::ESRCH);
        }
        // A tracer is not asked about these two.
        if let signal @ (SIGKILL | SIGSTOP) = self.arguments[targets] as i32 {
            return Ok(SyscallDisposition::Terminates(Termination::from_unhandled_signal(signal, SI_USER)));
        }
        self.arguments[..targets].fill(self.tracee.pid().as_raw() as u64);
        self.execute().map(SyscallDisposition::Signalled)
    }

    pub(super) fn handle_clone(&mut self) -> Result<SyscallDisposition> {
        let flags = match self.number {
            SYS_clone => self.arguments[0],
            SYS_clone3 => self.read_words::<1>(self.arguments[0])?[0],
            _ => 0,
        };
        self.unsupported(if flags as i32 & CLONE_THREAD != 0 { "threads" } else { "child processes" }, Errno::EAGAIN)
    }
}
