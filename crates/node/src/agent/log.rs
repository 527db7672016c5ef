//! Reads the pipe that a node and its jobs write their output to.

use crate::protocol::MAX_WHOLE_LOG_LINE_BYTES;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};

/// The reading end of a node's log, which yields whole lines.
pub struct NodeLogReader {
    pipe: PipeReader,
    unfinished_line: Vec<u8>,
}

impl NodeLogReader {
    pub fn new(pipe: PipeReader) -> Self {
        Self { pipe, unfinished_line: Vec::new() }
    }

    /// Reads from the node's output pipe once, and returns the lines that this completes, which may be none. A line
    /// that has grown too long is returned unfinished.
    pub fn read_lines(&mut self) -> io::Result<String> {
        let mut bytes = [0; 64 << 10];
        let length = self.pipe.read(&mut bytes)?;
        self.unfinished_line.extend(&bytes[..length]);
        let total = self.unfinished_line.len();
        let whole = bytes[..length].iter().rposition(|&byte| byte == b'\n').map_or(0, |last| total - length + last + 1);
        Ok(self.take(if total - whole > MAX_WHOLE_LOG_LINE_BYTES { total } else { whole }))
    }

    /// Returns the text after the last line break, for when the node has ended.
    pub fn take_unfinished_line(&mut self) -> String {
        self.take(self.unfinished_line.len())
    }

    fn take(&mut self, length: usize) -> String {
        String::from_utf8_lossy(self.unfinished_line.drain(..length).as_slice()).into_owned()
    }
}

impl AsFd for NodeLogReader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}
