//! Decides the outcome of a faulted run from how it ended and what it left behind.
//!
//! A run's results are its stdout and the files that it changed. They are compared with those of the golden run, which
//! had no fault. [`classification`] turns that comparison and the run's ending into an outcome. A run that crashed,
//! hung or reported an error is also checked for two marks, `leaked` and `damaged`, in [`damage`].
//!
//! Not every difference is wrong data. [`harmless`] knows leftovers, caches and time stamps, and [`stores`] judges
//! databases and repositories by their content. With the warnings that [`messages`] finds and the reports that
//! [`memory_errors`] recognises, this gives the run its severity as a finding.

#![forbid(unsafe_code)]

mod check;
mod classification;
mod comparison;
mod compressed;
mod damage;
mod file_roles;
mod guard_reports;
mod harmless;
mod judge;
mod memory_errors;
mod messages;
mod numbers;
mod outputs;
mod shell;
mod stores;

pub use check::OutputCheckCommand;
pub use classification::RunStateAfterFault;
pub use comparison::OutputComparator;
pub use file_roles::{ProgramFileRoles, has_lock_name, has_log_name, has_pid_name, has_temporary_name};
pub use harmless::{FailedCallTraits, FaultedRunTiming};
pub use judge::{EndedFaultedRun, JudgedGoldenRun, JudgedOutcome, OutcomeJudge};
pub use outputs::RunStdoutAndFileChanges;
pub use shell::{SandboxedShellCommand, ShellCommandOutput};
pub use stores::{
    BLIND_STATE_NOTE, ContentJudgedStores, DataStoreAssessment, DataStoreCondition, DataStoreReading, database_files,
    ensure_state_is_usable, state_difference,
};

use anyhow::Result;

/// Finds every mistake in a campaign's options that can be found without running the program.
pub fn validate_spec(spec: &models::ProgramCampaignSpec) -> Result<()> {
    spec.validate()?;
    OutputComparator::new(&spec.comparison, spec.directory.path()).map(drop)
}
