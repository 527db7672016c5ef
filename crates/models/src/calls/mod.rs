//! Models of faults in calls: system calls that fail or get bad parameters, and functions that return an error.

mod combinations;
mod file_origins;
mod functions;
mod libc_failures;
mod live_failures;
mod param;
mod profile;
mod python_script;
mod sampling;
mod sequence;
mod static_startup;
mod syscall;
mod unsynced_writes;

pub use crate::actions::function_fault::FunctionReturnFault;
pub use crate::actions::syscall_fault::{PersistentSyscallFault, ProgramSyscallFault};
pub use functions::FunctionFaultModel;
pub use live_failures::{LiveSyscallFailure, LiveSyscallFaultFilter};
pub use param::SyscallParameterModel;
pub use profile::{ObservedSyscall, SyscallFaultModel, SyscallRecorder, SyscallWithMatchKey};
pub use sequence::CallSequenceHook;
pub use syscall::SyscallFailureModel;

use crate::call_options::path_globs;
use crate::system_calls::failures::SyscallFailureKind;
use crate::system_calls::signatures;
use crate::{CliOptionError, FaultModelName, ProgramCampaignSpec};

/// Checks the call options without running the program. Function names are checked later, against the golden run.
pub fn validate_call_options(spec: &ProgramCampaignSpec) -> Result<(), CliOptionError> {
    let unknown = spec.calls.names.iter().find(|name| signatures::families_named(name).is_empty());
    if let Some(name) = unknown.filter(|_| !spec.has_model(FaultModelName::Call)) {
        let advice = input::did_you_mean(name, signatures::names().map(String::from));
        let advice = advice.unwrap_or("give a system call, or io; a function needs --model call".into());
        return Err(CliOptionError::new("--calls", format!("{name} is no system call that can be faulted; {advice}")));
    }
    SyscallFailureKind::from_spec(spec)?;
    functions::parse_return_values(spec)?;
    path_globs(spec).map(drop)
}
