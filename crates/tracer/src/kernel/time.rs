//! System calls that read clocks, sleep or set an alarm.

use super::syscall::{SyscallDisposition, SyscallHandlerContext, fail_with};
use super::virtual_time::{EPOCH, MAX_TIME, VirtualAlarmTimer, VirtualTime};
use super::{SyscallDelay, VirtualKernel, VirtualWallClock};
use crate::clock_calls::{self, MICROSECOND, SECOND, split_seconds};
use anyhow::Result;
use libc::*;
use linux::process;
use linux::status::ProcStatus;
use linux::tracee::Tracee;
use nix::errno::Errno;

impl VirtualKernel {
    /// Advances virtual time to the alarm if the watchdog has delivered it. The watchdog does so at once when the
    /// program blocks with an alarm set, so this must be called at every stop.
    pub fn sync_alarm(&mut self, tracee: &mut Tracee) {
        if let Some(alarm) = self.time.alarm.filter(|_| tracee.watchdog.wake_signal.is_none()) {
            self.time.advance_to(alarm.due);
            self.rearm(tracee);
        }
    }

    /// Tells the tracee's watchdog whether an alarm is set that can wake the program when it blocks.
    pub fn set_alarm_wakeup(&self, tracee: &mut Tracee) {
        tracee.watchdog.wake_signal = self.time.alarm.map(|_| SIGALRM);
    }

    /// Sends `SIGALRM` if virtual time has reached the alarm, and returns whether it did.
    pub(super) fn fire_alarm_if_due(&mut self, tracee: &mut Tracee) -> Result<bool> {
        let due = self.time.alarm.is_some_and(|alarm| alarm.due <= self.time.now);
        if due {
            process::send_signal(tracee.pid(), SIGALRM)?;
            self.rearm(tracee);
        }
        Ok(due)
    }

    /// Advances virtual time by the delay of a slow system call. Returns whether the alarm went off meanwhile.
    pub fn delay(&mut self, delay: SyscallDelay, tracee: &mut Tracee) -> Result<bool> {
        let before = self.time.now;
        self.time.advance_to(before.saturating_add(delay.length.as_nanos().try_into().unwrap_or(MAX_TIME)));
        self.time.wall_clock_lag += if delay.moves_date { 0 } else { self.time.now - before };
        self.fire_alarm_if_due(tracee)
    }

    /// Schedules the next expiry of an alarm that has gone off, or clears it if it does not repeat.
    fn rearm(&mut self, tracee: &mut Tracee) {
        let repeating = self.time.alarm.filter(|alarm| alarm.interval != 0);
        self.time.alarm = repeating
            .map(|VirtualAlarmTimer { interval, .. }| VirtualAlarmTimer { due: self.time.now + interval, interval });
        self.set_alarm_wakeup(tracee);
    }

    /// Returns the virtual time in nanoseconds. It advances only when the program reads a clock, sleeps or is delayed.
    pub fn virtual_time(&self) -> u64 {
        self.time.now
    }

    /// Whether two runs have the same virtual time and the same alarm.
    pub fn has_same_time_as(&self, other: &Self) -> bool {
        self.time == other.time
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

    /// Advances virtual time for a sleep. If the alarm cuts the sleep short, returns the time that was left.
    pub(super) fn advance_time(&mut self, duration: u64) -> Result<Option<u64>> {
        let end = self.kernel.time.now + duration;
        if let Some(alarm) = self.kernel.time.alarm.filter(|alarm| alarm.due < end) {
            let status = ProcStatus::for_pid(self.tracee.pid())?;
            if !status.has_signal("SigBlk", SIGALRM)? && !status.has_signal("SigIgn", SIGALRM)? {
                self.kernel.time.advance_to(alarm.due);
                return Ok(Some(end - alarm.due));
            }
        }
        self.kernel.time.advance_to(end);
        Ok(None)
    }

    pub(super) fn handle_sleep(&mut self) -> Result<i64> {
        let [clock, flags, request, remainder] = match self.arguments {
            [request, remainder, ..] if self.number == SYS_nanosleep => [0, 0, request, remainder],
            [clock, flags, request, remainder, ..] => [clock, flags, request, remainder],
        };
        let absolute = flags as i32 & TIMER_ABSTIME != 0;
        let wanted = self.read_duration(request, 1)?;
        match self.advance_time(if absolute { self.kernel.time.time_until(clock as i32, wanted) } else { wanted })? {
            Some(left) if !absolute => {
                self.write_words_unless_null(remainder, &split_seconds(left, 1)).and(fail_with(Errno::EINTR))
            }
            Some(_) => fail_with(Errno::EINTR),
            None => Ok(0),
        }
    }

    /// Sets the alarm, or clears it if `delay` is 0. Returns the time that was left of the previous one.
    fn arm_alarm(&mut self, delay: u64, interval: u64) -> u64 {
        let time = &mut self.kernel.time;
        let old = std::mem::replace(
            &mut time.alarm,
            (delay != 0).then_some(VirtualAlarmTimer { due: time.now + delay, interval }),
        );
        let left = old.map_or(0, |old| old.due.saturating_sub(time.now));
        self.kernel.set_alarm_wakeup(self.tracee);
        left
    }

    pub(super) fn handle_alarm(&mut self) -> i64 {
        self.arm_alarm(u64::from(self.arguments[0] as u32) * SECOND, 0).div_ceil(SECOND) as i64
    }

    pub(super) fn handle_setitimer(&mut self) -> Result<SyscallDisposition> {
        let [which, new, old, ..] = self.arguments;
        let interval = self.read_duration(new, MICROSECOND)?;
        let delay = self.read_duration(new.wrapping_add(size_of::<timeval>() as u64), MICROSECOND)?;
        if which as i32 != ITIMER_REAL && delay != 0 {
            return self.unsupported("a timer on processor time", Errno::EINVAL);
        }
        self.write_itimer(old)?;
        if which as i32 == ITIMER_REAL {
            self.arm_alarm(delay, interval);
        }
        Ok(SyscallDisposition::Returns(0))
    }

    /// Writes the interval and the remaining time of the timer that the call names, unless `address` is null.
    pub(super) fn write_itimer(&mut self, address: u64) -> Result<i64> {
        let VirtualTime { now, alarm, .. } = self.kernel.time;
        let alarm = alarm
            .filter(|_| self.arguments[0] as i32 == ITIMER_REAL)
            .unwrap_or(VirtualAlarmTimer { due: 0, interval: 0 });
        let times = [alarm.interval, alarm.due.saturating_sub(now)].map(|time| split_seconds(time, MICROSECOND));
        self.write_words_unless_null(address, times.as_flattened()).map(|()| 0)
    }
}
