//! Wrappers for the C library calls that the standard library lacks, or that a signal handler has to make.

use libc::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::time::Duration;

/// Turns the C convention of 0 for success, and `errno` otherwise, into a `Result`.
pub fn check_errno(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Runs `action` and restores `errno`. This is for signal handlers, and for code that a program may call between a
/// failure and its check of `errno`.
pub fn preserving_errno<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: the function takes no argument, and returns the address of this thread's `errno`.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: `errno` lives as long as the thread.
    let before = unsafe { *errno };
    let result = action();
    // SAFETY: `errno` lives as long as the thread.
    unsafe { *errno = before };
    result
}

/// Writes to stderr without taking a lock. Bytes that cannot be written are lost, as there is nowhere else to report
/// that.
pub fn write_stderr(mut bytes: &[u8]) {
    preserving_errno(|| {
        while !bytes.is_empty() {
            // SAFETY: the pointer and the length are those of a slice.
            match unsafe { libc::write(libc::STDERR_FILENO, bytes.as_ptr().cast(), bytes.len()) } {
                written @ 1.. => bytes = bytes.get(written as usize..).unwrap_or_default(),
                -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
                _ => return,
            }
        }
    })
}

/// Ends the process without running exit handlers or flushing buffers.
pub fn exit_now(status: u8) -> ! {
    // SAFETY: `_exit` accesses none of the program's memory.
    unsafe { libc::_exit(status.into()) }
}

/// Registers a function to run when the process exits normally.
pub fn run_at_exit(callback: extern "C" fn()) {
    // SAFETY: the callback cannot dangle, since the C library runs it early if this library is unloaded.
    unsafe { libc::atexit(callback) };
}

/// Schedules a `SIGALRM` after the given time. Zero cancels it.
pub fn set_alarm(after: Duration) -> io::Result<()> {
    let seconds = after.as_secs().min(i32::MAX as u64) as libc::time_t;
    let it_value = libc::timeval { tv_sec: seconds, tv_usec: after.subsec_micros().into() };
    let timer = libc::itimerval { it_value, it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 } };
    // SAFETY: the call only reads the timer, and NULL asks for no old value.
    check_errno(unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) })
}

/// Returns the main thread's stack pointer at the start of the process.
pub fn initial_stack_pointer() -> usize {
    unsafe extern "C" {
        static __libc_stack_end: *const c_void;
    }
    // SAFETY: the loader sets it before any other code runs, and nothing changes it later.
    unsafe { __libc_stack_end }.addr()
}

/// An executable or writable segment of the program or of a shared library, as it is loaded in memory.
pub struct LoadedElfSegment {
    pub range: Range<usize>,
    pub is_main_executable: bool,
    pub is_code: bool,
}

pub fn loaded_segments() -> Vec<LoadedElfSegment> {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description of an object, and the pointer to the vector that it was given
        // below.
        let (object, found) = unsafe { (&*object, &mut *found.cast::<Vec<LoadedElfSegment>>()) };
        // SAFETY: `dlpi_phdr` points to `dlpi_phnum` program headers for as long as the object is loaded.
        let headers = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        // The loader lists the main executable first.
        let is_program = found.is_empty();
        let is_wanted = |header: &&libc::Elf64_Phdr| header.p_type == libc::PT_LOAD && header.p_flags != libc::PF_R;
        found.extend(headers.iter().filter(is_wanted).map(|header| {
            let start = object.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            LoadedElfSegment {
                range: start..start + header.p_memsz as usize,
                is_main_executable: is_program,
                is_code: header.p_flags & libc::PF_X != 0,
            }
        }));
        0
    }
    let mut found = Vec::new();
    // SAFETY: `add` expects a pointer to a vector of this type, and the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), std::ptr::from_mut::<Vec<LoadedElfSegment>>(&mut found).cast()) };
    found
}
