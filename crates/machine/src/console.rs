//! A machine's serial console.

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// A machine that has gone wild may print for ever. Beyond this only the latest is kept.
const MAX_TEXT_LENGTH: usize = 16 << 20;

/// Whether any of them is, within `patience`.
pub fn poll_readable(all: &[BorrowedFd], timeout: Duration) -> Result<bool> {
    let mut all: Vec<_> = all.iter().map(|&it| PollFd::new(it, PollFlags::POLLIN)).collect();
    loop {
        match ppoll(&mut all, Some(timeout.into()), None) {
            Err(nix::Error::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

pub struct SerialConsole {
    /// A socket or a device.
    stream: File,
    /// Without carriage returns. A byte that is not ASCII is written as `\xNN`, so that no two outputs look alike.
    pub text: String,
    pub is_closed: bool,
}

impl SerialConsole {
    pub fn new(stream: impl Into<OwnedFd>) -> Self {
        Self { stream: stream.into().into(), text: String::new(), is_closed: false }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_closed).then(|| self.stream.as_fd())
    }

    /// Takes what has come, and says whether anything has.
    pub fn read_available(&mut self) -> Result<bool> {
        let (mut bytes, mut pieces) = ([0; 16 << 10], 0);
        while pieces < 256 && !self.is_closed && poll_readable(&[self.stream.as_fd()], Duration::ZERO)? {
            let length = self.stream.read(&mut bytes).unwrap_or(0);
            for &byte in bytes[..length].iter().filter(|&&byte| byte != b'\r') {
                if byte.is_ascii() { self.text.push(byte.into()) } else { self.text += &format!("\\x{byte:02x}") }
            }
            (self.is_closed, pieces) = (length == 0, pieces + 1);
        }
        if self.text.len() > MAX_TEXT_LENGTH {
            self.text.replace_range(MAX_TEXT_LENGTH / 2..MAX_TEXT_LENGTH * 3 / 4, "\n[left out]\n");
        }
        Ok(pieces > 0)
    }

    pub fn send_input(&mut self, text: &str) -> Result<()> {
        Ok(self.stream.write_all(text.as_bytes())?)
    }

    /// To follow a message.
    pub fn tail(&self) -> String {
        let lines: Vec<_> = self.text.lines().filter(|line| !line.trim().is_empty()).collect();
        let tail: String =
            lines[lines.len().saturating_sub(12)..].iter().map(|line| format!("\n    {line:.200}")).collect();
        if tail.is_empty() { "its console is empty".into() } else { format!("its console ends:{tail}") }
    }
}
