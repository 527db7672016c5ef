//! `faultload export`, which prints the history of a service experiment in Jepsen's format.

use super::CliExitStatus;
use anyhow::{Context, Result, bail, ensure};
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
    /// The workload whose history is printed, if the experiment has several
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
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
        let workloads = file.workload_names()?;
        match &self.workload {
            Some(_) if workloads.is_empty() => bail!("{name} has no [workloads.NAME]; leave out --workload"),
            Some(workload) if workloads.contains(workload) => {}
            _ => ensure!(workloads.is_empty(), "choose a workload of {name} with --workload: {}", workloads.join(", ")),
        }
        let history = report::jepsen_history(&file, self.workload.as_deref()).with_context(|| name.to_string())?;
        report::write_to_stdout(history.as_bytes())?;
        Ok(CliExitStatus::Success)
    }
}
