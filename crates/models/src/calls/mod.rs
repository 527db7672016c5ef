//! Models of faults in calls: system calls that fail or get bad parameters, and functions that return an error.

mod failures;
mod function_fault;
mod functions;
mod live_failures;
mod options;
mod param;
mod profile;
mod request;
mod sampling;
mod signatures;
mod syscall;
mod syscall_fault;

pub use function_fault::FunctionReturnFault;
pub use functions::FunctionFaultModel;
pub use live_failures::LiveSyscallFailures;
pub use param::SyscallParameterModel;
pub use profile::{IdentifiedSyscall, ObservedSyscall, SyscallFaultModel, SyscallProfile};
pub use syscall::SyscallFailureModel;
pub use syscall_fault::{PersistentSyscallFault, SyscallFault};

use crate::{CampaignSpec, FaultModelName, OptionError};
use failures::SyscallFailure;

/// Checks the call options without running the program. Function names are checked later, against the golden run.
pub fn validate_call_options(spec: &CampaignSpec) -> Result<(), OptionError> {
    let unknown = spec.calls.names.iter().find(|name| signatures::families_named(name).is_empty());
    if let Some(name) = unknown.filter(|_| !spec.has_model(FaultModelName::Call)) {
        let advice = input::did_you_mean(name, signatures::names().map(String::from));
        let advice = advice.unwrap_or("give a system call, or io; a function needs --model call".into());
        return Err(OptionError::new("--calls", format!("{name} is no system call that can be faulted; {advice}")));
    }
    SyscallFailure::from_spec(spec)?;
    functions::parse_return_values(spec)?;
    options::path_globs(spec).map(drop)
}
