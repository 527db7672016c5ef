//! Writes the commands' output to stdout and their errors to stderr.

use anyhow::{Context, Result};
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;

/// Puts clap's message about a mistake in the arguments on one line, without its `error:` prefix and its usage text.
pub fn clap_error_summary(error: &clap::Error) -> String {
    let text = error.to_string();
    let reason =
        text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more information"));
    reason.flat_map(str::split_whitespace).skip(1).collect::<Vec<_>>().join(" ")
}

/// Writes an error to stderr with its control characters escaped. Only a line that is indented by four spaces, such
/// as a quote from a node's log, stays a line of its own.
pub fn print_error(text: &str) {
    eprintln!("faultload: {}", text.split("\n    ").map(report::escape_control).collect::<Vec<_>>().join("\n    "));
}

/// Whether stdout and stderr lead to the same terminal, pipe or file.
pub fn stderr_is_stdout() -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity("/proc/self/fd/1").is_some_and(|stdout| identity("/proc/self/fd/2") == Some(stdout))
}

/// Writes text to stdout. It is no error if the reader, such as `head`, has closed the pipe.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    print_with(|stdout| stdout.write_all(text.as_ref()))
}

/// Lets `write` fill a buffered stdout, and flushes it. It is no error if the reader has closed the pipe.
pub fn print_with(write: impl FnOnce(&mut io::BufWriter<io::StdoutLock>) -> io::Result<()>) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    let written = write(&mut stdout).and_then(|()| stdout.flush());
    // Dropping the writer as a whole would retry a failed write, so its buffer is taken out and discarded.
    drop(stdout.into_parts());
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

pub fn print_json(value: &serde_json::Value) -> Result<()> {
    print(format!("{value:#}\n"))
}

/// Formats a path so that it is safe to print and can be pasted into a shell.
pub fn shell_path(path: &std::path::Path) -> Result<String> {
    Ok(report::escape_control(&shlex::try_quote(&path.to_string_lossy())?))
}
