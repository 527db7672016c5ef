//! The command line, which checks and runs experiments for the page just as it does for a terminal.

use anyhow::{Context, Result, bail};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// SQL that is half typed can run for ever.
const VALIDATION_TIMEOUT: Duration = Duration::from_secs(20);

pub struct FaultloadExecutable(PathBuf);

impl FaultloadExecutable {
    pub fn current() -> Result<Self> {
        std::env::current_exe().map(Self).context("cannot find this program's own file")
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(&self.0);
        command.arg(name).stdin(Stdio::null());
        command
    }

    /// What `text` would be as the file at `path`, or its first mistake.
    pub async fn validate(&self, path: &Path, text: &str) -> Result<Result<String, String>> {
        // Its directory may be still to come.
        let is_placed = path.parent().is_some_and(Path::is_dir);
        let path = if is_placed { path } else { Path::new(path.file_name().unwrap_or_default()) };
        let (mut input, mut output) = (tempfile::tempfile()?, tempfile::tempfile()?);
        input.write_all(text.as_bytes()).and_then(|()| input.rewind())?;
        let mut command = self.command("validate");
        command.args(["--stdin", "--"]).arg(path).stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let (mut child, start) = (command.spawn().context("cannot start faultload validate")?, Instant::now());
        // On a thread, so that it is ended even if the page that asked has gone.
        let status = crate::run_blocking(move || {
            while start.elapsed() < VALIDATION_TIMEOUT {
                if let Some(status) = child.try_wait()? {
                    return Ok(status);
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            child.kill().and_then(|()| child.wait())?;
            bail!("the check takes over {VALIDATION_TIMEOUT:?}; does a query in the file never end?")
        });
        let is_valid = status.await?.success();
        let said = output.rewind().and_then(|()| std::io::read_to_string(output))?;
        let said = said.trim().trim_start_matches("faultload: ");
        let said = said.strip_prefix(&format!("{}: ", path.display())).unwrap_or(said).to_owned();
        Ok(if is_valid { Ok(said) } else { Err(said) })
    }
}
