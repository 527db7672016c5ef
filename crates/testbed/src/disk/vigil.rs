//! Keeps the server awake between a node's requests, since waking a core costs several times what an answer does.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// Long enough for a server to answer its one client and get the next request.
const LONGEST: Duration = Duration::from_micros(200);

pub struct Vigil {
    channel: OwnedFd,
    load: File,
    cores: usize,
}

impl Vigil {
    pub fn new(channel: &OwnedFd) -> io::Result<Self> {
        let cores = std::thread::available_parallelism()?.get();
        Ok(Self { channel: channel.try_clone()?, load: File::open("/proc/loadavg")?, cores })
    }

    /// Returns when a request waits, when none has come for a while, or when another thread could use the core.
    pub fn keep(&self) {
        let (start, mut channel) = (Instant::now(), [PollFd::new(self.channel.as_fd(), PollFlags::POLLIN)]);
        while poll(&mut channel, PollTimeout::ZERO) == Ok(0)
            && start.elapsed() < LONGEST
            && self.runnable_threads().is_some_and(|count| count <= self.cores)
        {
            std::thread::yield_now();
        }
    }

    /// Of the whole machine, as in `0.20 0.18 0.12 1/80 11206`.
    fn runnable_threads(&self) -> Option<usize> {
        let mut line = [0; 64];
        let length = self.load.read_at(&mut line, 0).ok()?;
        str::from_utf8(&line[..length]).ok()?.split([' ', '/']).nth(3)?.parse().ok()
    }
}
