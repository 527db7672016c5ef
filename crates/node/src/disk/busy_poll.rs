//! Keeps the disk server awake between a node's requests, since waking a core costs several times what an answer does.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// The longest wait for the next request. It is enough for a node to answer its one client and hear from it again.
const MAX_SPIN: Duration = Duration::from_micros(200);

/// Waits for the kernel's next FUSE request by spinning, while the machine has a core to spare.
pub struct FuseBusyPoller {
    connection: OwnedFd,
    loadavg: File,
    cores: usize,
}

impl FuseBusyPoller {
    pub fn new(connection: &OwnedFd) -> io::Result<Self> {
        let cores = std::thread::available_parallelism()?.get();
        Ok(Self { connection: connection.try_clone()?, loadavg: File::open("/proc/loadavg")?, cores })
    }

    /// Spins until a request is waiting, none has come for a while, or another thread could use the core.
    pub fn spin(&self) {
        let start = Instant::now();
        let mut connection = [PollFd::new(self.connection.as_fd(), PollFlags::POLLIN)];
        while poll(&mut connection, PollTimeout::ZERO) == Ok(0)
            && start.elapsed() < MAX_SPIN
            && self.runnable_threads().is_some_and(|count| count <= self.cores)
        {
            std::thread::yield_now();
        }
    }

    /// Counts the machine's runnable threads, which is the 1 in a `/proc/loadavg` of `0.20 0.18 0.12 1/80 11206`.
    fn runnable_threads(&self) -> Option<usize> {
        let mut line = [0; 64];
        let length = self.loadavg.read_at(&mut line, 0).ok()?;
        str::from_utf8(&line[..length]).ok()?.split([' ', '/']).nth(3)?.parse().ok()
    }
}
