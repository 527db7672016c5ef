//! Event counters, timers and epoll sets, and the state of pipes and sockets, as descriptors of this process.

use crate::check_errno;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};

/// The request that sets how often a timer has expired, `_IOW('T', 0, u64)`.
const TFD_IOC_SET_TICKS: libc::Ioctl = 0x4008_5400;

/// Makes a system call that takes two numbers and returns a new descriptor.
fn create(call: i64, first: i32, second: i32) -> io::Result<File> {
    // SAFETY: each caller names a call that takes no pointer, and that returns a descriptor which nothing else owns.
    unsafe { check_errno(libc::syscall(call, first, second)).map(|fd| File::from_raw_fd(fd as RawFd)) }
}

/// Creates an `eventfd` whose count is 0.
pub fn new_event_counter(is_semaphore: bool) -> io::Result<File> {
    create(libc::SYS_eventfd2, 0, libc::EFD_CLOEXEC | if is_semaphore { libc::EFD_SEMAPHORE } else { 0 })
}

pub fn new_epoll_set() -> io::Result<File> {
    create(libc::SYS_epoll_create1, libc::EPOLL_CLOEXEC, 0)
}

/// Creates a `timerfd` that is not armed.
pub fn new_timer() -> io::Result<File> {
    create(libc::SYS_timerfd_create, libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC)
}

/// Makes a `timerfd` read as if it had expired this many times, which must not be 0. A kernel without support for
/// checkpointing refuses.
pub fn set_timer_expirations(timer: impl AsFd, expirations: u64) -> io::Result<()> {
    // SAFETY: the request only reads one `u64`.
    check_errno(unsafe { libc::ioctl(timer.as_fd().as_raw_fd(), TFD_IOC_SET_TICKS, &expirations) }).map(drop)
}

/// Lets go of every open file but stderr and those that are `kept`, in a child that must not hold its parent's pipes and
/// locks. The descriptors stay open, and lead to `/dev/null`. The caller must have one thread.
pub fn release_inherited(kept: &[BorrowedFd]) -> io::Result<()> {
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    let kept: Vec<_> = kept.iter().map(AsRawFd::as_raw_fd).chain([libc::STDERR_FILENO, nothing.as_raw_fd()]).collect();
    // The listing stays open, so that its own descriptor is still valid below.
    let mut listing = fs::read_dir("/proc/self/fd")?;
    let all: Vec<RawFd> = listing.by_ref().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    for descriptor in all.into_iter().filter(|descriptor| !kept.contains(descriptor)) {
        // SAFETY: the call takes no pointer. The descriptor remains open, so its owner can still use it and close it.
        check_errno(unsafe { libc::dup3(nothing.as_raw_fd(), descriptor, libc::O_CLOEXEC) })?;
    }
    Ok(())
}

/// Returns those of the `POLL*` events that hold for a descriptor now, with any error or hang-up.
pub fn ready_events(descriptor: impl AsFd, events: i16) -> io::Result<i16> {
    let mut entry = libc::pollfd { fd: descriptor.as_fd().as_raw_fd(), events, revents: 0 };
    // SAFETY: the kernel reads and writes the one entry, which outlives the call.
    check_errno(unsafe { libc::poll(&mut entry, 1, 0) })?;
    Ok(entry.revents)
}

/// Returns how much of a socket's send buffer is in use. For a Unix socket, this includes the overhead of each write
/// that its peer has not read.
pub fn send_buffer_usage(socket: impl AsFd) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request, which sockets call `SIOCOUTQ`, only writes one `int`.
    check_errno(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes as usize)
}
