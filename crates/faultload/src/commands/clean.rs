use super::{CliExitStatus, print, print_error};
use anyhow::Result;
use clap::Args;
use node::external::UndoOutcome;

/// Undoes what killed runs have left on containers, units and processes
#[derive(Args)]
pub struct CleanArgs {
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
    /// Drop whatever cannot be undone from the journal, once you have seen to it yourself
    #[arg(long, conflicts_with = "dry_run")]
    forget: bool,
}

impl CleanArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let all = node::external::clean(!self.dry_run, self.forget)?;
        if all.is_empty() {
            print("There is nothing to undo.\n")?;
        }
        for UndoOutcome { description: what, error } in &all {
            match error {
                None => print(format!(
                    "{}  {}\n",
                    if self.dry_run { "to do" } else { "done" },
                    report::escape_control(what)
                ))?,
                Some(error) if self.forget => print_error(&format!("forgot {what}: {error}")),
                Some(error) => {
                    print_error(&format!("{what}: {error}; try again, or see to it yourself and add --forget"))
                }
            }
        }
        Ok(if self.forget || all.iter().all(|it| it.error.is_none()) {
            CliExitStatus::Success
        } else {
            CliExitStatus::CouldNotRun
        })
    }
}
