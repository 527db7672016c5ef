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
        self.interpret(self.execute(launcher, &actual.copy(true)?, golden)?)
    }

    /// Runs the command in files that it may change.
    pub fn execute(
        &self,
        launcher: &ProgramLauncher,
        scratch: &SandboxedRunFiles,
        golden: &SandboxedRunFiles,
    ) -> Result<ShellCommandOutput> {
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
        command.run(launcher, scratch)
    }

    /// Returns the command's last message if it has found the results wrong. Fails if it has given no verdict.
    pub fn interpret(&self, output: ShellCommandOutput) -> Result<Option<String>> {
        let ShellCommandOutput { status, last_message: message, .. } = output;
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
