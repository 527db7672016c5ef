//! Starts `faultload` commands as child processes, so that the page checks and runs experiments as a terminal does.

use crate::blocking::run_blocking;
use crate::validation::EditorValidationResult;
use anyhow::{Context, Result, bail, ensure};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// The time limit for checking an experiment, after which the process that checks it is killed.
const VALIDATION_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The path of the running `faultload` binary, from which child processes are started.
pub struct FaultloadExecutable(PathBuf);

impl FaultloadExecutable {
    pub fn current() -> Result<Self> {
        std::env::current_exe().map(Self).context("cannot find this program's own file")
    }

    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(&self.0);
        command.arg(subcommand).stdin(Stdio::null());
        command
    }

    /// Runs `faultload validate` on `text` as if that were the content of the file at `path`.
    pub async fn validate(&self, path: &Path, text: &str) -> Result<EditorValidationResult> {
        // The directory of a new experiment does not exist until the experiment is saved.
        let has_directory = path.parent().is_some_and(Path::is_dir);
        let path = if has_directory { path } else { Path::new(path.file_name().unwrap_or_default()) };
        let mut input = tempfile::tempfile()?;
        input.write_all(text.as_bytes())?;
        input.rewind()?;
        let mut output = tempfile::tempfile()?;
        let mut errors = tempfile::tempfile()?;
        let mut command = self.command("validate");
        command.args(["--stdin", "--for-editor", "--"]).arg(path);
        command.stdin(input).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        let child = command.spawn().context("cannot start faultload validate")?;
        let deadline = Instant::now() + VALIDATION_TIMEOUT;
        // A thread does the waiting, so that the child is killed even if the browser has dropped the request.
        let status = run_blocking(move || wait_or_kill(child, deadline)).await?;
        ensure!(status.success(), "faultload validate has failed ({status}): {}", read_back(&mut errors)?.trim());
        serde_json::from_str(&read_back(&mut output)?).context("cannot read the answer of faultload validate")
    }
}

/// Reads, from its start, a file that a child process has written.
fn read_back(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    io::read_to_string(file)
}

fn wait_or_kill(mut child: Child, deadline: Instant) -> Result<ExitStatus> {
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    child.kill()?;
    child.wait()?;
    bail!("the check takes over {VALIDATION_TIMEOUT:?}; does a query in the file never end?")
}
