//! Waits for input on one descriptor.

use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::AsFd;
use std::time::Duration;

/// Waits up to `timeout`, and returns whether `input` has data or has been closed.
pub fn is_readable(input: impl AsFd, timeout: Duration) -> bool {
    ppoll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], Some(timeout.into()), None) == Ok(1)
}
