//! Keeps the server awake between a node's requests, since waking a core costs several times what an answer does.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// Long enough for a server to answer its one client and get the next request.
const MAX_SPIN: Duration = Duration::from_micros(200);

pub struct BusyPoll {
    channel: OwnedFd,
    loadavg: File,
    cores: usize,
}

impl BusyPoll {
    pub fn new(channel: &OwnedFd) -> io::Result<Self> {
        let cores = std::thread::available_parallelism()?.get();
        Ok(Self { channel: channel.try_clone()?, loadavg: File::open("/proc/loadavg")?, cores })
    }

    /// Returns when a request waits, when none has come for a while, or when another thread could use the core.
    pub fn spin(&self) {
        let (start, mut channel) = (Instant::now(), [PollFd::new(self.channel.as_fd(), PollFlags::POLLIN)]);
        while poll(&mut channel, PollTimeout::ZERO) == Ok(0)
            && start.elapsed() < MAX_SPIN
            && self.runnable_threads().is_some_and(|count| count <= self.cores)
        {
            std::thread::yield_now();
        }
    }

    /// Of the whole machine, as in `0.20 0.18 0.12 1/80 11206`.
    fn runnable_threads(&self) -> Option<usize> {
        let mut line = [0; 64];
        let length = self.loadavg.read_at(&mut line, 0).ok()?;
        str::from_utf8(&line[..length]).ok()?.split([' ', '/']).nth(3)?.parse().ok()
    }
}
