//! Keeps a timed run that has no namespace from the machine's other processes.

use super::{Answer, Call, refuse};
use anyhow::Result;
use libc::*;
use linux::process::{self, Pid};
use nix::errno::Errno;
use nix::unistd::getpgid;

/// The calls that timed mode lets through, and that act on a process which they name.
pub const AIMED_CALLS: [i64; 7] =
    [SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_prlimit64, SYS_pidfd_send_signal];

/// The worker's own child stands in for the first process of a namespace. All below that are the run's.
fn is_of_the_run(pid: Pid) -> bool {
    process::ancestors(pid).skip(1).any(|ancestor| ancestor == Pid::this())
}

impl Call<'_> {
    pub(super) fn aim_within_the_run(&mut self) -> Result<Answer> {
        let is_own_group = |group: i32| {
            let mut members = process::all().filter(|&pid| getpgid(Some(pid)) == Ok(Pid::from_raw(group))).peekable();
            members.peek().is_some() && members.all(is_of_the_run)
        };
        match self.arguments[0] as i32 {
            // Its callers fall back on `kill`.
            _ if self.number == SYS_pidfd_send_signal => refuse(Errno::ENOSYS),
            0 => Ok(Answer::InPlace),
            pid @ 1.. if is_of_the_run(Pid::from_raw(pid)) => Ok(Answer::InPlace),
            // The first process of a namespace takes no notice of signals from within.
            pid @ 1..
                if self.number == SYS_kill && process::ancestors(Pid::from_raw(pid)).next() == Some(Pid::this()) =>
            {
                Ok(Answer::Returns(0))
            }
            group @ ..=-2 if self.number == SYS_kill && is_own_group(group.wrapping_neg()) => Ok(Answer::InPlace),
            _ => refuse(Errno::ESRCH),
        }
    }
}
