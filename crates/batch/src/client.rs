//! Runs a scheduler's own command-line client, so that the user's settings and credentials apply.

use anyhow::{Context, Result, bail};
use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;

/// The most characters of a client's stderr that a message quotes.
const MAX_QUOTED_CHARS: usize = 1000;

/// What a scheduler's command-line client printed in a successful call.
pub struct SchedulerCommandOutput {
    pub stdout: String,
    /// The last line of the client's stderr, which is empty if it printed no warning.
    pub warning: String,
}

/// Runs a client with `input` on its stdin. If the client fails, the error quotes the last line of its stderr.
pub fn run_client(command: &mut Command, input: &[u8]) -> Result<SchedulerCommandOutput> {
    let name = command.get_program().to_string_lossy().into_owned();
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child =
        child.with_context(|| format!("cannot run {name}; install it, or run this on a machine that has it"))?;
    let stdin = child.stdin.take();
    let output = thread::scope(|scope| {
        // The write fails only if the client exits early, and then its exit status and stderr tell why.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output()
    })?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let last_line = stderr.lines().next_back().unwrap_or_default().chars().take(MAX_QUOTED_CHARS).collect();
    if !output.status.success() {
        bail!("{name} failed: {}", if stderr.is_empty() { output.status.to_string() } else { last_line });
    }
    Ok(SchedulerCommandOutput { stdout: String::from_utf8_lossy(&output.stdout).into_owned(), warning: last_line })
}
