use super::{Status, print, print_json};
use anyhow::Result;
use clap::Args;
use results::ResultsFile;
use serde_json::json;
use std::path::PathBuf;

/// Runs one injection again: the fault, its source line, and how the results differ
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
        let file = ResultsFile::open(&self.file)?;
        let recorded = file.query(&format!("SELECT fault, outcome FROM injections WHERE id = {}", self.id))?;
        if self.gdb {
            let fault = report::printable(recorded.text(0, "fault").unwrap_or("not yet injected"));
            return campaign::Replay::debug(&file, self.id, || eprintln!("fault {}: {fault}", self.id))
                .map(|()| Status::Held);
        }
        let campaign::Replay { row, instructions, differences } = campaign::Replay::of(&file, self.id)?;
        if self.json {
            let mut shown = json!(row);
            shown["instructions_after"] = json!(instructions);
            shown["differences"] = json!(differences);
            print_json(&shown)?;
        } else {
            print(report::describe_injection(&row, instructions, &differences))?;
        }
        let Some(other) = recorded.text(0, "outcome").filter(|outcome| *outcome != row.outcome.name()) else {
            return Ok(Status::Held);
        };
        eprintln!("faultload: the campaign recorded {other} for this fault, so it does not repeat");
        Ok(Status::ExpectationFailed)
    }
}
