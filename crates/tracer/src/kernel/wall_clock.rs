//! The date in timed mode. It is the same in every run, while the clocks that measure durations are the real ones.

use super::time::{EPOCH, MICROSECOND, SECOND, split_seconds};
use super::{SyscallDisposition, TracedSyscall};
use anyhow::Result;
use libc::*;
use std::time::{Instant, SystemTime};

pub(super) const WALL_CLOCK_IDS: [i32; 4] = [CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_REALTIME_ALARM, CLOCK_TAI];

#[derive(Clone, Copy)]
pub enum VirtualWallClock {
    Frozen,
    /// For a program that needs it to.
    Running {
        since: Instant,
    },
}

impl VirtualWallClock {
    /// In nanoseconds.
    fn now(self) -> u64 {
        EPOCH * SECOND + if let Self::Running { since } = self { since.elapsed().as_nanos() as u64 } else { 0 }
    }
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl TracedSyscall<'_> {
    pub(super) fn handle_with_wall_clock(&mut self, date: VirtualWallClock) -> Result<SyscallDisposition> {
        let [first, second, ..] = self.arguments;
        let (names_date, is_absolute) = (WALL_CLOCK_IDS.contains(&(first as i32)), second as i32 & TIMER_ABSTIME != 0);
        match self.number {
            SYS_clock_gettime if !names_date => Ok(SyscallDisposition::PassThrough),
            SYS_clock_gettime | SYS_gettimeofday | SYS_time => {
                self.write_wall_time(date.now()).map(SyscallDisposition::Returns)
            }
            SYS_futex if second as i32 & FUTEX_CLOCK_REALTIME != 0 => self.translate_deadline::<2>(date, 3),
            SYS_clock_nanosleep if names_date && is_absolute => self.translate_deadline::<2>(date, 2),
            SYS_timer_settime | SYS_timerfd_settime if is_absolute => self.translate_deadline::<4>(date, 2),
            _ => Ok(SyscallDisposition::PassThrough),
        }
    }

    pub(super) fn write_wall_time(&mut self, date: u64) -> Result<i64> {
        let [first, second, ..] = self.arguments;
        match self.number {
            SYS_time => return self.write_words_unless_null(first, &[date / SECOND]).map(|()| (date / SECOND) as i64),
            SYS_gettimeofday => {
                self.write_words_unless_null(first, &split_seconds(date, MICROSECOND))?;
                self.write_words_unless_null(second, &[0])?;
            }
            _ => self.write_words(second, &split_seconds(date, 1))?,
        }
        Ok(0)
    }

    /// Gives the kernel the real time of the deadline that ends the `N` words at an argument.
    fn translate_deadline<const N: usize>(
        &mut self,
        date: VirtualWallClock,
        argument: usize,
    ) -> Result<SyscallDisposition> {
        /// Past the red zone. The kernel has read the copy before a signal handler can run.
        const BELOW_STACK: u64 = 256;
        // A timer's clock is not known here, but only a date can be this late.
        let Some(mut words) =
            self.read_words::<N>(self.arguments[argument]).ok().filter(|words| words[N - 2] > EPOCH / 2)
        else {
            return Ok(SyscallDisposition::PassThrough);
        };
        let wanted = self.read_duration(self.arguments[argument] + 8 * (N as u64 - 2), 1)?;
        let real = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64 + wanted.saturating_sub(date.now());
        words[N - 2..].copy_from_slice(&split_seconds(real, 1));
        self.arguments[argument] = self.tracee.registers.rsp.wrapping_sub(BELOW_STACK);
        self.write_words(self.arguments[argument], &words)?;
        Ok(SyscallDisposition::PassThroughWith(self.arguments))
    }
}
