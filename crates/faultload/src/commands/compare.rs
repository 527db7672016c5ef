use super::{CliExitStatus, print, print_json};
use anyhow::Result;
use clap::Args;
use report::RunComparison;
use results::ResultsFile;
use std::path::PathBuf;

/// Sets runs, or one file's variants, side by side, and names the differences that are significant
#[derive(Args)]
pub struct CompareArgs {
    /// Results files, all of campaigns or all of service experiments
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// What the others are compared with [default: the first]
    #[arg(long, value_name = "NAME")]
    baseline: Option<String>,
    /// Just these, in this order
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    only: Vec<String>,
    /// Exit 1 if any is worse than the baseline
    #[arg(long)]
    gate: bool,
    /// Print the comparison as JSON
    #[arg(long)]
    json: bool,
}

impl CompareArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let mut files = self.files.iter().map(|path| ResultsFile::open(path)).collect::<Result<Vec<_>>>()?;
        let comparison = RunComparison::from_files(&mut files, &self.only, self.baseline.as_deref())?;
        if self.json { print_json(&comparison.json()) } else { print(comparison.text()) }?;
        let regressions = if self.gate { comparison.regressions() } else { Vec::new() };
        regressions.iter().for_each(|regression| super::print_error(regression));
        Ok(if regressions.is_empty() { CliExitStatus::Success } else { CliExitStatus::ExpectationFailed })
    }
}
