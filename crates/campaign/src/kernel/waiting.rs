//! Waits with a time limit. No other process can end one, so what is not ready now never will be.

use super::time::SECOND;
use super::{Answer, Call, refuse};
use anyhow::Result;
use libc::*;
use linux::tracee::SCRATCH;
use nix::errno::Errno;

enum Limit {
    Milliseconds,
    /// Seconds, and the rest in this many nanoseconds.
    Pair(u64),
    /// A `timespec` that this clock is to reach.
    Deadline(i32),
}

impl Call<'_> {
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub(super) fn wait(&mut self) -> Result<Answer> {
        let operation = self.arguments[1] as i32;
        let (index, limit, nothing_ready) = match self.number {
            SYS_poll => (2, Limit::Milliseconds, 0),
            SYS_epoll_wait | SYS_epoll_pwait => (3, Limit::Milliseconds, 0),
            SYS_ppoll => (2, Limit::Pair(1), 0),
            SYS_epoll_pwait2 => (3, Limit::Pair(1), 0),
            SYS_pselect6 => (4, Limit::Pair(1), 0),
            SYS_select => (4, Limit::Pair(1000), 0),
            SYS_rt_sigtimedwait => (2, Limit::Pair(1), -EAGAIN),
            _ => match operation & FUTEX_CMD_MASK {
                FUTEX_WAIT => (3, Limit::Pair(1), -ETIMEDOUT),
                FUTEX_WAIT_BITSET if operation & FUTEX_CLOCK_REALTIME != 0 => {
                    (3, Limit::Deadline(CLOCK_REALTIME), -ETIMEDOUT)
                }
                FUTEX_WAIT_BITSET => (3, Limit::Deadline(CLOCK_MONOTONIC), -ETIMEDOUT),
                FUTEX_WAKE_BITSET | FUTEX_WAKE_OP | FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
                    return self.for_real().map(Answer::Returns);
                }
                _ => return refuse(Errno::ENOSYS),
            },
        };
        let given = self.arguments[index];
        let (duration, no_time) = match limit {
            Limit::Milliseconds if (given as i32) < 0 => return Ok(Answer::InPlace),
            Limit::Milliseconds => (u64::from(given as u32) * (SECOND / 1000), 0),
            _ if given == 0 => return Ok(Answer::InPlace),
            Limit::Pair(unit) => (self.duration_at(given, unit)?, SCRATCH),
            Limit::Deadline(clock) => (self.kernel.time.until(clock, self.duration_at(given, 1)?), SCRATCH),
        };
        self.put_words(SCRATCH, &[0, 0])?;
        self.arguments[index] = no_time;
        // A signal mask for the wait would let a pending signal into the tracer's own call.
        if matches!(self.number, SYS_ppoll | SYS_pselect6 | SYS_epoll_pwait | SYS_epoll_pwait2) {
            self.arguments[index + 1] = 0;
        }
        let result = self.for_real()?;
        if result == i64::from(nothing_ready) && self.pass(duration)?.is_some() {
            return refuse(Errno::EINTR);
        }
        Ok(Answer::Returns(result))
    }
}
