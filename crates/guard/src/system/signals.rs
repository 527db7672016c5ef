//! Fatal signals as detected errors, and a place to go on from after one.

use super::{check_errno, pages, preserving_errno};
use crate::handling::{AtomicHandlingPolicy, Detected, Handling, handle_detection};
use libc::*;
use std::cell::Cell;
use std::{io, mem, ptr};

const FATAL_SIGNALS: [(c_int, &str); 6] = [
    (SIGSEGV, "SIGSEGV"),
    (SIGBUS, "SIGBUS"),
    (SIGILL, "SIGILL"),
    (SIGFPE, "SIGFPE"),
    (SIGTRAP, "SIGTRAP"),
    (SIGABRT, "SIGABRT"),
];
const HANDLER_STACK_SIZE: usize = 64 << 10;
const DIRECTION_FLAG: i64 = 1 << 10;

static POLICY: AtomicHandlingPolicy = AtomicHandlingPolicy::new();

/// Where an attempt goes on after a signal.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct SignalRecoveryPoint {
    stack_pointer: i64,
    instruction_pointer: i64,
}

thread_local! {
    /// Of the innermost attempt.
    static RECOVERY_POINT: Cell<*const SignalRecoveryPoint> = const { Cell::new(ptr::null()) };
}

/// # Safety
/// `handler` has the signature that `flags` ask for.
unsafe fn install_handler(signal: c_int, handler: usize, flags: c_int) -> io::Result<()> {
    // SAFETY: all zeros is a valid action, with an empty mask.
    let action = sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { mem::zeroed() } };
    // SAFETY: the call only reads the action.
    check_errno(unsafe { sigaction(signal, &action, ptr::null_mut()) })
}

/// A call that the alarm interrupts fails with `EINTR`, so that a program which goes on gets out of its wait.
pub fn set_alarm_handler(handler: extern "C" fn(c_int)) -> io::Result<()> {
    // SAFETY: without `SA_SIGINFO` a handler takes just the number.
    unsafe { install_handler(SIGALRM, handler as usize, 0) }
}

/// Reports `SIGSEGV`, `SIGBUS`, `SIGILL`, `SIGFPE`, `SIGTRAP` and `SIGABRT` as detected errors, with a handling of
/// their own. The program can go on only from inside an [`attempt`], or if another process sent the signal; otherwise
/// it stops. The calling thread gets a stack for signals if it has none, so that its overflow is caught too.
pub fn catch_fatal_signals(handling: Handling) -> io::Result<()> {
    POLICY.set(handling);
    let mut stack = stack_t { ss_sp: ptr::null_mut(), ss_flags: 0, ss_size: 0 };
    // SAFETY: it only writes to `stack`.
    check_errno(unsafe { sigaltstack(ptr::null(), &mut stack) })?;
    if stack.ss_flags & SS_DISABLE != 0 {
        stack = stack_t { ss_sp: pages::map(HANDLER_STACK_SIZE)?.as_ptr(), ss_flags: 0, ss_size: HANDLER_STACK_SIZE };
        // SAFETY: those pages are never unmapped, and have no other use.
        check_errno(unsafe { sigaltstack(&stack, ptr::null_mut()) })?;
    }
    // SAFETY: with `SA_SIGINFO` a handler takes these three arguments.
    FATAL_SIGNALS.iter().try_for_each(|&(signal, _)| unsafe {
        install_handler(signal, handle_fatal_signal as *const () as usize, SA_SIGINFO | SA_ONSTACK)
    })
}

/// Lets those signals kill the program again. That also ends Rust's own handling of them, which answers a first
/// `SIGSEGV` or `SIGBUS` by trying the instruction again, and so passes over a transient fault without a word.
pub fn release_fatal_signals() -> io::Result<()> {
    // SAFETY: the default action is no function.
    FATAL_SIGNALS.iter().try_for_each(|&(signal, _)| unsafe { install_handler(signal, SIG_DFL, 0) })
}

unsafe extern "C" fn handle_fatal_signal(signal: c_int, details: *mut siginfo_t, context: *mut ucontext_t) {
    // SAFETY: the kernel passes both, and they last until the handler returns.
    let (details, registers) = unsafe { (&*details, &mut (*context).uc_mcontext.gregs) };
    // SAFETY: the processor's signals have an address, and those that were sent have a sender.
    let (address, is_foreign) = unsafe {
        if details.si_code > 0 { (details.si_addr().addr(), false) } else { (0, details.si_pid() != getpid()) }
    };
    // SAFETY: an attempt takes its landing away before that ends.
    let recovery_point = unsafe { RECOVERY_POINT.get().as_ref() }
        .filter(|recovery_point| !is_foreign && recovery_point.instruction_pointer != 0)
        .copied();
    let handling = if is_foreign || recovery_point.is_some() { POLICY.get() } else { Handling::Stop };
    let mechanism = if signal == SIGSEGV && pages::is_locked(address) { "write-protection" } else { "signal" };
    let name = FATAL_SIGNALS.iter().find(|(number, _)| *number == signal).map_or("a signal", |(_, name)| name);
    preserving_errno(|| handle_detection(handling, mechanism, format_args!("{name} at {address:#x}")));
    if let Some(SignalRecoveryPoint { stack_pointer, instruction_pointer: instruction }) = recovery_point {
        registers[REG_RSP as usize] = stack_pointer;
        registers[REG_RIP as usize] = instruction_pointer;
        registers[REG_RAX as usize] = signal.into();
        registers[REG_EFL as usize] &= !DIRECTION_FLAG;
    }
}

pub type CAttemptCallback = unsafe extern "C" fn(*mut c_void);

/// Returns 0, or comes to the landing with a signal's number and the registers that its caller relies on.
#[unsafe(naked)]
unsafe extern "C" fn call_with_recovery_point(
    context: *mut c_void,
    body: CAttemptCallback,
    recovery_point: *mut SignalRecoveryPoint,
) -> c_int {
    std::arch::naked_asm!(
        ".cfi_startproc",
        // Seven keep the stack aligned.
        ".irp register, rbx, rbp, r12, r13, r14, r15, rcx",
        "push \\register",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_rel_offset \\register, 0",
        ".endr",
        "mov [rdx], rsp",
        "lea rax, [rip + 2f]",
        "mov [rdx + 8], rax",
        "call rsi",
        "xor eax, eax",
        "2:",
        ".irp register, rcx, r15, r14, r13, r12, rbp, rbx",
        "pop \\register",
        ".cfi_adjust_cfa_offset -8",
        ".endr",
        "ret",
        ".cfi_endproc",
    )
}

/// Gives the signal that cut `body` short, or 0.
///
/// # Safety
/// `body` can be called with `context`, and left at any instruction.
pub unsafe fn attempt_in_c(body: CAttemptCallback, context: *mut c_void) -> c_int {
    let mut recovery_point = SignalRecoveryPoint::default();
    let recovery_point = &raw mut recovery_point;
    let outer = RECOVERY_POINT.replace(recovery_point);
    // SAFETY: as the caller promises; and the landing outlives the call.
    let signal = unsafe { call_with_recovery_point(context, body, recovery_point) };
    RECOVERY_POINT.set(outer);
    signal
}

/// Runs `body`, and comes back here if a fatal signal is [caught](catch_fatal_signals) in it and the program is to go
/// on. A panic in it aborts, which is such a signal.
///
/// # Safety
/// `body` may be left at any instruction and without its destructors, as by `longjmp`. Nothing may rely on a lock
/// that it held being released, or on data that it was changing being whole.
pub unsafe fn attempt<F: FnMut()>(mut body: F) -> Result<(), Detected> {
    unsafe extern "C" fn call<F: FnMut()>(body: *mut c_void) {
        // SAFETY: it is the closure below, which nothing else is using.
        unsafe { (*body.cast::<F>())() }
    }
    // SAFETY: `call` takes its argument for an `F`, and the caller promises the rest.
    if unsafe { attempt_in_c(call::<F>, (&raw mut body).cast()) } == 0 { Ok(()) } else { Err(Detected) }
}
