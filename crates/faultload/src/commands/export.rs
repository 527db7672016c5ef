//! `faultload export`, which prints the history of a service experiment in Jepsen's format.

use super::CliExitStatus;
use anyhow::{Context, Result, ensure};
use clap::Args;
use results::ResultsFile;
use std::path::PathBuf;

/// Prints the history of an experiment's workload in Jepsen's format, for judge, Elle or Knossos
#[derive(Args)]
pub struct ExportHistoryArgs {
    /// The results file of the experiment
    file: PathBuf,
    /// The run whose history is printed, if the file has several
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
}

impl ExportHistoryArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let mut file = ResultsFile::open(&self.file)?;
        let name = self.file.display();
        ensure!(
            file.is_service(),
            "{name} holds a campaign, which has no history; give the results of `faultload run`"
        );
        let variants = file.variants()?;
        let only = variants.first().filter(|_| variants.len() == 1);
        let variant = self.variant.as_ref().or(only);
        file.select_variant(
            variant.with_context(|| format!("choose a run of {name} with --variant: {}", variants.join(", ")))?,
        )?;
        report::write_to_stdout(report::jepsen_history(&file).with_context(|| name.to_string())?.as_bytes())?;
        Ok(CliExitStatus::Success)
    }
}
