//! Waits for a tracee with one blocking `waitpid`, which a periodic timer interrupts for the watchdog.
//!
//! A wait with a timeout takes three system calls, a `SIGCHLD` and a timer of its own, which is a fifth of the cost of
//! a ptrace stop. The timer's signal is blocked except during the wait, so it interrupts no other call.

use super::watchdog::POLL_INTERVAL;
use crate::check_errno;
use crate::process::{self, Pid};
use nix::sys::signal::{SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::gettid;
use std::cell::RefCell;
use std::{io, mem};

/// The timer's signal. It is ignored by default, and faultload has no other use for it.
const TICK: Signal = Signal::SIGURG;

thread_local! {
    /// The timer that sends [`TICK`] to this thread, once it has waited. The inner `None` means that the kernel has
    /// refused one.
    static TIMER: RefCell<Option<Option<Timer>>> = const { RefCell::new(None) };
}

extern "C" fn on_tick(_: i32) {}

fn start_timer() -> nix::Result<Timer> {
    // SAFETY: the handler does nothing.
    unsafe { sigaction(TICK, &SigAction::new(SigHandler::Handler(on_tick), SaFlags::empty(), SigSet::empty())) }?;
    SigSet::from(TICK).thread_block()?;
    let event = SigEvent::new(SigevNotify::SigevThreadId { signal: TICK, thread_id: gettid().as_raw(), si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    timer.set(Expiration::Interval(POLL_INTERVAL.into()), TimerSetTimeFlags::empty())?;
    Ok(timer)
}

/// Forgets the timer of the parent in a process that has just been forked, and so does not have it.
pub(crate) fn forget_inherited_timer() {
    mem::forget(TIMER.take());
}

/// Waits for a tracee to change, and returns its raw status, or `None` if the watchdog's turn comes first.
pub(super) fn wait_until_tick(pid: Pid) -> io::Result<Option<i32>> {
    if TIMER.with_borrow_mut(|timer| timer.get_or_insert_with(|| start_timer().ok()).is_none()) {
        return Ok(process::wait_raw_timeout(pid, POLL_INTERVAL)?.map(|(_, status)| status));
    }
    let mut status = 0;
    SigSet::from(TICK).thread_unblock()?;
    // SAFETY: `status` outlives the call.
    let waited = check_errno(unsafe { libc::waitpid(pid.as_raw(), &mut status, libc::__WALL) });
    SigSet::from(TICK).thread_block()?;
    match waited {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(None),
        waited => waited.map(|_| Some(status)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::{Command, Stdio};

    #[test]
    fn a_wait_ends_at_a_tick_and_when_the_child_does() {
        #[expect(clippy::zombie_processes, reason = "the function under test reaps it")]
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_raw(child.id() as i32);
        assert_eq!(wait_until_tick(pid).unwrap(), None);
        drop(child.stdin.take());
        assert_eq!(std::iter::repeat_with(|| wait_until_tick(pid).unwrap()).flatten().next(), Some(0));
    }
}
