//! Who the process is and what it may use. It is alone on a machine with one core.

use super::time::UPTIME;
use super::{Answer, Call, Kernel, refuse};
use crate::run::Ending;
use anyhow::Result;
use libc::*;
use linux::privileges::{cap_limit, set_limit};
use linux::process::{self, Pid};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::fs;

/// The process id that every run is told.
pub const PID: u32 = 4242;
const RESOURCES: usize = 16;

/// Caps that contain a run, in bytes. The program is not told of them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub file_size: u64,
    pub memory: u64,
}

/// The soft and hard limits that the program is told, whatever those of the user's shell.
#[derive(Clone)]
pub(super) struct ResourceLimits {
    told: [[u64; 2]; RESOURCES],
    caps: Limits,
}

impl ResourceLimits {
    pub fn new(caps: Limits) -> Self {
        let mut told = [[RLIM_INFINITY; 2]; RESOURCES];
        told[RLIMIT_STACK as usize][0] = 8 << 20;
        told[RLIMIT_NOFILE as usize] = [1024, 4096];
        told[RLIMIT_CORE as usize][0] = 0;
        Self { told, caps }
    }
}

impl Kernel {
    pub fn apply_limits(&self, pid: Pid) -> Result<()> {
        let ResourceLimits { told, caps } = &self.limits;
        let capped = [
            (RLIMIT_FSIZE, caps.file_size),
            (RLIMIT_DATA, caps.memory),
            (RLIMIT_STACK, caps.memory),
            (RLIMIT_NOFILE, RLIM_INFINITY),
            // Shared and unwritable mappings count here only, and runtimes reserve a great deal of the latter.
            (RLIMIT_AS, RLIM_INFINITY),
        ];
        for (resource, cap) in capped {
            set_limit(pid, resource, told[resource as usize][0].min(cap))?;
        }
        // Unlike 0, this also keeps a dump from being piped to the machine's crash reporter.
        Ok(set_limit(pid, RLIMIT_CORE, 1)?)
    }

    /// For timed mode, where the real kernel keeps the limits and the program could raise them.
    pub fn cap_own_limits(&self) -> Result<()> {
        self.apply_limits(Pid::this())?;
        let Limits { file_size, memory } = self.limits.caps;
        let caps = [(RLIMIT_FSIZE, file_size), (RLIMIT_DATA, memory), (RLIMIT_CORE, 1)];
        Ok(caps.into_iter().try_for_each(|(resource, cap)| cap_limit(resource, cap))?)
    }

    /// Whether the program itself has asked for the limit on the size of files that it is under.
    pub fn limits_own_files(&self, pid: Pid) -> bool {
        let (limits, cap) = (fs::read_to_string(format!("/proc/{pid}/limits")), self.limits.caps.file_size);
        let real = || limits.ok()?.split("Max file size").nth(1)?.split_whitespace().next()?.parse::<u64>().ok();
        match self.date {
            Some(_) => real().is_some_and(|limit| limit < cap),
            None => self.limits.told[RLIMIT_FSIZE as usize][0] <= cap,
        }
    }
}

fn is_self(pid: u64) -> bool {
    pid as u32 == PID
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl Call<'_> {
    pub(super) fn describe_process(&mut self) -> Result<i64> {
        let [first, second, third, ..] = self.arguments;
        Ok(match self.number {
            SYS_getpid | SYS_gettid | SYS_set_tid_address | SYS_getpgrp | SYS_getpgid | SYS_getsid | SYS_setsid => {
                PID.into()
            }
            SYS_getpriority => 20,
            SYS_sched_getscheduler => SCHED_OTHER.into(),
            SYS_sched_getaffinity if second < 8 => return refuse(Errno::EINVAL),
            SYS_sched_getaffinity => self.put_words(third, &[1]).map(|()| 8)?,
            SYS_getcpu => {
                [first, second]
                    .into_iter()
                    .filter(|&place| place != 0)
                    .try_for_each(|place| self.put(place, &[0; 4]))?;
                0
            }
            SYS_sysinfo => {
                let total = process::total_memory()?;
                self.put_words(first, &[UPTIME, 0, 0, 0, total, total / 2, 0, 0, 0, 0, 1, 0, 0, 1]).map(|()| 0)?
            }
            _ => return self.unknown(),
        })
    }

    pub(super) fn resource_limit(&mut self) -> Result<i64> {
        let (resource, new, old) = match (self.number, self.arguments) {
            (SYS_getrlimit, [resource, old, ..]) => (resource, 0, old),
            (SYS_setrlimit, [resource, new, ..]) => (resource, new, 0),
            (_, [pid, resource, new, old, ..]) if pid as u32 == 0 || is_self(pid) => (resource, new, old),
            _ => return refuse(Errno::ESRCH),
        };
        let resource = resource as u32 as usize;
        let Some(&before) = self.kernel.limits.told.get(resource) else { return refuse(Errno::EINVAL) };
        if new != 0 {
            self.kernel.limits.told[resource] = match self.words(new)? {
                [soft, hard] if soft > hard => return refuse(Errno::EINVAL),
                [_, hard] if hard > before[1] => return refuse(Errno::EPERM),
                limit => limit,
            };
            self.kernel.apply_limits(self.tracee.pid())?;
        }
        self.offer_words(old, &before).map(|()| 0)
    }

    /// There is nobody else to signal.
    pub(super) fn kill(&mut self) -> Result<Answer> {
        let targets = if matches!(self.number, SYS_tgkill | SYS_rt_tgsigqueueinfo) { 2 } else { 1 };
        let own_group = |pid: u64| self.number == SYS_kill && (pid as u32 == 0 || is_self(pid.wrapping_neg()));
        if !self.arguments[..targets].iter().all(|&pid| is_self(pid) || own_group(pid)) {
            return refuse(Errno::ESRCH);
        }
        // A tracer is not asked about these two.
        if let signal @ (SIGKILL | SIGSTOP) = self.arguments[targets] as i32 {
            return Ok(Answer::Ends(Ending::by_default_action(signal, SI_USER)));
        }
        self.arguments[..targets].fill(self.tracee.pid().as_raw() as u64);
        self.for_real().map(Answer::Signalled)
    }

    pub(super) fn spawn(&mut self) -> Result<Answer> {
        let flags = match self.number {
            SYS_clone => self.arguments[0],
            SYS_clone3 => self.words::<1>(self.arguments[0])?[0],
            _ => 0,
        };
        self.unsupported(if flags as i32 & CLONE_THREAD != 0 { "threads" } else { "child processes" }, Errno::EAGAIN)
    }
}
