//! `--check`: a command of the user's decides whether a run's results are right.

use crate::shell::{SandboxedShellCommand, ShellCommandOutput};
use anyhow::{Result, bail};
use linux::memory::proc_fd_path;
use sandbox::OverlayTree;
use std::time::Duration;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// The shell command of `--check`, which runs in a sandboxed copy of a run's files and exits with 0 if they are right.
pub struct OutputCheckCommand {
    pub command: String,
    /// A file tree that no run has changed, which the command sees as `$BEFORE`.
    pub initial_tree: OverlayTree,
    pub timeout: Duration,
}

impl OutputCheckCommand {
    /// Runs the command on a run's results. Returns `None` if they are right. Otherwise returns the command's last line
    /// of output after a colon, or an empty string if it printed nothing.
    pub fn run(
        &self,
        launcher: &ProgramLauncher,
        actual: &SandboxedRunFiles,
        golden: &SandboxedRunFiles,
    ) -> Result<Option<String>> {
        self.run_in(launcher, &actual.copy(true)?, golden)
    }

    /// Runs the command like [`Self::run`], in files that it may change.
    pub fn run_in(
        &self,
        launcher: &ProgramLauncher,
        scratch: &SandboxedRunFiles,
        golden: &SandboxedRunFiles,
    ) -> Result<Option<String>> {
        let command = SandboxedShellCommand {
            script: &self.command,
            arguments: &[],
            exposed_paths: &[
                ("GOLDEN", golden.tree.outer_path(&launcher.directory)),
                ("BEFORE", self.initial_tree.outer_path(&launcher.directory)),
                ("GOLDEN_STDOUT", proc_fd_path(&*golden.stdout)),
            ],
            reads_run_stdout: true,
            timeout: self.timeout,
        };
        let ShellCommandOutput { status, last_message: message, .. } = command.run(launcher, scratch)?;
        match status.map(|status| (status.code(), status)) {
            Some((Some(0), _)) => Ok(None),
            Some((Some(1), _)) => Ok(Some(message)),
            Some((_, status)) => {
                bail!("--check must exit 0 for right or 1 for wrong, but ended with {status}{message}")
            }
            None => bail!("--check did not end within {:?}; allow it more with --golden-timeout", self.timeout),
        }
    }
}
