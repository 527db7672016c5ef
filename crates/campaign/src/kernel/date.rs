//! The date in timed mode. It is the same in every run, while the clocks that measure durations are the real ones.

use super::time::{EPOCH, MICROSECOND, SECOND, split};
use super::{Answer, Call};
use anyhow::Result;
use libc::*;
use std::time::{Instant, SystemTime};

pub(super) const CLOCKS: [i32; 4] = [CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_REALTIME_ALARM, CLOCK_TAI];

#[derive(Clone, Copy)]
pub enum Date {
    Still,
    /// For a program that needs it to.
    Moving {
        since: Instant,
    },
}

impl Date {
    /// In nanoseconds.
    fn now(self) -> u64 {
        EPOCH * SECOND + if let Self::Moving { since } = self { since.elapsed().as_nanos() as u64 } else { 0 }
    }
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl Call<'_> {
    pub(super) fn use_date(&mut self, date: Date) -> Result<Answer> {
        let [first, second, ..] = self.arguments;
        let (names_date, is_absolute) = (CLOCKS.contains(&(first as i32)), second as i32 & TIMER_ABSTIME != 0);
        match self.number {
            SYS_clock_gettime if !names_date => Ok(Answer::InPlace),
            SYS_clock_gettime | SYS_gettimeofday | SYS_time => self.tell_date(date.now()).map(Answer::Returns),
            SYS_futex if second as i32 & FUTEX_CLOCK_REALTIME != 0 => self.move_deadline::<2>(date, 3),
            SYS_clock_nanosleep if names_date && is_absolute => self.move_deadline::<2>(date, 2),
            SYS_timer_settime | SYS_timerfd_settime if is_absolute => self.move_deadline::<4>(date, 2),
            _ => Ok(Answer::InPlace),
        }
    }

    pub(super) fn tell_date(&mut self, date: u64) -> Result<i64> {
        let [first, second, ..] = self.arguments;
        match self.number {
            SYS_time => return self.offer_words(first, &[date / SECOND]).map(|()| (date / SECOND) as i64),
            SYS_gettimeofday => {
                self.offer_words(first, &split(date, MICROSECOND))?;
                self.offer_words(second, &[0])?;
            }
            _ => self.put_words(second, &split(date, 1))?,
        }
        Ok(0)
    }

    /// Gives the kernel the real time of the deadline that ends the `N` words at an argument.
    fn move_deadline<const N: usize>(&mut self, date: Date, argument: usize) -> Result<Answer> {
        /// Past the red zone. The kernel has read the copy before a signal handler can run.
        const BELOW_STACK: u64 = 256;
        // A timer's clock is not known here, but only a date can be this late.
        let Some(mut words) = self.words::<N>(self.arguments[argument]).ok().filter(|words| words[N - 2] > EPOCH / 2)
        else {
            return Ok(Answer::InPlace);
        };
        let wanted = self.duration_at(self.arguments[argument] + 8 * (N as u64 - 2), 1)?;
        let real = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64 + wanted.saturating_sub(date.now());
        words[N - 2..].copy_from_slice(&split(real, 1));
        self.arguments[argument] = self.tracee.registers.rsp.wrapping_sub(BELOW_STACK);
        self.put_words(self.arguments[argument], &words)?;
        Ok(Answer::InPlaceWith(self.arguments))
    }
}
