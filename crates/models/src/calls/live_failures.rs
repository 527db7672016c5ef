//! System calls that fail in a program which is running already, wherever the kernel could fail them so.

use super::failures::{InstalledSignalHandlers, PossibleSyscallFailures, SyscallFailure};
use super::options::path_globs;
use super::request::DecodedSyscall;
use super::signatures::{SyscallFamily, SyscallSignature, families_named};
use super::validate_call_options;
use crate::globs::PathGlobs;
use crate::{CampaignSpec, OptionError, SeededRng};
use linux::tracee::Tracee;

pub struct LiveSyscallFailures {
    families: Vec<SyscallFamily>,
    paths: PathGlobs,
    errors: Vec<i32>,
}

impl LiveSyscallFailures {
    pub fn new(spec: &CampaignSpec) -> Result<Self, OptionError> {
        validate_call_options(spec)?;
        let errno = |failure| match failure {
            SyscallFailure::Error(errno) => Ok(errno),
            other => Err(OptionError::new("--errors", format!("{other} is for campaigns; give an error such as EIO"))),
        };
        let errors = SyscallFailure::from_spec(spec)?.into_iter().map(errno).collect::<Result<_, _>>()?;
        Ok(Self {
            families: spec.calls.names.iter().flat_map(|name| families_named(name)).collect(),
            paths: path_globs(spec)?,
            errors,
        })
    }

    /// An error for the call that a thread is about to make, with the call's name, if it is one of those that fail.
    pub fn error_for(&self, tracee: &Tracee, rng: &mut SeededRng) -> Option<(i32, String)> {
        // `brk` has no errors, and `close` always does its work.
        let can_fail = |call: &SyscallSignature| call.number != libc::SYS_brk && call.family != SyscallFamily::Close;
        let signature = SyscallSignature::from_number(tracee.registers.syscall_number())
            .filter(|call| self.families.contains(&call.family));
        let request = Some(DecodedSyscall::decode(tracee, signature.filter(can_fail)?))
            .filter(|request| request.matches_paths(&self.paths))?;
        let possible = PossibleSyscallFailures::for_request(&request, InstalledSignalHandlers::default());
        let errors = self.errors.iter().copied().filter(|&errno| possible.contains(SyscallFailure::Error(errno)));
        let errno = rng.sample(errors.collect(), 1).pop()?;
        let file =
            request.paths.first().map(|name| format!("({})", self.paths.relative(name).display())).unwrap_or_default();
        Some((errno, format!("{}{file} with {}", request.signature.name(), SyscallFailure::Error(errno))))
    }
}
