//! The `syscall` model: each system call of the golden run fails in each way that the kernel could really fail it.

use super::{ObservedSyscall, ProgramSyscallFault, SyscallFaultModel};
use crate::actions::syscall_fault::SyscallFaultAction;
use crate::call_options::persistence_modes;
use crate::system_calls::failures::{DefaultSyscallFailures, SyscallFailureKind};
use crate::system_calls::request::IoBackingKind;
use crate::system_calls::signatures::SyscallFamily;
use crate::{FaultDescriptionColumns, FaultModelContext, PlannedProgramFault, ProgramFaultAction};
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tracer::kernel::SyscallDelay;

/// The default length of a delay in exact mode, where time is virtual.
const DEFAULT_DELAY: Duration = Duration::from_secs(10);
/// The default length of a delay in timed mode, where the run really waits.
const DEFAULT_TIMED_DELAY: Duration = Duration::from_millis(100);

/// The errors with which a call that syncs or closes a file reports that earlier writes did not reach the disk.
const WRITE_BACK_ERRORS: [i32; 3] = [libc::EIO, libc::ENOSPC, libc::EDQUOT];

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
    fn effect(
        &self,
        failure: SyscallFailureKind,
        call: &ObservedSyscall,
        is_persistent: bool,
    ) -> Option<(SyscallFaultAction, String)> {
        match failure {
            SyscallFailureKind::Delay => {
                Some((SyscallFaultAction::Delay(self.delay), format!("is delayed by {:?}", self.delay.length)))
            }
            SyscallFailureKind::Short => short_transfer(call),
            SyscallFailureKind::Error(errno) => self.error_effect(errno, call, is_persistent),
        }
    }

    fn error_effect(
        &self,
        errno: i32,
        call: &ObservedSyscall,
        is_persistent: bool,
    ) -> Option<(SyscallFaultAction, String)> {
        let (failure, family) = (SyscallFailureKind::Error(errno), call.request.family());
        let is_named = !self.requested.is_empty();
        let unflushed = call.unflushed.as_ref().filter(|_| WRITE_BACK_ERRORS.contains(&errno));
        let plain = |action| Some((action, format!("fails with {failure}")));
        match (family, unflushed) {
            (_, Some(write)) if write.is_last_report() => Some((
                SyscallFaultAction::DeferredWriteError(errno, write.undo.clone()),
                format!("fails late with {failure}: the last write is lost"),
            )),
            // The program may ignore this report, because a later sync repeats it. So no data may be lost here.
            (_, Some(_)) => plain(SyscallFaultAction::FailAfterwards(errno)),
            // Linux releases the descriptor whatever `close` returns.
            (SyscallFamily::Close, None) => plain(SyscallFaultAction::FailAfterwards(errno)).filter(|_| is_named),
            (SyscallFamily::Sync, None) if errno != libc::EIO && !is_named => None,
            (SyscallFamily::Connect, _)
                if errno == libc::ECONNREFUSED && call.result == -i64::from(libc::EINPROGRESS) && !is_persistent =>
            {
                Some((SyscallFaultAction::RefusedLater, format!("fails late with {failure}")))
            }
            _ => plain(SyscallFaultAction::Fail(errno)),
        }
    }
}

/// Whether a call asks what kind of file stdout or stderr is. Runtimes take a failure to mean that the stream is closed,
/// and discard all output, which no program of theirs can prevent.
fn inspects_output_stream(call: &ObservedSyscall) -> bool {
    let is_stream = |path: &PathBuf| path == Path::new("/dev/stdout") || path == Path::new("/dev/stderr");
    call.request.family() == SyscallFamily::Stat && call.request.paths.iter().any(is_stream)
}

/// Returns the effect that halves a transfer, and its description, unless the transfer cannot be divided.
fn short_transfer(call: &ObservedSyscall) -> Option<(SyscallFaultAction, String)> {
    let request = &call.request;
    let counts_messages = request.signature.counts_messages();
    // Writes of up to `PIPE_BUF` bytes to a pipe are atomic.
    let is_pipe = matches!(request.medium, IoBackingKind::Pipe | IoBackingKind::UnixStream);
    let min = if is_pipe && !counts_messages { libc::PIPE_BUF as i64 + 1 } else { 2 };
    let length = call.result / 2;
    let unit = if counts_messages { "messages" } else { "bytes" };
    (call.result >= min)
        .then(|| (SyscallFaultAction::Short(length as u64), format!("is short: {length} of {} {unit}", call.result)))
}

impl SyscallFaultModel for SyscallFailureModel {
    fn faults(&self, call: &ObservedSyscall) -> Vec<PlannedProgramFault> {
        let failures = match self.requested.is_empty() {
            true if inspects_output_stream(call) => Vec::new(),
            true => DefaultSyscallFailures::for_request(&call.request, call.handlers).0,
            false => self.requested.iter().copied().filter(|failure| failure.is_possible(&call.request)).collect(),
        };
        let mut planned_faults = Vec::new();
        for failure in failures {
            for &is_persistent in self
                .persistence_modes
                .iter()
                .filter(|&&is_persistent| !is_persistent || failure.can_persist(call.request.family()))
            {
                let Some((effect, description)) = self.effect(failure, call, is_persistent) else { continue };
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
                        effect,
                        is_persistent,
                    )),
                });
            }
        }
        planned_faults
    }
}
