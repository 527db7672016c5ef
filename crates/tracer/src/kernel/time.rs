//! System calls that read clocks or sleep.

use super::blocking::{SyscallWait, SyscallWaitOutcome};
use super::syscall::{SyscallDisposition, SyscallHandlerContext, fail_with};
use super::virtual_time::{EPOCH, MAX_TIME};
use super::{SyscallDelay, VirtualKernel, VirtualWallClock};
use crate::clock_calls::{self, MICROSECOND, SECOND, split_seconds};
use anyhow::Result;
use libc::*;
use nix::errno::Errno;
use scheduler::WakeCondition;

impl VirtualKernel {
    /// Advances virtual time by the delay of a slow system call.
    pub fn delay(&mut self, delay: SyscallDelay) -> Result<()> {
        let before = self.time.now;
        self.time.advance_to(before.saturating_add(delay.length.as_nanos().try_into().unwrap_or(MAX_TIME)));
        self.time.wall_clock_lag += if delay.moves_date { 0 } else { self.time.now - before };
        self.fire_timers()
    }

    /// Returns the virtual time in nanoseconds.
    pub fn virtual_time(&self) -> u64 {
        self.time.now
    }

    /// Returns the nanoseconds that the monotonic clock shows, and those by which a reading advances it.
    pub(crate) fn monotonic_clock(&self) -> (u64, u64) {
        (self.time.clock_value(CLOCK_MONOTONIC), self.time.time_per_read())
    }

    /// Advances virtual time to a deadline, because no thread can run before it. Returns false if time ends first.
    pub(crate) fn idle_until(&mut self, deadline: u64) -> bool {
        self.time.advance_to(deadline);
        self.time.now >= deadline
    }

    /// Advances virtual time by the nanoseconds for which a thread has kept the processor busy.
    pub(crate) fn charge_time(&mut self, nanoseconds: u64) {
        self.time.now += nanoseconds;
    }

    /// Whether two runs have the same virtual time, and the same threads, processes, timers and schedule.
    pub(crate) fn has_same_time_and_tasks_as(&self, other: &Self) -> bool {
        self.time == other.time && self.tasks == other.tasks
    }
}

impl SyscallHandlerContext<'_> {
    /// Answers a call that reads a clock or the CPU time, in exact mode.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub(super) fn handle_get_time(&mut self) -> Result<i64> {
        const TICK: u64 = SECOND / 100;
        let [first, second, ..] = self.arguments;
        let now = self.kernel.time.read();
        if matches!(self.number, SYS_clock_gettime | SYS_clock_getres) && first as i32 > CLOCK_TAI {
            return fail_with(Errno::EINVAL);
        }
        if let Some(result) =
            clock_calls::answer_clock_read(self.tracee, self.number, self.arguments, &self.kernel.time)
        {
            return Ok(result);
        }
        let cpu_time = self.kernel.time.clock_value(CLOCK_PROCESS_CPUTIME_ID);
        match self.number {
            SYS_clock_getres => self.write_words_unless_null(second, &[0, 1]).map(|()| 0),
            SYS_times => self.write_words_unless_null(first, &[cpu_time / TICK, 0, 0, 0]).map(|()| (now / TICK) as i64),
            _ => {
                let user_time = if first as i32 == RUSAGE_CHILDREN { 0 } else { cpu_time };
                let mut usage = [0; size_of::<rusage>() / 8];
                usage[..2].copy_from_slice(&split_seconds(user_time, MICROSECOND));
                self.write_words(second, &usage).map(|()| 0)
            }
        }
    }

    /// Answers a call that reads the date or waits for a date, in timed mode. Any other call goes to the real kernel.
    pub(super) fn handle_with_wall_clock(&mut self, wall_clock: VirtualWallClock) -> Result<SyscallDisposition> {
        if let Some(result) = clock_calls::answer_clock_read(self.tracee, self.number, self.arguments, &wall_clock) {
            return Ok(SyscallDisposition::Returns(result));
        }
        let translated = clock_calls::translate_deadline(self.tracee, self.number, self.arguments, &wall_clock)
            .or_else(fail_with)?;
        Ok(translated.map_or(SyscallDisposition::PassThrough, SyscallDisposition::PassThroughWith))
    }

    /// Reads a `timespec` (`unit` 1) or a `timeval` (`unit` 1000) from the tracee, in nanoseconds.
    pub(super) fn read_duration(&self, address: u64, unit: u64) -> Result<u64> {
        match self.read_words(address)? {
            [seconds, rest] if seconds as i64 >= 0 && rest < SECOND / unit => {
                Ok(seconds.min(MAX_TIME / SECOND + EPOCH) * SECOND + rest * unit)
            }
            _ => fail_with(Errno::EINVAL),
        }
    }

    /// Reads a timeout like [`read_duration`](Self::read_duration). A null pointer means that there is none.
    pub(super) fn read_timeout(&self, address: u64, unit: u64) -> Result<Option<u64>> {
        (address != 0).then(|| self.read_duration(address, unit)).transpose()
    }

    pub(super) fn handle_sleep(&mut self) -> Result<SyscallDisposition> {
        let [clock, flags, request, remainder] = match self.arguments {
            [request, remainder, ..] if self.number == SYS_nanosleep => [0, 0, request, remainder],
            [clock, flags, request, remainder, ..] => [clock, flags, request, remainder],
        };
        let absolute = flags as i32 & TIMER_ABSTIME != 0;
        let deadline = self.deadline(|call| {
            let wanted = call.read_duration(request, 1)?;
            Ok(Some(if absolute { call.kernel.time.time_until(clock as i32, wanted) } else { wanted }))
        })?;
        Ok(match self.wait(SyscallWait::new(WakeCondition::Nothing, deadline))? {
            // Programs sleep for no time in order to let others run.
            SyscallWaitOutcome::TimedOut if self.earlier_attempt.is_none() => SyscallDisposition::Yields,
            outcome @ SyscallWaitOutcome::Interrupted { restarts: false } if !absolute => {
                let left = deadline.unwrap_or(0).saturating_sub(self.kernel.time.now);
                self.write_words_unless_null(remainder, &split_seconds(left, 1))?;
                outcome.disposition(0)
            }
            outcome => outcome.disposition(0),
        })
    }
}
