//! The calls of the C library that the standard library lacks, or that a signal handler has to make.

pub mod pages;
pub mod signals;

use libc::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::time::Duration;

fn check_errno(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// For code that interrupts the program, or that it calls between a failure and its look at `errno`.
pub fn preserving_errno<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: it takes no argument, and gives the address of this thread's own variable.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: that variable lives as long as the thread.
    let (before, result) = (unsafe { *errno }, action());
    // SAFETY: as above.
    unsafe { *errno = before };
    result
}

/// Takes no lock. What cannot be written is lost, as there is nowhere else to say so.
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

pub fn exit_now(status: u8) -> ! {
    // SAFETY: it touches no memory.
    unsafe { libc::_exit(status.into()) }
}

pub fn flush_at_exit() {
    extern "C" fn flush() {
        crate::log::flush();
    }
    // SAFETY: the C library also runs the function if this library is unloaded first.
    unsafe { libc::atexit(flush) };
}

/// Zero cancels it.
pub fn set_alarm(after: Duration) -> io::Result<()> {
    let seconds = after.as_secs().min(i32::MAX as u64) as libc::time_t;
    let it_value = libc::timeval { tv_sec: seconds, tv_usec: after.subsec_micros().into() };
    let timer = libc::itimerval { it_value, it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 } };
    // SAFETY: the call only reads the timer, and NULL asks for no old value.
    check_errno(unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) })
}

/// Where the first thread's stack pointer was at the start.
pub fn initial_stack_pointer() -> usize {
    unsafe extern "C" {
        static __libc_stack_end: *const c_void;
    }
    // SAFETY: the loader sets it before any other code runs, and nothing changes it later.
    unsafe { __libc_stack_end }.addr()
}

/// The code or the variables of a loaded object.
pub struct LoadedElfSegment {
    pub range: Range<usize>,
    pub is_main_executable: bool,
    pub is_code: bool,
}

pub fn loaded_segments() -> Vec<LoadedElfSegment> {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and passes on the pointer that it was given below.
        let (object, found) = unsafe { (&*object, &mut *found.cast::<Vec<LoadedElfSegment>>()) };
        // SAFETY: the object has so many headers there, for as long as it is loaded.
        let headers = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        // The program comes first.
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
    // SAFETY: `add` takes its pointer for such a vector, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), std::ptr::from_mut::<Vec<LoadedElfSegment>>(&mut found).cast()) };
    found
}
