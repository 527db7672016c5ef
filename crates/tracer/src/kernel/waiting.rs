//! System calls that wait with a timeout, in exact mode. No other process can end such a wait, so the call is made with
//! a timeout of zero, and virtual time advances if nothing was ready.

use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext};
use crate::clock_calls::{MICROSECOND, SECOND, futex_clock};
use anyhow::Result;
use libc::*;
use linux::tracee::SCRATCH;
use nix::errno::Errno;

/// The form in which a system call takes its timeout.
enum SyscallTimeoutFormat {
    Milliseconds,
    /// A pointer to seconds and a fraction, whose unit is this many nanoseconds.
    SecondsAndFraction(u64),
    /// A pointer to a `timespec` with an absolute time on the clock with this id.
    Deadline(i32),
}

impl SyscallHandlerContext<'_> {
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub(super) fn handle_wait(&mut self) -> Result<SyscallDisposition> {
        let operation = self.arguments[1] as i32;
        let (index, format, nothing_ready) = match self.number {
            SYS_poll => (2, SyscallTimeoutFormat::Milliseconds, 0),
            SYS_epoll_wait | SYS_epoll_pwait => (3, SyscallTimeoutFormat::Milliseconds, 0),
            SYS_ppoll => (2, SyscallTimeoutFormat::SecondsAndFraction(1), 0),
            SYS_epoll_pwait2 => (3, SyscallTimeoutFormat::SecondsAndFraction(1), 0),
            SYS_pselect6 => (4, SyscallTimeoutFormat::SecondsAndFraction(1), 0),
            SYS_select => (4, SyscallTimeoutFormat::SecondsAndFraction(MICROSECOND), 0),
            SYS_rt_sigtimedwait => (2, SyscallTimeoutFormat::SecondsAndFraction(1), -EAGAIN),
            _ => match operation & FUTEX_CMD_MASK {
                FUTEX_WAIT => (3, SyscallTimeoutFormat::SecondsAndFraction(1), -ETIMEDOUT),
                FUTEX_WAIT_BITSET => (3, SyscallTimeoutFormat::Deadline(futex_clock(operation)), -ETIMEDOUT),
                FUTEX_WAKE_BITSET | FUTEX_WAKE_OP | FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
                    return self.execute().map(SyscallDisposition::Returns);
                }
                _ => return fail_with(Errno::ENOSYS),
            },
        };
        let given = self.arguments[index];
        let (duration, zero_timeout) = match format {
            SyscallTimeoutFormat::Milliseconds if (given as i32) < 0 => return Ok(SyscallDisposition::PassThrough),
            SyscallTimeoutFormat::Milliseconds => (u64::from(given as u32) * (SECOND / 1000), 0),
            _ if given == 0 => return Ok(SyscallDisposition::PassThrough),
            SyscallTimeoutFormat::SecondsAndFraction(unit) => (self.read_duration(given, unit)?, SCRATCH),
            SyscallTimeoutFormat::Deadline(clock) => {
                (self.kernel.time.time_until(clock, self.read_duration(given, 1)?), SCRATCH)
            }
        };
        self.write_words(SCRATCH, &[0, 0])?;
        self.arguments[index] = zero_timeout;
        // The wait's own signal mask would let a pending signal interrupt the tracer's injected call.
        if matches!(self.number, SYS_ppoll | SYS_pselect6 | SYS_epoll_pwait | SYS_epoll_pwait2) {
            self.arguments[index + 1] = 0;
        }
        let result = self.execute()?;
        if result == i64::from(nothing_ready) && self.advance_time(duration)?.is_some() {
            return fail_with(Errno::EINTR);
        }
        Ok(SyscallDisposition::Returns(result))
    }
}
