use super::{Status, print, print_json};
use anyhow::Result;
use clap::Args;
use results::ResultsFile;
use serde_json::json;
use std::path::PathBuf;

/// Runs one injection again: the fault, its source line, how it spread, and how the results differ
#[derive(Args)]
pub struct Replay {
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

impl Replay {
    pub fn run(self) -> Result<Status> {
        let mut file = ResultsFile::open(&self.file)?;
        let number = file.focus_on_fault(self.id)?;
        let recorded = file.query(&format!("SELECT fault, outcome FROM injections WHERE id = {}", self.id))?;
        let is_machine = machine::is_in(&file);
        anyhow::ensure!(!(is_machine && self.gdb), "--gdb is for programs, and this is a campaign on a machine");
        if self.gdb {
            let fault = report::printable(recorded.text(0, "fault").unwrap_or("not yet injected"));
            return campaign::debug(&file, number, || eprintln!("fault {}: {fault}", self.id)).map(|()| Status::Held);
        }
        let mut replayed = if is_machine { machine::replay(&file, number) } else { campaign::replay(&file, number) }?;
        replayed.row.id = self.id;
        if self.json {
            print_json(&json!(replayed))?;
        } else {
            print(report::describe_injection(&replayed))?;
        }
        let Some(other) = recorded.text(0, "outcome").filter(|outcome| *outcome != replayed.row.outcome.name()) else {
            return Ok(Status::Held);
        };
        if !file.holds("repeatable")? {
            eprintln!("faultload: the campaign recorded {other} for this fault, but it is not a repeatable one");
            return Ok(Status::Held);
        }
        eprintln!("faultload: the campaign recorded {other} for this fault, so it does not repeat");
        Ok(Status::ExpectationFailed)
    }
}
