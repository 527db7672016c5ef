//! The handling of fatal signals as detected errors, and recovery points from which a program can continue after one.

use crate::handling::{AtomicGuardHandling, Detected, Handling, handle_detection};
use crate::pages;
use crate::system::{check_errno, preserving_errno};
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

static POLICY: AtomicGuardHandling = AtomicGuardHandling::new();

/// The stack pointer and instruction pointer with which an [`attempt`] resumes after a fatal signal.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct GuardSignalRecoveryPoint {
    stack_pointer: i64,
    instruction_pointer: i64,
}

thread_local! {
    /// The recovery point of the thread's innermost attempt, or null.
    static RECOVERY_POINT: Cell<*const GuardSignalRecoveryPoint> = const { Cell::new(ptr::null()) };
}

/// # Safety
///
/// `handler` must have the signature that `flags` ask for.
unsafe fn install_handler(signal: c_int, handler: usize, flags: c_int) -> io::Result<()> {
    // SAFETY: all zeros is a valid action, with an empty mask.
    let action = sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { mem::zeroed() } };
    // SAFETY: the call only reads the action.
    check_errno(unsafe { sigaction(signal, &action, ptr::null_mut()) })
}

/// Installs a handler for `SIGALRM`. A system call that it interrupts fails with `EINTR`, so that a program which
/// continues gets out of its wait.
pub fn set_alarm_handler(handler: extern "C" fn(c_int)) -> io::Result<()> {
    // SAFETY: without `SA_SIGINFO`, a handler takes only the signal's number.
    unsafe { install_handler(SIGALRM, handler as usize, 0) }
}

/// Reports `SIGSEGV`, `SIGBUS`, `SIGILL`, `SIGFPE`, `SIGTRAP` and `SIGABRT` as detected errors, with a handling that is
/// separate from that of the checks.
///
/// The program can continue only if the signal arose inside an [`attempt`], or another process sent it. Otherwise it
/// stops. The calling thread gets an alternate signal stack if it has none, so that a stack overflow is caught too.
pub fn catch_fatal_signals(handling: Handling) -> io::Result<()> {
    POLICY.set(handling);
    let mut stack = stack_t { ss_sp: ptr::null_mut(), ss_flags: 0, ss_size: 0 };
    // SAFETY: the call writes only to `stack`.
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

/// Restores the default action of the fatal signals, so that they kill the program.
///
/// This also removes Rust's own handler, which retries the instruction after a first `SIGSEGV` or `SIGBUS`, and so
/// would silently mask a transient fault.
pub fn release_fatal_signals() -> io::Result<()> {
    // SAFETY: `SIG_DFL` is not a function, so no signature has to match.
    FATAL_SIGNALS.iter().try_for_each(|&(signal, _)| unsafe { install_handler(signal, SIG_DFL, 0) })
}

unsafe extern "C" fn handle_fatal_signal(signal: c_int, details: *mut siginfo_t, context: *mut ucontext_t) {
    // SAFETY: the kernel passes valid pointers, which stay valid until the handler returns.
    let (details, registers) = unsafe { (&*details, &mut (*context).uc_mcontext.gregs) };
    // SAFETY: a positive `si_code` means that the union holds a fault address, and any other that it holds a sender.
    let (address, is_foreign) = unsafe {
        if details.si_code > 0 { (details.si_addr().addr(), false) } else { (0, details.si_pid() != getpid()) }
    };
    // SAFETY: an attempt unregisters its recovery point before that goes out of scope.
    let recovery_point = unsafe { RECOVERY_POINT.get().as_ref() }
        .filter(|recovery_point| !is_foreign && recovery_point.instruction_pointer != 0)
        .copied();
    let handling = if is_foreign || recovery_point.is_some() { POLICY.get() } else { Handling::Stop };
    let mechanism = if signal == SIGSEGV && pages::is_locked(address) { "write-protection" } else { "signal" };
    let name = FATAL_SIGNALS.iter().find(|(number, _)| *number == signal).map_or("a signal", |(_, name)| name);
    preserving_errno(|| handle_detection(handling, mechanism, format_args!("{name} at {address:#x}")));
    if let Some(GuardSignalRecoveryPoint { stack_pointer, instruction_pointer }) = recovery_point {
        registers[REG_RSP as usize] = stack_pointer;
        registers[REG_RIP as usize] = instruction_pointer;
        registers[REG_RAX as usize] = signal.into();
        registers[REG_EFL as usize] &= !DIRECTION_FLAG;
    }
}

/// The C callback that `faultload_attempt` runs, with a pointer to its context.
pub type CAttemptCallback = unsafe extern "C" fn(*mut c_void);

/// Fills in `recovery_point`, calls `body(context)` and returns 0. If the signal handler jumps to the recovery point,
/// this restores the callee-saved registers and returns the signal's number.
#[unsafe(naked)]
unsafe extern "C" fn call_with_recovery_point(
    context: *mut c_void,
    body: CAttemptCallback,
    recovery_point: *mut GuardSignalRecoveryPoint,
) -> c_int {
    std::arch::naked_asm!(
        ".cfi_startproc",
        // `rcx` is pushed only to keep the stack aligned.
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

/// Calls `body(context)`, and returns 0 or the number of the fatal signal that interrupted it.
///
/// # Safety
///
/// It must be sound to call `body` with `context`, and to abandon it at any instruction.
pub unsafe fn attempt_in_c(body: CAttemptCallback, context: *mut c_void) -> c_int {
    let mut recovery_point = GuardSignalRecoveryPoint::default();
    let recovery_point = &raw mut recovery_point;
    let outer = RECOVERY_POINT.replace(recovery_point);
    // SAFETY: the caller guarantees that `body` may be called and abandoned, and the recovery point outlives the call.
    let signal = unsafe { call_with_recovery_point(context, body, recovery_point) };
    RECOVERY_POINT.set(outer);
    signal
}

/// Runs `body`. Returns an error if a fatal signal is [caught](catch_fatal_signals) in it and the program is to
/// continue. A panic in `body` aborts, which raises such a signal.
///
/// # Safety
///
/// `body` may be abandoned at any instruction without running its destructors, as by `longjmp`. Nothing may rely on the
/// release of a lock that it held, or on the consistency of data that it was changing.
pub unsafe fn attempt<F: FnMut()>(mut body: F) -> Result<(), Detected> {
    unsafe extern "C" fn call<F: FnMut()>(body: *mut c_void) {
        // SAFETY: `body` points to the closure that is passed below, which nothing else is using.
        unsafe { (*body.cast::<F>())() }
    }
    // SAFETY: `call::<F>` expects a pointer to an `F`, and the caller guarantees that `body` may be abandoned.
    if unsafe { attempt_in_c(call::<F>, (&raw mut body).cast()) } == 0 { Ok(()) } else { Err(Detected) }
}
