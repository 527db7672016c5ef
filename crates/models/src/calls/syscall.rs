//! The `syscall` model: each system call of the golden run fails in each way that the kernel could really fail it.

use super::{ObservedSyscall, ProgramSyscallFault, SyscallFaultModel};
use crate::actions::syscall_fault::SyscallFaultAction;
use crate::call_options::persistence_modes;
use crate::system_calls::failures::{FailureChoicesForSyscall, SyscallFailureKind};
use crate::system_calls::request::IoBackingKind;
use crate::system_calls::signatures::SyscallFamily;
use crate::{FaultDescriptionColumns, FaultModelContext, PlannedProgramFault, ProgramFaultAction};
use anyhow::Result;
use std::time::Duration;
use tracer::kernel::SyscallDelay;

/// The default length of a delay in exact mode, where time is virtual.
const DEFAULT_DELAY: Duration = Duration::from_secs(10);
/// The default length of a delay in timed mode, where the run really waits.
const DEFAULT_TIMED_DELAY: Duration = Duration::from_millis(100);

/// The model that makes system calls fail with an error, transfer fewer bytes, or return late.
pub struct SyscallFailureModel {
    /// The failures that `--errors` names. If there are none, each call gets its default failures.
    requested: Vec<SyscallFailureKind>,
    persistence_modes: &'static [bool],
    delay: SyscallDelay,
}

impl SyscallFailureModel {
    pub fn new(FaultModelContext { spec, timed, .. }: FaultModelContext) -> Result<Self> {
        let named = SyscallFailureKind::from_spec(&spec)?;
        let length = spec.calls.delay.unwrap_or(if timed { DEFAULT_TIMED_DELAY } else { DEFAULT_DELAY });
        // Unless the user asks for delays, a later time stamp in the output must not count as data corruption.
        let delay = SyscallDelay {
            length,
            moves_date: named.contains(&SyscallFailureKind::Delay) || spec.calls.delay.is_some(),
        };
        Ok(Self { requested: named, persistence_modes: persistence_modes(&spec), delay })
    }

    /// Returns the effect that produces a failure in a call, and its description. Returns `None` if the failure cannot
    /// happen to this call, as a short transfer cannot to a write of one byte.
    fn effect(&self, failure: SyscallFailureKind, call: &ObservedSyscall) -> Option<(SyscallFaultAction, String)> {
        let (request, family) = (&call.request, call.request.family());
        Some(match failure {
            SyscallFailureKind::Delay => {
                (SyscallFaultAction::Delay(self.delay), format!("is delayed by {:?}", self.delay.length))
            }
            SyscallFailureKind::Short => {
                // Writes of up to `PIPE_BUF` bytes to a pipe are atomic.
                let min = if request.medium == IoBackingKind::Pipe { libc::PIPE_BUF as i64 + 1 } else { 2 };
                request.argument("count").or(request.argument("iov")).filter(|_| call.result >= min)?;
                let length = call.result as u64 / 2;
                (SyscallFaultAction::Short(length), format!("is short: {length} of {} bytes", call.result))
            }
            SyscallFailureKind::Error(errno) => match (family, call.unflushed.clone()) {
                (_, Some(lost_write)) => (
                    SyscallFaultAction::DeferredWriteError(errno, lost_write),
                    format!("fails late with {failure}: the last write is lost"),
                ),
                (SyscallFamily::Close, None) => return None,
                (SyscallFamily::Sync, None) if errno != libc::EIO => return None,
                _ => (SyscallFaultAction::Fail(errno), format!("fails with {failure}")),
            },
        })
    }
}

impl SyscallFaultModel for SyscallFailureModel {
    fn faults(&self, call: &ObservedSyscall) -> Vec<PlannedProgramFault> {
        let possible = FailureChoicesForSyscall::for_request(&call.request, call.handlers);
        let failures = match self.requested.is_empty() {
            true => possible.by_default,
            false => self.requested.iter().copied().filter(|&failure| possible.contains(failure)).collect(),
        };
        let mut planned_faults = Vec::new();
        for failure in failures {
            let Some((effect, description)) = self.effect(failure, call) else { continue };
            for &is_persistent in self
                .persistence_modes
                .iter()
                .filter(|&&is_persistent| !is_persistent || failure.can_persist(call.request.family()))
            {
                let fault =
                    format!("{} {description}{}", call.describe(), if is_persistent { " from then on" } else { "" });
                let label = FaultDescriptionColumns {
                    fault,
                    kind: Some(failure.to_string()),
                    ..FaultDescriptionColumns::default()
                };
                planned_faults.push(PlannedProgramFault {
                    label,
                    action: ProgramFaultAction::SystemCall(ProgramSyscallFault::new(
                        &call.request,
                        effect.clone(),
                        is_persistent,
                    )),
                });
            }
        }
        planned_faults
    }
}
