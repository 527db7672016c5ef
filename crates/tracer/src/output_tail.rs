//! Reads and quotes the end of a process's output, where it says why it stopped.

use anyhow::Result;
use std::fs::File;
use std::os::unix::fs::FileExt;

const TAIL_BYTES: u64 = 1000;
const MAX_QUOTED_LINES: usize = 10;

/// Returns the end of a file as text, or `None` if the file is empty.
pub fn file_tail(file: &File) -> Result<Option<String>> {
    let length = file.metadata()?.len();
    let mut end = vec![0; length.min(TAIL_BYTES) as usize];
    file.read_exact_at(&mut end, length.saturating_sub(TAIL_BYTES))?;
    Ok((length > 0).then(|| String::from_utf8_lossy(&end).replace('\0', "\u{fffd}")))
}

/// Returns the last lines of an output as the end of an error message, or an empty string if there are none.
pub fn quote_last_lines(output: Option<&str>) -> String {
    let lines: Vec<_> = output.unwrap_or_default().lines().filter(|line| !line.trim().is_empty()).collect();
    match lines[lines.len().saturating_sub(MAX_QUOTED_LINES)..] {
        [] => String::new(),
        [line] => format!("; it said: {line}"),
        ref last => format!("; it said:\n    {}", last.join("\n    ")),
    }
}
