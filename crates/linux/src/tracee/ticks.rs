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

/// A timer that sends [`TICK`] to one thread.
struct ThreadTicks {
    thread: Pid,
    /// The timer, or `None` if the kernel has refused it.
    timer: Option<Timer>,
}

thread_local! {
    static TICKS: RefCell<Option<ThreadTicks>> = const { RefCell::new(None) };
}

extern "C" fn on_tick(_: i32) {}

fn start_timer(thread: Pid) -> nix::Result<Timer> {
    // SAFETY: the handler does nothing.
    unsafe { sigaction(TICK, &SigAction::new(SigHandler::Handler(on_tick), SaFlags::empty(), SigSet::empty())) }?;
    SigSet::from(TICK).thread_block()?;
    let event = SigEvent::new(SigevNotify::SigevThreadId { signal: TICK, thread_id: thread.as_raw(), si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    timer.set(Expiration::Interval(POLL_INTERVAL.into()), TimerSetTimeFlags::empty())?;
    Ok(timer)
}

/// Starts the calling thread's timer unless it has one, and returns whether it has one now.
fn ensure_timer() -> bool {
    let thread = gettid();
    TICKS.with_borrow_mut(|ticks| {
        // A fork inherits the variable but not the timer, which it therefore must not delete.
        mem::forget(ticks.take_if(|ticks| ticks.thread != thread));
        ticks.get_or_insert_with(|| ThreadTicks { thread, timer: start_timer(thread).ok() }).timer.is_some()
    })
}

/// Waits for a tracee to change, and returns its raw status, or `None` if the watchdog's turn comes first.
pub(super) fn wait_until_tick(pid: Pid) -> io::Result<Option<i32>> {
    if !ensure_timer() {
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
