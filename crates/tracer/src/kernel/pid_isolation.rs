//! Keeps a timed run that has no PID namespace from acting on the machine's other processes.

use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext};
use anyhow::Result;
use libc::*;
use linux::process::{self, Pid};
use nix::errno::Errno;
use nix::unistd::getpgid;

/// The system calls that timed mode allows and that act on a process which an argument names.
pub const PID_TARGETING_SYSCALLS: [i64; 7] =
    [SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_prlimit64, SYS_pidfd_send_signal];

/// Whether a process is one of the run's. The worker's child stands in for the init process of a namespace, and all
/// processes below that belong to the run.
fn belongs_to_run(pid: Pid) -> bool {
    process::ancestors(pid).skip(1).any(|ancestor| ancestor == Pid::this())
}

impl SyscallHandlerContext<'_> {
    /// Lets a call through only if the process or group that it names belongs to the run.
    pub(super) fn restrict_target_pid(&mut self) -> Result<SyscallDisposition> {
        let is_own_group = |group: i32| {
            let mut members =
                process::all_pids().filter(|&pid| getpgid(Some(pid)) == Ok(Pid::from_raw(group))).peekable();
            members.peek().is_some() && members.all(belongs_to_run)
        };
        match self.arguments[0] as i32 {
            // Callers of `pidfd_send_signal` fall back on `kill`.
            _ if self.number == SYS_pidfd_send_signal => fail_with(Errno::ENOSYS),
            0 => Ok(SyscallDisposition::PassThrough),
            pid @ 1.. if belongs_to_run(Pid::from_raw(pid)) => Ok(SyscallDisposition::PassThrough),
            // The init process of a namespace ignores signals from inside it.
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
