//! `faultload clean`, which undoes the faults that killed runs have left on external nodes.

use super::{CliExitStatus, print, print_error};
use anyhow::Result;
use clap::Args;
use node::external::UndoJournalEntryResult;

/// Undoes the faults that killed runs have left on containers, systemd units and processes
#[derive(Args)]
pub struct CleanArgs {
    /// List what would be undone, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Drop from the undo journal whatever cannot be undone, after you have repaired it yourself
    #[arg(long, conflicts_with = "dry_run")]
    forget: bool,
}

impl CleanArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let outcomes = node::external::clean(!self.dry_run, self.forget)?;
        if outcomes.is_empty() {
            print("There is nothing to undo.\n")?;
        }
        let state = if self.dry_run { "to do" } else { "done" };
        for UndoJournalEntryResult { description, error } in &outcomes {
            match error {
                None => print(format!("{state}  {}\n", report::escape_control(description)))?,
                Some(error) if self.forget => print_error(&format!("forgot {description}: {error}")),
                Some(error) => {
                    print_error(&format!("{description}: {error}; try again, or see to it yourself and add --forget"))
                }
            }
        }
        let is_clean = self.forget || outcomes.iter().all(|outcome| outcome.error.is_none());
        Ok(if is_clean { CliExitStatus::Success } else { CliExitStatus::CouldNotRun })
    }
}
