//! Virtual time. It moves when the program asks for it or sleeps, never with the real clock or the instructions.

use super::{Answer, Call, Delay, Kernel, date, refuse};
use anyhow::Result;
use libc::*;
use linux::process;
use linux::status::Status;
use linux::tracee::Tracee;
use nix::errno::Errno;

pub(super) const SECOND: u64 = 1_000_000_000;
pub(super) const MICROSECOND: u64 = 1000;
/// Every run starts at the beginning of 2030, later than any file that it reads was made.
pub(super) const EPOCH: u64 = 1_893_456_000;
pub(super) const UPTIME: u64 = 1000;
const STEP: u64 = 100 * MICROSECOND;
/// Leaves room to add the epoch.
const END_OF_TIME: u64 = 200 * 365 * 86_400 * SECOND;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Time {
    /// Nanoseconds since the start.
    now: u64,
    slept: u64,
    /// How much of that time the date has stood still.
    date_lag: u64,
    alarm: Option<Alarm>,
}

#[derive(Clone, Copy, PartialEq)]
struct Alarm {
    due: u64,
    interval: u64,
}

impl Time {
    pub fn read(&mut self) -> u64 {
        self.now += STEP;
        self.now
    }

    fn skip_to(&mut self, then: u64) {
        let then = then.min(END_OF_TIME).max(self.now);
        self.slept += then - self.now;
        self.now = then;
    }

    /// How long it is until `clock` shows `reading`.
    pub fn until(&self, clock: i32, reading: u64) -> u64 {
        reading.saturating_sub(self.shown_by(clock))
    }

    fn shown_by(&self, clock: i32) -> u64 {
        match clock {
            _ if date::CLOCKS.contains(&clock) => EPOCH * SECOND + self.now - self.date_lag,
            CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID | ..0 => self.now - self.slept,
            _ => UPTIME * SECOND + self.now,
        }
    }
}

/// Seconds, and the rest in `unit`s.
pub(super) fn split(nanoseconds: u64, unit: u64) -> [u64; 2] {
    [nanoseconds / SECOND, nanoseconds % SECOND / unit]
}

impl Kernel {
    /// To be called at every stop. A program that waits with an alarm set is woken by its watch, at once.
    pub fn keep_alarm(&mut self, tracee: &mut Tracee) {
        if let Some(alarm) = self.time.alarm.filter(|_| tracee.watch.wake_with.is_none()) {
            self.time.skip_to(alarm.due);
            self.rearm(tracee);
        }
    }

    /// Lets a fork's new watch know of the alarm.
    pub fn watch_alarm(&self, tracee: &mut Tracee) {
        tracee.watch.wake_with = self.time.alarm.map(|_| SIGALRM);
    }

    pub(super) fn ring_if_due(&mut self, tracee: &mut Tracee) -> Result<bool> {
        let due = self.time.alarm.is_some_and(|alarm| alarm.due <= self.time.now);
        if due {
            process::send_signal(tracee.pid(), SIGALRM)?;
            self.rearm(tracee);
        }
        Ok(due)
    }

    /// Lets the time pass that a slow call has taken. True if the alarm went off meanwhile.
    pub fn delay(&mut self, delay: Delay, tracee: &mut Tracee) -> Result<bool> {
        let before = self.time.now;
        self.time.skip_to(before.saturating_add(delay.length.as_nanos().try_into().unwrap_or(END_OF_TIME)));
        self.time.date_lag += if delay.moves_date { 0 } else { self.time.now - before };
        self.ring_if_due(tracee)
    }

    fn rearm(&mut self, tracee: &mut Tracee) {
        let repeating = self.time.alarm.filter(|alarm| alarm.interval != 0);
        self.time.alarm = repeating.map(|Alarm { interval, .. }| Alarm { due: self.time.now + interval, interval });
        self.watch_alarm(tracee);
    }

    pub fn shows_same_time_as(&self, other: &Self) -> bool {
        self.time == other.time
    }
}

impl Call<'_> {
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub(super) fn tell_time(&mut self) -> Result<i64> {
        const TICK: u64 = SECOND / 100;
        let [first, second, ..] = self.arguments;
        let now = self.kernel.time.read();
        let [date, busy] = [CLOCK_REALTIME, CLOCK_PROCESS_CPUTIME_ID].map(|clock| self.kernel.time.shown_by(clock));
        match self.number {
            SYS_clock_gettime | SYS_clock_getres if first as i32 > CLOCK_TAI => return refuse(Errno::EINVAL),
            SYS_clock_getres => self.offer_words(second, &[0, 1])?,
            SYS_clock_gettime => self.put_words(second, &split(self.kernel.time.shown_by(first as i32), 1))?,
            SYS_gettimeofday | SYS_time => return self.tell_date(date),
            SYS_times => return self.offer_words(first, &[busy / TICK, 0, 0, 0]).map(|()| (now / TICK) as i64),
            _ => {
                let mut usage = [0; size_of::<rusage>() / 8];
                usage[..2].copy_from_slice(&split(if first as i32 == RUSAGE_CHILDREN { 0 } else { busy }, MICROSECOND));
                self.put_words(second, &usage)?;
            }
        }
        Ok(0)
    }

    /// A `timespec` (unit 1) or a `timeval` (unit 1000), in nanoseconds.
    pub(super) fn duration_at(&self, address: u64, unit: u64) -> Result<u64> {
        match self.words(address)? {
            [seconds, rest] if seconds as i64 >= 0 && rest < SECOND / unit => {
                Ok(seconds.min(END_OF_TIME / SECOND + EPOCH) * SECOND + rest * unit)
            }
            _ => refuse(Errno::EINVAL),
        }
    }

    /// Lets time pass. Returns how much is left, if the alarm cuts it short.
    pub(super) fn pass(&mut self, duration: u64) -> Result<Option<u64>> {
        let end = self.kernel.time.now + duration;
        if let Some(alarm) = self.kernel.time.alarm.filter(|alarm| alarm.due < end) {
            let status = Status::of(self.tracee.pid())?;
            if !status.has_signal("SigBlk", SIGALRM)? && !status.has_signal("SigIgn", SIGALRM)? {
                self.kernel.time.skip_to(alarm.due);
                return Ok(Some(end - alarm.due));
            }
        }
        self.kernel.time.skip_to(end);
        Ok(None)
    }

    pub(super) fn sleep(&mut self) -> Result<i64> {
        let [clock, flags, request, remainder] = match self.arguments {
            [request, remainder, ..] if self.number == SYS_nanosleep => [0, 0, request, remainder],
            [clock, flags, request, remainder, ..] => [clock, flags, request, remainder],
        };
        let (absolute, wanted) = (flags as i32 & TIMER_ABSTIME != 0, self.duration_at(request, 1)?);
        match self.pass(if absolute { self.kernel.time.until(clock as i32, wanted) } else { wanted })? {
            Some(left) if !absolute => self.offer_words(remainder, &split(left, 1)).and(refuse(Errno::EINTR)),
            Some(_) => refuse(Errno::EINTR),
            None => Ok(0),
        }
    }

    /// Returns what was left of the old alarm.
    fn arm(&mut self, delay: u64, interval: u64) -> u64 {
        let time = &mut self.kernel.time;
        let old = std::mem::replace(&mut time.alarm, (delay != 0).then_some(Alarm { due: time.now + delay, interval }));
        let left = old.map_or(0, |old| old.due.saturating_sub(time.now));
        self.kernel.watch_alarm(self.tracee);
        left
    }

    pub(super) fn set_alarm(&mut self) -> i64 {
        self.arm(u64::from(self.arguments[0] as u32) * SECOND, 0).div_ceil(SECOND) as i64
    }

    pub(super) fn set_timer(&mut self) -> Result<Answer> {
        let [which, new, old, ..] = self.arguments;
        let (interval, delay) =
            (self.duration_at(new, MICROSECOND)?, self.duration_at(new.wrapping_add(16), MICROSECOND)?);
        if which as i32 != ITIMER_REAL && delay != 0 {
            return self.unsupported("a timer on processor time", Errno::EINVAL);
        }
        self.tell_timer(old)?;
        if which as i32 == ITIMER_REAL {
            self.arm(delay, interval);
        }
        Ok(Answer::Returns(0))
    }

    pub(super) fn tell_timer(&mut self, address: u64) -> Result<i64> {
        let Time { now, alarm, .. } = self.kernel.time;
        let alarm = alarm.filter(|_| self.arguments[0] as i32 == ITIMER_REAL).unwrap_or(Alarm { due: 0, interval: 0 });
        let times = [alarm.interval, alarm.due.saturating_sub(now)].map(|time| split(time, MICROSECOND));
        self.offer_words(address, times.as_flattened()).map(|()| 0)
    }
}
