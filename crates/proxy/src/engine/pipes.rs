//! A pool of pipes for `splice`. A connection holds a pipe only while there are bytes in it, so idle connections cost
//! no extra file descriptors.

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

const PIPE_SIZE: usize = 1 << 20;
/// The size of the pool. An unprivileged user's pipes may hold 64 MiB in all. A connection that finds no free pipe
/// copies its bytes.
const MAX_PIPES: usize = 32;

/// A kernel pipe through which `splice` moves bytes between two sockets without copying them to user space.
pub struct SplicePipe {
    reader: OwnedFd,
    writer: OwnedFd,
    pub buffered_bytes: usize,
    _live_count: Rc<()>,
}

impl SplicePipe {
    pub fn fill_from(&mut self, source: impl AsFd) -> io::Result<usize> {
        self.buffered_bytes = splice(source, None, &self.writer, None, PIPE_SIZE, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        Ok(self.buffered_bytes)
    }

    pub fn drain_to(&mut self, sink: impl AsFd) -> io::Result<usize> {
        let moved = splice(&self.reader, None, sink, None, self.buffered_bytes, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        self.buffered_bytes -= moved;
        Ok(moved)
    }
}

/// The idle pipes for `splice`. More are created on demand, up to [`MAX_PIPES`].
#[derive(Default)]
pub struct SplicePipePool {
    idle: Vec<SplicePipe>,
    /// Every pipe holds a clone of this, so its reference count tells how many pipes exist.
    live_count: Rc<()>,
}

impl SplicePipePool {
    /// Returns an empty pipe, or `None` if the pool is exhausted or no pipe can be created.
    pub fn acquire(&mut self) -> Option<SplicePipe> {
        match self.idle.pop() {
            None if Rc::strong_count(&self.live_count) <= MAX_PIPES => self.create(),
            pipe => pipe,
        }
    }

    pub fn release(&mut self, pipe: SplicePipe) {
        self.idle.push(pipe);
    }

    fn create(&self) -> Option<SplicePipe> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).ok()?;
        // If this fails, the pipe keeps its default size, which is only slower.
        let _ = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32));
        Some(SplicePipe { reader, writer, buffered_bytes: 0, _live_count: self.live_count.clone() })
    }
}
