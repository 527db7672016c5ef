//! Makes `rdtsc` and `cpuid` trap in the tracer too, while it serves a tracee in which they trap.
//!
//! Both traps are switches of the processor, which the kernel sets whenever it goes from a thread that has them to one
//! that has not. In a virtual machine each such change leaves the guest, and a ptrace stop then takes almost four times
//! as long. Between two threads that both have the traps, nothing has to be changed.
//!
//! The tracer still has to be able to execute both instructions, since the C library reads the clock with `rdtsc`. A
//! signal handler therefore turns the traps off and lets the instruction run again. Code that runs at every stop reads
//! the time with [`coarse_now`], which needs neither instruction.

use crate::privileges::ARCH_SET_CPUID;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::time::{ClockId, clock_gettime};
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

thread_local! {
    /// Whether the traps are on in this thread. It is atomic and has no destructor, so a signal handler may use it.
    static ARE_ON: AtomicBool = const { AtomicBool::new(false) };
}

/// What `SIGSEGV` did before [`on_segmentation_fault`] was installed, or `None` if that could not be installed.
static PREVIOUS_ACTION: OnceLock<Option<SigAction>> = OnceLock::new();

/// Keeps the traps on in the calling thread until it is dropped. Meanwhile the thread must not start a thread or a
/// program, which would inherit them, except through [`process::fork`](crate::process::fork).
pub struct TracerInstructionTraps(PhantomData<*const ()>);

impl TracerInstructionTraps {
    pub fn turn_on() -> Self {
        let traps = Self(PhantomData);
        traps.renew();
        traps
    }

    /// Turns the traps on again if the thread has executed one of the instructions since.
    pub fn renew(&self) {
        if !are_on() && PREVIOUS_ACTION.get_or_init(install_handler).is_some() {
            set_traps(true);
        }
    }
}

impl Drop for TracerInstructionTraps {
    fn drop(&mut self) {
        turn_off();
    }
}

fn are_on() -> bool {
    ARE_ON.with(|are_on| are_on.load(Ordering::SeqCst))
}

/// Turns the traps off in the calling thread, and returns whether they were on.
pub(crate) fn turn_off() -> bool {
    let were_on = are_on();
    if were_on {
        set_traps(false);
    }
    were_on
}

/// Sets both traps. A failure is ignored, since it only means that the tracee cannot have that trap either.
fn set_traps(on: bool) {
    let timestamp_mode = if on { libc::PR_TSC_SIGSEGV } else { libc::PR_TSC_ENABLE };
    ARE_ON.with(|are_on| are_on.store(on, Ordering::SeqCst));
    // SAFETY: neither call takes a pointer. The handler that lets a trapped instruction run is installed by now.
    unsafe {
        libc::syscall(libc::SYS_prctl, libc::PR_SET_TSC as u64, timestamp_mode as u64);
        libc::syscall(libc::SYS_arch_prctl, ARCH_SET_CPUID, u64::from(!on));
    }
}

fn install_handler() -> Option<SigAction> {
    // The kernel kills a thread that traps while it blocks the signal.
    SigSet::from(Signal::SIGSEGV).thread_unblock().ok()?;
    let action = SigAction::new(SigHandler::Handler(on_segmentation_fault), SaFlags::SA_ONSTACK, SigSet::empty());
    // SAFETY: the handler only makes system calls and uses values that need no lock and no allocation.
    unsafe { sigaction(Signal::SIGSEGV, &action) }.ok()
}

/// Has the instruction that faulted run again: without the traps if they were on, and otherwise with the previous
/// action for the signal, since the fault is then a real one.
extern "C" fn on_segmentation_fault(_: i32) {
    let errno = nix::errno::Errno::last_raw();
    if !turn_off() {
        let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
        // SAFETY: the action is the default one, or one that this process had installed before.
        let _ = unsafe { sigaction(Signal::SIGSEGV, &PREVIOUS_ACTION.get().copied().flatten().unwrap_or(default)) };
    }
    nix::errno::Errno::set_raw(errno);
}

/// Returns the time of the kernel's latest tick, which is at most about ten milliseconds behind [`Instant::now`].
pub(crate) fn coarse_now() -> Instant {
    let read = |clock| clock_gettime(clock).map_or(Duration::ZERO, Duration::from);
    static ORIGIN: OnceLock<(Instant, Duration)> = OnceLock::new();
    let (instant, reading) = *ORIGIN.get_or_init(|| (Instant::now(), read(ClockId::CLOCK_MONOTONIC)));
    instant + read(ClockId::CLOCK_MONOTONIC_COARSE).saturating_sub(reading)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::arch::x86_64::{__cpuid, _rdtsc};
    use std::hint::black_box;

    #[test]
    fn a_thread_with_the_traps_can_still_execute_both_instructions() {
        let vendor = __cpuid(0).ebx;
        let traps = TracerInstructionTraps::turn_on();
        assert!(are_on());
        // SAFETY: every x86-64 processor has the instruction, which touches no memory.
        black_box(unsafe { _rdtsc() });
        assert!(!are_on());
        traps.renew();
        assert_eq!(__cpuid(black_box(0)).ebx, vendor);
        traps.renew();
        drop(traps);
        assert!(!are_on());
    }

    #[test]
    fn the_coarse_time_is_never_ahead_and_leaves_the_traps_on() {
        coarse_now();
        let traps = TracerInstructionTraps::turn_on();
        let coarse = coarse_now();
        assert!(are_on());
        drop(traps);
        assert!(coarse <= Instant::now());
    }
}
