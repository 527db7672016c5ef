//! Chooses which system calls of a running service fail, among those that the kernel could really fail in the requested
//! way.

use super::validate_call_options;
use crate::call_options::path_globs;
use crate::globs::PathGlobs;
use crate::system_calls::failures::SyscallFailureKind;
use crate::system_calls::request::DecodedSyscall;
use crate::system_calls::signatures::{SyscallFamily, SyscallSignature, families_named};
use crate::{CliOptionError, ProgramCampaignSpec, SeededRng};
use linux::tracee::Tracee;

/// The system calls, files and error numbers that a live `syscall` fault selects.
pub struct LiveSyscallFaultFilter {
    families: Vec<SyscallFamily>,
    paths: PathGlobs,
    errors: Vec<i32>,
}

/// The way in which one system call of a running service is to fail.
pub struct LiveSyscallFailure {
    pub errno: i32,
    /// The signal that the kernel sends along with this error.
    pub signal: Option<i32>,
    pub description: String,
}

impl LiveSyscallFaultFilter {
    /// Checks and compiles the call options of `spec`. Short transfers and delays are refused.
    pub fn new(spec: &ProgramCampaignSpec) -> Result<Self, CliOptionError> {
        validate_call_options(spec)?;
        let errno = |failure| match failure {
            SyscallFailureKind::Error(errno) => Ok(errno),
            other => {
                Err(CliOptionError::new("--errors", format!("{other} is for campaigns; give an error such as EIO")))
            }
        };
        let errors = SyscallFailureKind::from_spec(spec)?.into_iter().map(errno).collect::<Result<_, _>>()?;
        Ok(Self {
            families: spec.calls.names.iter().flat_map(|name| families_named(name)).collect(),
            paths: path_globs(spec)?,
            errors,
        })
    }

    /// Draws an error number for the call that a thread is entering, and describes the failure. Returns `None` if the
    /// fault does not select that call.
    pub fn error_for(&self, tracee: &Tracee, rng: &mut SeededRng) -> Option<LiveSyscallFailure> {
        // `brk` has no error numbers, and `close` releases its descriptor even when it fails.
        let can_fail = |call: &SyscallSignature| call.number != libc::SYS_brk && call.family != SyscallFamily::Close;
        let signature = SyscallSignature::from_number(tracee.registers.syscall_number())
            .filter(|call| self.families.contains(&call.family));
        let request = Some(DecodedSyscall::decode(tracee, signature.filter(can_fail)?))
            .filter(|request| request.matches_paths(&self.paths))?;
        let errors =
            self.errors.iter().copied().filter(|&errno| SyscallFailureKind::Error(errno).is_possible(&request));
        let errno = rng.sample(errors.collect(), 1).pop()?;
        let file =
            request.paths.first().map(|name| format!("({})", self.paths.relative(name).display())).unwrap_or_default();
        let description = format!("{}{file} with {}", request.signature.name(), SyscallFailureKind::Error(errno));
        Some(LiveSyscallFailure { errno, signal: request.signal_with(errno), description })
    }
}
