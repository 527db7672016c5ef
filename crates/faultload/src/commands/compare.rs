//! `faultload compare`, which sets runs side by side and can fail on a regression.

use super::{CliExitStatus, print, print_error, print_json};
use anyhow::Result;
use clap::Args;
use report::RunComparison;
use results::ResultsFile;
use std::path::PathBuf;

/// Compares runs, or the variants in one file, and lists their statistically significant differences
#[derive(Args)]
pub struct CompareArgs {
    /// The results files, which must be all from campaigns or all from service experiments
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The run or variant that the others are compared with [default: the first]
    #[arg(long, value_name = "NAME")]
    baseline: Option<String>,
    /// Compare only these runs or variants, in this order
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    only: Vec<String>,
    /// Exit with status 1 if any run or variant is worse than the baseline, or else with 3 if any is inconclusive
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
        let findings = comparison.gate_findings();
        let mut status = CliExitStatus::Success;
        for (reasons, status_of_each) in [
            (&findings.regressions, CliExitStatus::ExpectationFailed),
            (&findings.inconclusive, CliExitStatus::NoVerdict),
        ] {
            for reason in reasons.iter().filter(|_| self.gate) {
                print_error(reason);
                status = status.worst(status_of_each);
            }
        }
        Ok(status)
    }
}
