//! The `replay` command, which injects one fault of a stored campaign again.

use super::{CliExitStatus, print, print_json};
use anyhow::{Result, ensure};
use clap::Args;
use results::{InjectionOutcome, ResultsFile};
use serde::Deserialize;
use serde_json::json;
use std::path::PathBuf;

/// Runs one injection again, and shows the fault, its source line, how it spread, and how the results differ
#[derive(Args)]
pub struct ReplayArgs {
    /// A results file; its command is run, so trust it as you would a script
    file: PathBuf,
    /// The injection's id
    id: u64,
    /// Open gdb, stopped at the faulted instruction
    #[arg(long, conflicts_with = "json")]
    gdb: bool,
    /// For kill and power-loss, the new directory that gets the files of the state [default: one in $TMPDIR]
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "gdb")]
    into: Option<PathBuf>,
    /// Print the injection as JSON
    #[arg(long)]
    json: bool,
}

/// The fault and the outcome that a campaign recorded for one injection.
#[derive(Deserialize)]
struct RecordedFaultAndOutcome {
    fault: String,
    outcome: InjectionOutcome,
}

impl ReplayArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let mut file = ResultsFile::open(&self.file)?;
        let number = file.select_variant_of_fault(self.id)?;
        let recorded: Option<RecordedFaultAndOutcome> =
            file.optional_row(&format!("SELECT fault, outcome FROM injections WHERE id = {}", self.id))?;
        let is_machine = machine::is_machine_campaign(&file);
        if self.gdb {
            ensure!(!is_machine, "--gdb is for programs, and this is a campaign on a machine");
            let fault = report::escape_control(recorded.as_ref().map_or("not yet injected", |row| &row.fault));
            program::debug(&file, number, || eprintln!("fault {}: {fault}", self.id))?;
            return Ok(CliExitStatus::Success);
        }
        ensure!(!is_machine || self.into.is_none(), "--into is for programs, and this is a campaign on a machine");
        let mut replayed = match is_machine {
            true => machine::replay(&file, number)?,
            false => program::replay(&file, number, self.into.as_deref())?,
        };
        replayed.row.id = self.id;
        if self.json {
            print_json(&json!(replayed))?;
        } else {
            print(report::describe_injection(&replayed))?;
        }
        let Some(recorded) = recorded.filter(|recorded| recorded.outcome != replayed.row.outcome) else {
            return Ok(CliExitStatus::Success);
        };
        let outcome = recorded.outcome.name();
        if !file.expectation_holds("repeatable")? {
            eprintln!("faultload: the campaign recorded {outcome} for this fault, but it is not a repeatable one");
            return Ok(CliExitStatus::Success);
        }
        eprintln!("faultload: the campaign recorded {outcome} for this fault, so it does not repeat");
        Ok(CliExitStatus::ExpectationFailed)
    }
}
