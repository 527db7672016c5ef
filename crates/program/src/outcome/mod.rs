//! Decides the outcome of a faulted run from how it ended and what it left behind.
//!
//! A run's results are its stdout and the files that it changed. They are compared with those of the golden run, which
//! had no fault. [`classification`] turns that comparison and the run's ending into an outcome. A run that crashed,
//! hung or reported an error is also checked for two marks, `leaked` and `damaged`, in [`damage`].

mod check;
mod classification;
mod comparison;
mod damage;
mod guard_reports;
mod judge;
mod outputs;

pub use check::OutputCheckCommand;
pub use classification::RunStateAfterFault;
pub use comparison::OutputComparator;
pub use judge::{JudgedOutcome, OutcomeJudge};
pub use outputs::RunStdoutAndFileChanges;

use anyhow::Result;

/// Finds every mistake in a campaign's options that can be found without running the program.
pub fn validate_spec(spec: &models::ProgramCampaignSpec) -> Result<()> {
    spec.validate()?;
    OutputComparator::new(&spec.comparison, spec.directory.path()).map(drop)
}
