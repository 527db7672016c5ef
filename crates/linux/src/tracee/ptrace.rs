//! The ptrace requests that faultload makes, each behind a safe function that owns or borrows the request's buffer.

use super::{GeneralPurposeRegisters, SignalInfo};
use crate::check_errno;
use crate::process::Pid;
use libc::c_void;
use std::{io, ptr};

/// The register set that holds the XSAVE area.
const NT_X86_XSTATE: usize = 0x202;

/// How far a stopped tracee runs when it is restarted.
#[derive(Clone, Copy)]
pub enum PtraceRestartMode {
    /// Until a signal, a ptrace event, or a system call that its seccomp filter traces.
    Continue,
    /// Until it next enters or leaves any system call, at the latest.
    UntilSyscall,
    SingleStep,
}

/// Makes a ptrace request.
///
/// # Safety
///
/// If `request` treats `address` or `data` as a pointer into this process, that pointer must be valid for all that the
/// kernel reads or writes through it, and any bytes that the kernel writes must be a valid value of the target's type.
unsafe fn request(request: u32, pid: Pid, address: *const c_void, data: *const c_void) -> io::Result<i64> {
    // SAFETY: the caller vouches for both pointers, and ptrace touches no other memory of this process.
    check_errno(unsafe { libc::syscall(libc::SYS_ptrace, request, pid.as_raw(), address, data) })
}

/// Passes a number in an argument whose C type is a pointer.
fn number(value: usize) -> *const c_void {
    ptr::without_provenance(value)
}

/// Makes this process a tracee of its parent.
pub fn trace_me() -> io::Result<()> {
    // SAFETY: this request ignores both arguments.
    unsafe { request(libc::PTRACE_TRACEME, Pid::from_raw(0), ptr::null(), ptr::null()) }.map(drop)
}

/// Begins to trace a thread without stopping it. `options` are `PTRACE_O_*` flags.
pub fn seize(pid: Pid, options: i32) -> io::Result<()> {
    // SAFETY: this request takes `data` as a number.
    unsafe { request(libc::PTRACE_SEIZE, pid, ptr::null(), number(options as usize)) }.map(drop)
}

pub fn set_options(pid: Pid, options: i32) -> io::Result<()> {
    // SAFETY: this request takes `data` as a number.
    unsafe { request(libc::PTRACE_SETOPTIONS, pid, ptr::null(), number(options as usize)) }.map(drop)
}

/// Makes a running, seized thread stop soon.
pub fn interrupt(pid: Pid) -> io::Result<()> {
    // SAFETY: this request ignores both arguments.
    unsafe { request(libc::PTRACE_INTERRUPT, pid, ptr::null(), ptr::null()) }.map(drop)
}

/// Stops tracing a stopped thread, which then goes on.
pub fn detach(pid: Pid) -> io::Result<()> {
    // SAFETY: this request takes `data` as a number.
    unsafe { request(libc::PTRACE_DETACH, pid, ptr::null(), number(0)) }.map(drop)
}

/// Leaves a thread in its group-stop, from which `SIGCONT` can wake it.
pub fn listen(pid: Pid) -> io::Result<()> {
    // SAFETY: this request ignores both arguments.
    unsafe { request(libc::PTRACE_LISTEN, pid, ptr::null(), ptr::null()) }.map(drop)
}

/// Restarts a stopped thread, and delivers `signal` to it unless that is 0.
pub fn restart(pid: Pid, mode: PtraceRestartMode, signal: i32) -> io::Result<()> {
    let code = match mode {
        PtraceRestartMode::Continue => libc::PTRACE_CONT,
        PtraceRestartMode::UntilSyscall => libc::PTRACE_SYSCALL,
        PtraceRestartMode::SingleStep => libc::PTRACE_SINGLESTEP,
    };
    // SAFETY: all three requests take `data` as a number.
    unsafe { request(code, pid, ptr::null(), number(signal as usize)) }.map(drop)
}

/// Reads the number that goes with the latest ptrace event, such as the id of a new child.
pub fn event_message(pid: Pid) -> io::Result<u64> {
    let mut message = 0u64;
    // SAFETY: the kernel writes one `unsigned long` to `message`.
    unsafe { request(libc::PTRACE_GETEVENTMSG, pid, ptr::null(), (&raw mut message).cast()) }?;
    Ok(message)
}

/// Whether a thread is in a ptrace stop. A thread that was in one leaves it by itself only when it is killed.
pub fn is_stopped(pid: Pid) -> bool {
    event_message(pid).is_ok()
}

pub fn read_registers(pid: Pid, registers: &mut GeneralPurposeRegisters) -> io::Result<()> {
    // SAFETY: `GeneralPurposeRegisters` has the layout of the `user_regs_struct` that the kernel writes, and holds only
    // integers.
    unsafe { request(libc::PTRACE_GETREGS, pid, ptr::null(), ptr::from_mut(registers).cast()) }.map(drop)
}

pub fn write_registers(pid: Pid, registers: &GeneralPurposeRegisters) -> io::Result<()> {
    // SAFETY: `GeneralPurposeRegisters` has the layout of the `user_regs_struct` that the kernel reads.
    unsafe { request(libc::PTRACE_SETREGS, pid, ptr::null(), ptr::from_ref(registers).cast()) }.map(drop)
}

/// Reads as much of the XSAVE area as fits in `bytes`, and returns how many bytes that was.
pub fn read_xsave_area(pid: Pid, bytes: &mut [u8]) -> io::Result<usize> {
    let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: `address` is a number. The kernel writes at most `iov_len` bytes to `bytes`, and then updates `buffer`.
    unsafe { request(libc::PTRACE_GETREGSET, pid, number(NT_X86_XSTATE), (&raw mut buffer).cast()) }?;
    Ok(buffer.iov_len)
}

pub fn write_xsave_area(pid: Pid, bytes: &[u8]) -> io::Result<()> {
    let mut buffer = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: `address` is a number. The kernel only reads `bytes`, and then updates the length in `buffer`.
    unsafe { request(libc::PTRACE_SETREGSET, pid, number(NT_X86_XSTATE), (&raw mut buffer).cast()) }.map(drop)
}

const _: () = assert!(size_of::<SignalInfo>() == size_of::<libc::siginfo_t>());

pub fn signal_info(pid: Pid) -> io::Result<SignalInfo> {
    let mut info = SignalInfo::default();
    // SAFETY: the kernel writes one `siginfo_t`, and `info` is an array of integers of that size.
    unsafe { request(libc::PTRACE_GETSIGINFO, pid, ptr::null(), (&raw mut info.0).cast()) }?;
    Ok(info)
}

pub fn set_signal_info(pid: Pid, info: &SignalInfo) -> io::Result<()> {
    // SAFETY: the kernel reads one `siginfo_t`, which is the size of `info`.
    unsafe { request(libc::PTRACE_SETSIGINFO, pid, ptr::null(), (&raw const info.0).cast()) }.map(drop)
}

/// Whether a signal is queued for the thread or, if `flags` is `PTRACE_PEEKSIGINFO_SHARED`, for its process.
pub fn has_queued_signal(pid: Pid, flags: u32) -> io::Result<bool> {
    let wanted = libc::ptrace_peeksiginfo_args { off: 0, flags, nr: 1 };
    let mut info = SignalInfo::default();
    // SAFETY: the kernel reads `wanted`, and writes at most the one `siginfo_t` that it asks for to `info`.
    let count =
        unsafe { request(libc::PTRACE_PEEKSIGINFO, pid, (&raw const wanted).cast(), (&raw mut info.0).cast()) }?;
    Ok(count > 0)
}

pub fn signal_mask(pid: Pid) -> io::Result<u64> {
    let mut mask = 0u64;
    // SAFETY: `address` is the number of bytes that the kernel writes to `mask`.
    unsafe { request(libc::PTRACE_GETSIGMASK, pid, number(size_of::<u64>()), (&raw mut mask).cast()) }?;
    Ok(mask)
}

pub fn set_signal_mask(pid: Pid, mask: u64) -> io::Result<()> {
    // SAFETY: `address` is the number of bytes that the kernel reads from `mask`.
    unsafe { request(libc::PTRACE_SETSIGMASK, pid, number(size_of::<u64>()), (&raw const mask).cast()) }.map(drop)
}

/// The `PTRACE_EVENT_*` number in a raw wait status, or 0 if the stop is not an event.
pub fn event_of(status: i32) -> i32 {
    status >> 16
}

/// Whether a raw wait status reports that a stop signal such as `SIGSTOP` has taken effect on a seized thread.
pub fn is_group_stop(status: i32) -> bool {
    event_of(status) == libc::PTRACE_EVENT_STOP && libc::WSTOPSIG(status) != libc::SIGTRAP
}
