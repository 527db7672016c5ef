//! Calls a scheduler's own command-line client, so that the user's settings and credentials apply.

use anyhow::{Context, Result, bail};
use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;

/// What it put out, and what it warned of.
pub fn run_client(command: &mut Command, input: &[u8]) -> Result<(String, String)> {
    let name = command.get_program().to_string_lossy().into_owned();
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child =
        child.with_context(|| format!("cannot run {name}; install it, or run this on a machine that has it"))?;
    let stdin = child.stdin.take();
    let output = thread::scope(|scope| {
        // One that does not read it all has failed, and says why.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output()
    })?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let words = stderr.lines().next_back().unwrap_or_default().chars().take(1000).collect();
    if !output.status.success() {
        bail!("{name} failed: {}", if stderr.is_empty() { output.status.to_string() } else { words });
    }
    Ok((String::from_utf8_lossy(&output.stdout).into_owned(), words))
}
