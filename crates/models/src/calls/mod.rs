//! Faults of calls: system calls that fail or get bad parameters, and functions that return an error.

mod failures;
mod functions;
mod live_failures;
mod param;
mod profile;
mod request;
mod sampling;
mod signatures;
mod syscall;
mod syscall_fault;

pub use functions::{FunctionFaultModel, FunctionReturnFault};
pub use live_failures::LiveSyscallFailures;
pub use param::SyscallParameterModel;
pub use profile::{ObservedSyscall, SyscallProfile};
pub use syscall::SyscallFailureModel;
pub use syscall_fault::{PersistentSyscallFault, SyscallFault};

use super::{FaultModelName, PlannedFault};
use crate::globs::PathGlobs;
use crate::{CampaignSpec, FaultPersistence};
use anyhow::{Result, bail};
use failures::SyscallFailure;

/// A model whose faults follow from the system calls of the golden run.
pub trait SyscallFaultModel {
    fn faults(&self, call: &ObservedSyscall) -> Vec<PlannedFault>;
}

fn path_globs(spec: &CampaignSpec) -> Result<PathGlobs> {
    PathGlobs::new("--path", &spec.calls.paths, spec.directory.path())
}

/// Whether a call fails just once (false), from then on (true), or both.
fn persistence_modes(spec: &CampaignSpec) -> &'static [bool] {
    match spec.persistence {
        None => &[false, true],
        Some(FaultPersistence::Permanent) => &[true],
        Some(_) => &[false],
    }
}

/// Finds what is wrong without running anything. Only a run tells which functions there are.
pub fn validate_call_options(spec: &CampaignSpec) -> Result<()> {
    let unknown = spec.calls.names.iter().find(|name| signatures::families_named(name).is_empty());
    if let Some(name) = unknown.filter(|_| !spec.has_model(FaultModelName::Call)) {
        let advice = input::did_you_mean(name, signatures::names().map(String::from));
        let advice = advice.unwrap_or("give a system call, or io; a function needs --model call".into());
        bail!("--calls: {name} is no system call that can be faulted; {advice}");
    }
    SyscallFailure::from_spec(spec)?;
    functions::parse_return_values(spec)?;
    path_globs(spec).map(drop)
}
