//! Alarms, POSIX timers and timer descriptors, which expire in virtual time.

use crate::{TaskId, VirtualTaskTable};
use linux::tracee::SignalInfo;

/// The name of a timer within its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VirtualTimerId {
    /// The timer of `alarm` and `ITIMER_REAL`.
    Alarm,
    /// The timer that `timer_create` gave this number.
    Posix(i32),
    /// The `timerfd` with this descriptor.
    Descriptor(i32),
}

/// The signal that a timer sends when it expires.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimerNotification {
    None,
    Process(SignalInfo),
    Thread(TaskId, SignalInfo),
}

/// A timer of a process. Its times are in nanoseconds of virtual time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VirtualTimer {
    /// The time of the next expiry, or `None` if the timer is not armed.
    pub due: Option<u64>,
    /// The time between two expiries, or 0 if the timer does not repeat.
    pub interval: u64,
    /// The `CLOCK_*` id on which absolute times are given.
    pub clock: i32,
    pub notification: TimerNotification,
}

/// A `timerfd` that has expired, which the tracer has to make readable.
#[derive(Debug, PartialEq)]
pub struct ExpiredTimerDescriptor {
    pub process: TaskId,
    pub descriptor: i32,
    pub expirations: u64,
}

impl VirtualTimer {
    pub fn new(clock: i32, notification: TimerNotification) -> Self {
        Self { due: None, interval: 0, clock, notification }
    }

    /// Returns how often the timer has expired by `now`, and moves it past that.
    fn take_expirations(&mut self, now: u64) -> u64 {
        let Some(due) = self.due.filter(|&due| due <= now) else { return 0 };
        let expirations = 1 + (now - due).checked_div(self.interval).unwrap_or(0);
        self.due = (self.interval != 0).then(|| due.saturating_add(expirations.saturating_mul(self.interval)));
        expirations
    }
}

impl VirtualTaskTable {
    /// The time at which the next timer expires.
    pub fn next_timer(&self) -> Option<u64> {
        self.processes().flat_map(|process| process.timers.values()).filter_map(|timer| timer.due).min()
    }

    /// Sends the signals of the timers that have expired by `now`, and returns those that are descriptors.
    pub fn fire_timers(&mut self, now: u64) -> Vec<ExpiredTimerDescriptor> {
        let mut descriptors = Vec::new();
        let mut notifications = Vec::new();
        for (&process, timers) in self.processes.iter_mut().map(|(id, process)| (id, &mut process.timers)) {
            for (&id, timer) in timers {
                match (timer.take_expirations(now), id) {
                    (0, _) => {}
                    (expirations, VirtualTimerId::Descriptor(descriptor)) => {
                        descriptors.push(ExpiredTimerDescriptor { process, descriptor, expirations })
                    }
                    _ => notifications.push((process, timer.notification)),
                }
            }
        }
        for (process, notification) in notifications {
            match notification {
                TimerNotification::None => {}
                TimerNotification::Process(info) => self.signal_process(process, info),
                TimerNotification::Thread(thread, info) => self.signal_thread(thread, info),
            }
        }
        descriptors
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_timer_expires_equally_often_however_time_advances(
            first in 0u64..50,
            interval in 0u64..20,
            steps in prop::collection::vec(0u64..40, 1..20),
        ) {
            let mut timer = VirtualTimer { due: Some(first), interval, ..VirtualTimer::new(0, TimerNotification::None) };
            let (mut now, mut total) = (0, 0);
            for step in steps {
                now += step;
                total += timer.take_expirations(now);
            }
            let is_expiry = |time: &u64| *time == first || (interval != 0 && (time - first).is_multiple_of(interval));
            prop_assert_eq!(total, (first..=now).filter(is_expiry).count() as u64);
        }
    }
}
