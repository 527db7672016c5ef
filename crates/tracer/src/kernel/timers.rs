//! System calls that set alarms, POSIX timers and timer descriptors, in exact mode.

use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext, VirtualKernel};
use crate::clock_calls::{MICROSECOND, SECOND, split_seconds};
use anyhow::Result;
use libc::*;
use linux::status::ProcStatus;
use linux::tracee::{SCRATCH, SignalInfo};
use linux::{descriptors, process};
use nix::errno::Errno;
use scheduler::{ExpiredTimerDescriptor, TimerNotification, VirtualTimer, VirtualTimerId};

/// The most POSIX timers that a process may have.
const MAX_POSIX_TIMERS: i32 = 1024;
const PROCESSOR_TIMER: &str = "a timer on processor time";

impl VirtualKernel {
    /// Sends the signals of the timers that have expired, and makes their descriptors readable.
    pub(crate) fn fire_timers(&mut self) -> Result<()> {
        for ExpiredTimerDescriptor { process, descriptor, expirations } in self.tasks.fire_timers(self.time.now) {
            let pid = self.real_pids[&process];
            let info = ProcStatus::read(&format!("/proc/{pid}/fdinfo/{descriptor}"));
            match info.and_then(|info| info.number("ticks", 10)) {
                Ok(unread) => {
                    let timer = process::duplicate_descriptor(pid, descriptor)?;
                    descriptors::set_timer_expirations(timer, unread + expirations)?;
                    self.tasks.record_progress();
                }
                // The process has closed the descriptor.
                Err(_) => {
                    let timers = self.tasks.process_mut(process).map(|process| &mut process.timers);
                    timers.and_then(|timers| timers.remove(&VirtualTimerId::Descriptor(descriptor)));
                }
            }
        }
        Ok(())
    }
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    fn timer(&mut self, id: VirtualTimerId) -> Result<&mut VirtualTimer> {
        let timers = &mut self.kernel.tasks.current_process_mut().timers;
        if id == VirtualTimerId::Alarm {
            let signal = TimerNotification::Process(SignalInfo::new(SIGALRM, SI_KERNEL, [0; 2]));
            return Ok(timers.entry(id).or_insert(VirtualTimer::new(CLOCK_MONOTONIC, signal)));
        }
        timers.get_mut(&id).map_or_else(|| fail_with(Errno::EINVAL), Ok)
    }

    /// Returns a timer's interval, and the time that is left until it expires.
    fn timer_setting(&mut self, id: VirtualTimerId) -> Result<[u64; 2]> {
        let VirtualTimer { due, interval, .. } = *self.timer(id)?;
        Ok([interval, due.map_or(0, |due| due.saturating_sub(self.kernel.time.now))])
    }

    /// Writes a timer's setting as an `itimerspec` (`unit` 1) or an `itimerval` (`unit` 1000), unless `address` is null.
    fn write_timer_setting(&mut self, id: VirtualTimerId, address: u64, unit: u64) -> Result<i64> {
        let times = self.timer_setting(id)?.map(|time| split_seconds(time, unit));
        self.write_words_unless_null(address, times.as_flattened()).map(|()| 0)
    }

    /// Reads an interval and a first expiry in the form that [`Self::write_timer_setting`] writes.
    fn read_timer_setting(&self, address: u64, unit: u64) -> Result<[u64; 2]> {
        Ok([self.read_duration(address, unit)?, self.read_duration(address.wrapping_add(16), unit)?])
    }

    /// Arms a timer, or disarms it if its `expiry` is 0.
    fn set_timer(&mut self, id: VirtualTimerId, [interval, expiry]: [u64; 2], is_absolute: bool) -> Result<()> {
        if expiry != 0 {
            // The timer may have to end a call that blocks.
            self.kernel.start_scheduling(self.tracee)?;
        }
        let clock = self.timer(id)?.clock;
        let time = &self.kernel.time;
        let due = (expiry != 0).then(|| time.now + if is_absolute { time.time_until(clock, expiry) } else { expiry });
        let timer = self.timer(id)?;
        (timer.due, timer.interval) = (due, due.map_or(0, |_| interval));
        Ok(())
    }

    pub(super) fn handle_timer(&mut self) -> Result<SyscallDisposition> {
        let [first, second, third, fourth, ..] = self.arguments;
        let id = match self.number {
            SYS_alarm | SYS_getitimer | SYS_setitimer => VirtualTimerId::Alarm,
            SYS_timerfd_settime | SYS_timerfd_gettime => VirtualTimerId::Descriptor(first as i32),
            _ => VirtualTimerId::Posix(first as i32),
        };
        Ok(SyscallDisposition::Returns(match self.number {
            SYS_alarm => {
                let [_, left] = self.timer_setting(id)?;
                self.set_timer(id, [0, u64::from(first as u32) * SECOND], false)?;
                left.div_ceil(SECOND) as i64
            }
            SYS_getitimer | SYS_setitimer if first as u32 > ITIMER_PROF as u32 => return fail_with(Errno::EINVAL),
            SYS_getitimer if first as i32 != ITIMER_REAL => self.write_words(second, &[0; 4]).map(|()| 0)?,
            SYS_getitimer => self.write_timer_setting(id, second, MICROSECOND)?,
            SYS_setitimer => match self.read_timer_setting(second, MICROSECOND)? {
                setting if first as i32 == ITIMER_REAL => {
                    self.write_timer_setting(id, third, MICROSECOND)?;
                    self.set_timer(id, setting, false).map(|()| 0)?
                }
                [_, 0] => self.write_words_unless_null(third, &[0; 4]).map(|()| 0)?,
                _ => return self.unsupported(PROCESSOR_TIMER, Errno::EINVAL),
            },
            SYS_timer_create if matches!(first as i32, CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID | ..0) => {
                return self.unsupported(PROCESSOR_TIMER, Errno::EAGAIN);
            }
            SYS_timer_create => self.create_posix_timer()?,
            SYS_timerfd_create => return self.create_timer_descriptor(),
            SYS_timer_settime | SYS_timerfd_settime => {
                let setting = self.read_timer_setting(third, 1)?;
                if self.number == SYS_timerfd_settime {
                    // This checks the descriptor, and discards the expirations that have not been read.
                    self.write_words(SCRATCH, &[0; 4])?;
                    self.remote_syscall(SYS_timerfd_settime, &[first, 0, SCRATCH, 0])?;
                }
                self.write_timer_setting(id, fourth, 1)?;
                self.set_timer(id, setting, second as i32 & TIMER_ABSTIME != 0).map(|()| 0)?
            }
            SYS_timer_gettime | SYS_timerfd_gettime => self.write_timer_setting(id, second, 1)?,
            SYS_timer_getoverrun => self.timer(id).map(|_| 0)?,
            _ => match self.kernel.tasks.current_process_mut().timers.remove(&id) {
                Some(_) => 0,
                None => return fail_with(Errno::EINVAL),
            },
        }))
    }

    fn create_posix_timer(&mut self) -> Result<i64> {
        let [clock, event, id_address, ..] = self.arguments;
        let timers = &self.kernel.tasks.current_process().timers;
        let is_free = |&number: &i32| !timers.contains_key(&VirtualTimerId::Posix(number));
        let Some(number) = (0..MAX_POSIX_TIMERS).find(is_free) else { return fail_with(Errno::EAGAIN) };
        // A `sigevent` has a value, then a signal and the kind of notification, and then a thread.
        let [value, signal_and_kind, thread] = match event {
            0 => [number as u64, SIGALRM as u64, 0],
            _ => self.read_words(event)?,
        };
        let info = SignalInfo::new(signal_and_kind as i32, SI_TIMER, [number as u64, value]);
        let notification = match ((signal_and_kind >> 32) as i32, info.signal()) {
            (SIGEV_NONE, _) => TimerNotification::None,
            (SIGEV_SIGNAL | SIGEV_THREAD, 1..=64) => TimerNotification::Process(info),
            (SIGEV_THREAD_ID, 1..=64) => TimerNotification::Thread(thread as u32, info),
            _ => return fail_with(Errno::EINVAL),
        };
        self.write_bytes(id_address, &number.to_ne_bytes())?;
        let timer = VirtualTimer::new(clock as i32, notification);
        self.kernel.tasks.current_process_mut().timers.insert(VirtualTimerId::Posix(number), timer);
        Ok(0)
    }

    /// Creates a real `timerfd` that is never armed. The tracer sets its count when the virtual timer expires.
    fn create_timer_descriptor(&mut self) -> Result<SyscallDisposition> {
        if descriptors::set_timer_expirations(descriptors::new_timer()?, 1).is_err() {
            return self.unsupported("a timer descriptor, which this kernel cannot set", Errno::EAGAIN);
        }
        let descriptor = self.remote_syscall(self.number, &{ self.arguments })?;
        let timer = VirtualTimer::new(self.arguments[0] as i32, TimerNotification::None);
        self.kernel.tasks.current_process_mut().timers.insert(VirtualTimerId::Descriptor(descriptor as i32), timer);
        Ok(SyscallDisposition::Returns(descriptor))
    }
}
