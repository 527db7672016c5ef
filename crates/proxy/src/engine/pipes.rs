//! Pipes for `splice`. A connection has one only while bytes are in it, so idle ones cost no descriptors.

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

const SIZE: usize = 1 << 20;
/// An ordinary user's pipes may hold 64 MiB in all. Connections that find none free copy their bytes.
const MOST: usize = 32;

pub struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
    pub held: usize,
    _census: Rc<()>,
}

impl Pipe {
    pub fn fill_from(&mut self, source: impl AsFd) -> io::Result<usize> {
        self.held = splice(source, None, &self.writer, None, SIZE, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        Ok(self.held)
    }

    pub fn drain_to(&mut self, sink: impl AsFd) -> io::Result<usize> {
        let moved = splice(&self.reader, None, sink, None, self.held, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        self.held -= moved;
        Ok(moved)
    }
}

#[derive(Default)]
pub struct Pipes {
    idle: Vec<Pipe>,
    /// Has a clone in each pipe.
    census: Rc<()>,
}

impl Pipes {
    pub fn take(&mut self) -> Option<Pipe> {
        self.idle.pop().or_else(|| (Rc::strong_count(&self.census) <= MOST).then(|| self.make())?)
    }

    pub fn give_back(&mut self, pipe: Pipe) {
        self.idle.push(pipe);
    }

    fn make(&self) -> Option<Pipe> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).ok()?;
        // A pipe of the usual size is only slower.
        let _ = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(SIZE as i32));
        Some(Pipe { reader, writer, held: 0, _census: self.census.clone() })
    }
}
