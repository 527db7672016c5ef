//! A file for each command.

pub mod doctor;
pub mod inject;
pub mod judge;
pub mod query;
pub mod replay;

use anyhow::{Context, Result};
use std::io::{self, Write};

pub enum Status {
    Held = 0,
    ExpectationFailed = 1,
    CouldNotRun = 2,
    NoVerdict = 3,
    /// As a shell reports a command that Ctrl-C ended.
    Interrupted = 130,
}

/// Writes to stdout. A reader that has seen enough, such as `head`, is no error.
fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

fn print_json(value: &serde_json::Value) -> Result<()> {
    print(format!("{value:#}\n"))
}
