use super::{CliExitStatus, print, print_json};
use anyhow::Result;
use clap::Args;
use results::ResultsFile;
use serde_json::json;
use std::path::PathBuf;

/// Runs one injection again: the fault, its source line, how it spread, and how the results differ
#[derive(Args)]
pub struct ReplayArgs {
    /// A results file; its command is run, so trust it as you would a script
    file: PathBuf,
    /// The injection's id
    id: u64,
    /// Open gdb, stopped at the faulted instruction
    #[arg(long, conflicts_with = "json")]
    gdb: bool,
    /// Print the injection as JSON
    #[arg(long)]
    json: bool,
}

impl ReplayArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let mut file = ResultsFile::open(&self.file)?;
        let number = file.select_variant_of_fault(self.id)?;
        let recorded = file.query(&format!("SELECT fault, outcome FROM injections WHERE id = {}", self.id))?;
        let is_machine = machine::is_machine_campaign(&file);
        anyhow::ensure!(!(is_machine && self.gdb), "--gdb is for programs, and this is a campaign on a machine");
        if self.gdb {
            let fault = report::escape_control(recorded.text(0, "fault").unwrap_or("not yet injected"));
            return program::debug(&file, number, || eprintln!("fault {}: {fault}", self.id))
                .map(|()| CliExitStatus::Success);
        }
        let mut replayed = if is_machine { machine::replay(&file, number) } else { program::replay(&file, number) }?;
        replayed.row.id = self.id;
        if self.json {
            print_json(&json!(replayed))?;
        } else {
            print(report::describe_injection(&replayed))?;
        }
        let Some(other) = recorded.text(0, "outcome").filter(|outcome| *outcome != replayed.row.outcome.name()) else {
            return Ok(CliExitStatus::Success);
        };
        if !file.expectation_holds("repeatable")? {
            eprintln!("faultload: the campaign recorded {other} for this fault, but it is not a repeatable one");
            return Ok(CliExitStatus::Success);
        }
        eprintln!("faultload: the campaign recorded {other} for this fault, so it does not repeat");
        Ok(CliExitStatus::ExpectationFailed)
    }
}
