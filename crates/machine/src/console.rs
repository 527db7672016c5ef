//! A machine's serial console.

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// The most console output that is kept, since a faulted machine may print forever. Beyond it, a part is cut out of the
/// middle.
const MAX_TEXT_LENGTH: usize = 16 << 20;
/// The most reads in one call of [`SerialConsole::read_available`], which must return even if the output never pauses.
const MAX_READS_AT_ONCE: usize = 256;
/// The number of console lines that an error message quotes.
const TAIL_LINES: usize = 12;

/// Waits up to `timeout` for any of the descriptors to become readable, and returns whether one did.
pub fn poll_readable(descriptors: &[BorrowedFd], timeout: Duration) -> Result<bool> {
    let mut polled: Vec<_> = descriptors.iter().map(|&descriptor| PollFd::new(descriptor, PollFlags::POLLIN)).collect();
    loop {
        match ppoll(&mut polled, Some(timeout.into()), None) {
            Err(nix::Error::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// The connection to a machine's serial console, with the output that has been received on it.
pub struct SerialConsole {
    /// The socket or serial device that carries the console.
    stream: File,
    /// The output so far, without carriage returns. A byte that is not ASCII is stored as `\xNN`, so that corrupted
    /// bytes stay distinguishable.
    pub text: String,
    pub is_closed: bool,
}

impl SerialConsole {
    pub fn new(stream: impl Into<OwnedFd>) -> Self {
        Self { stream: stream.into().into(), text: String::new(), is_closed: false }
    }

    /// Returns the descriptor to poll for more output, unless the console has closed.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_closed).then(|| self.stream.as_fd())
    }

    /// Appends the output that has arrived to [`text`](Self::text) without blocking, and returns whether the console
    /// was readable.
    pub fn read_available(&mut self) -> Result<bool> {
        let mut bytes = [0; 16 << 10];
        let mut reads = 0;
        while reads < MAX_READS_AT_ONCE && !self.is_closed && poll_readable(&[self.stream.as_fd()], Duration::ZERO)? {
            // An error means that QEMU has exited or the device is unplugged. The session reports either as it should.
            let length = self.stream.read(&mut bytes).unwrap_or(0);
            for &byte in bytes[..length].iter().filter(|&&byte| byte != b'\r') {
                if byte.is_ascii() { self.text.push(byte.into()) } else { self.text += &format!("\\x{byte:02x}") }
            }
            self.is_closed = length == 0;
            reads += 1;
        }
        if self.text.len() > MAX_TEXT_LENGTH {
            self.text.replace_range(MAX_TEXT_LENGTH / 2..MAX_TEXT_LENGTH * 3 / 4, "\n[left out]\n");
        }
        Ok(reads > 0)
    }

    pub fn send_input(&mut self, text: &str) -> Result<()> {
        Ok(self.stream.write_all(text.as_bytes())?)
    }

    /// Quotes the last lines of the output, as the end of an error message.
    pub fn tail(&self) -> String {
        let lines: Vec<_> = self.text.lines().filter(|line| !line.trim().is_empty()).collect();
        let tail: String =
            lines[lines.len().saturating_sub(TAIL_LINES)..].iter().map(|line| format!("\n    {line:.200}")).collect();
        if tail.is_empty() { "its console is empty".into() } else { format!("its console ends:{tail}") }
    }
}
