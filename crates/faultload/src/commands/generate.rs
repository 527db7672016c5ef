//! The `completions` and `manual` commands, which generate files from the definition of the command line.

use super::{CliExitStatus, print};
use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;
use std::fs;
use std::path::PathBuf;

/// Prints the script with which a shell completes faultload's commands and options
#[derive(Args)]
#[command(after_help = "Try: source <(faultload completions bash)")]
pub struct ShellCompletionsArgs {
    /// The shell that the script is for
    shell: Shell,
}

/// Writes the man pages: faultload.1, and one for each command
#[derive(Args)]
#[command(after_help = "Try: faultload manual ~/.local/share/man/man1")]
pub struct ManPagesArgs {
    /// The directory to write the pages to
    directory: PathBuf,
}

impl ShellCompletionsArgs {
    pub fn run(self, tool: Command) -> Result<CliExitStatus> {
        // clap's generators would also offer the hidden commands, which only faultload itself runs.
        let shown = tool.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
        let mut tool = Command::new("faultload").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut tool, "faultload", &mut script);
        print(script)?;
        Ok(CliExitStatus::Success)
    }
}

impl ManPagesArgs {
    pub fn run(self, tool: Command) -> Result<CliExitStatus> {
        fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(tool, &self.directory))
            .with_context(|| format!("cannot write to {}", self.directory.display()))?;
        Ok(CliExitStatus::Success)
    }
}
