//! A file for each command.

pub mod clean;
pub mod compare;
pub mod doctor;
pub mod generate;
pub mod init;
pub mod inject;
pub mod judge;
pub mod merge;
mod provenance;
pub mod proxy;
pub mod query;
pub mod replay;
pub mod report;
pub mod run;
pub mod task;
pub mod ui;
pub mod validate;

use anyhow::{Context, Result};
use std::io::{self, Write};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CliExitStatus {
    Success = 0,
    ExpectationFailed = 1,
    CouldNotRun = 2,
    NoVerdict = 3,
    /// As a shell reports a command that Ctrl-C ended.
    Interrupted = 130,
}

/// The reason for a mistake in the arguments, without the usage.
pub fn clap_error_summary(error: &clap::Error) -> String {
    let text = error.to_string();
    let reason =
        text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more information"));
    reason.flat_map(str::split_whitespace).skip(1).collect::<Vec<_>>().join(" ")
}

/// Whether all the conditions hold. Says which do not, and adds them all to the file and the `summary`.
fn check_expectations(
    file: &results::ResultsFile,
    conditions: &[String],
    summary: &mut serde_json::Value,
) -> Result<bool> {
    let held = conditions.iter().map(|condition| file.expectation_holds(condition)).collect::<Result<Vec<_>>>()?;
    file.record_expectations(&conditions.iter().cloned().zip(held.iter().copied()).collect::<Vec<_>>())?;
    let whose =
        if file.variant() == results::DEFAULT_VARIANT { String::new() } else { format!(" in {}", file.variant()) };
    for (condition, _) in conditions.iter().zip(&held).filter(|(_, held)| !**held) {
        print_error(&format!("expected {condition}, which does not hold{whose}"));
    }
    let described =
        conditions.iter().zip(&held).map(|(condition, held)| serde_json::json!({"condition": condition, "held": held}));
    summary["expectations"] = described.collect();
    Ok(!held.contains(&false))
}

/// Writes to stderr. Only an indented line, such as one of a node's log, stays a line of its own.
pub fn print_error(text: &str) {
    eprintln!("faultload: {}", text.split("\n    ").map(::report::escape_control).collect::<Vec<_>>().join("\n    "));
}

/// Writes to stdout. A reader that has seen enough, such as `head`, is no error.
fn print(text: impl AsRef<[u8]>) -> Result<()> {
    print_with(|stdout| stdout.write_all(text.as_ref()))
}

fn print_with(write: impl FnOnce(&mut io::BufWriter<io::StdoutLock>) -> io::Result<()>) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    let written = write(&mut stdout).and_then(|()| stdout.flush());
    // Dropping it would try a failed write again.
    drop(stdout.into_parts());
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

fn print_json(value: &serde_json::Value) -> Result<()> {
    print(format!("{value:#}\n"))
}
