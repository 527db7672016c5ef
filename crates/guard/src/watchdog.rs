//! A timer that reports an error unless it is reset in time.

use crate::handling::detected;
use crate::{signals, system};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// A watchdog timer, which reports an error unless it is reset in time. It uses the process's `SIGALRM` and real-time
/// interval timer, and needs no thread. Dropping it stops it.
pub struct Watchdog(Duration);

extern "C" fn handle_watchdog_timeout(_: i32) {
    system::preserving_errno(|| detected("watchdog", "it was not reset in time"));
}

/// Starts or resets the timer. A timeout of zero stops it.
pub(crate) fn arm(timeout: Duration) -> io::Result<()> {
    signals::set_alarm_handler(handle_watchdog_timeout).and_then(|()| system::set_alarm(timeout))
}

impl Watchdog {
    /// Starts the watchdog. Fails if the process already has one.
    pub fn start(timeout: Duration) -> io::Result<Self> {
        if IS_IN_USE.swap(true, Relaxed) {
            return Err(io::Error::other("a process has one watchdog at a time; drop the other first"));
        }
        let watchdog = Self(timeout.max(Duration::from_micros(1)));
        arm(watchdog.0).map(|()| watchdog)
    }

    /// Restarts the timeout.
    pub fn reset(&self) {
        // This cannot fail, since `start` has set the same timeout.
        let _ = system::set_alarm(self.0);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Cancelling the timer cannot fail.
        let _ = system::set_alarm(Duration::ZERO);
        IS_IN_USE.store(false, Relaxed);
    }
}
