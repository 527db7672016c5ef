//! Keeps a timed run that has no namespace from the machine's other processes.

use super::syscall::fail_with;
use super::{SyscallDisposition, TracedSyscall};
use anyhow::Result;
use libc::*;
use linux::process::{self, Pid};
use nix::errno::Errno;
use nix::unistd::getpgid;

/// The calls that timed mode lets through, and that act on a process which they name.
pub const PID_TARGETING_SYSCALLS: [i64; 7] =
    [SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_prlimit64, SYS_pidfd_send_signal];

/// The worker's own child stands in for the first process of a namespace. All below that are the run's.
fn belongs_to_run(pid: Pid) -> bool {
    process::ancestors(pid).skip(1).any(|ancestor| ancestor == Pid::this())
}

impl TracedSyscall<'_> {
    pub(super) fn restrict_target_pid(&mut self) -> Result<SyscallDisposition> {
        let is_own_group = |group: i32| {
            let mut members =
                process::all_pids().filter(|&pid| getpgid(Some(pid)) == Ok(Pid::from_raw(group))).peekable();
            members.peek().is_some() && members.all(belongs_to_run)
        };
        match self.arguments[0] as i32 {
            // Its callers fall back on `kill`.
            _ if self.number == SYS_pidfd_send_signal => fail_with(Errno::ENOSYS),
            0 => Ok(SyscallDisposition::PassThrough),
            pid @ 1.. if belongs_to_run(Pid::from_raw(pid)) => Ok(SyscallDisposition::PassThrough),
            // The first process of a namespace takes no notice of signals from within.
            pid @ 1..
                if self.number == SYS_kill && process::ancestors(Pid::from_raw(pid)).next() == Some(Pid::this()) =>
            {
                Ok(SyscallDisposition::Returns(0))
            }
            group @ ..=-2 if self.number == SYS_kill && is_own_group(group.wrapping_neg()) => {
                Ok(SyscallDisposition::PassThrough)
            }
            _ => fail_with(Errno::ESRCH),
        }
    }
}
