//! Applies a fault to a system call, and to the later calls if the fault is permanent.

use crate::ProgramCampaignSpec;
use crate::call_options::path_globs;
use crate::globs::PathGlobs;
use crate::system_calls::failures::{SyscallFailureKind, is_resource_exhaustion};
use crate::system_calls::lost_write::WriteUndoRecord;
use crate::system_calls::request::DecodedSyscall;
use crate::system_calls::signatures::{SyscallFamily, SyscallSignature};
use anyhow::{Context, Result};
use linux::tracee::{SCRATCH, SCRATCH_SIZE, Tracee};
use serde::{Deserialize, Serialize};
use std::mem::offset_of;
use std::path::Path;
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::hook::{CallingThread, ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use tracer::kernel::{SyscallDelay, SyscallOverride};
use translator::DecodedX86Instruction;

/// The kernel's internal `ERESTART*` results. A signal has interrupted such a call, which restarts without the fault.
const RESTART_RESULTS: std::ops::RangeInclusive<i64> = -516..=-512;
const IOVEC_SIZE: u64 = 16;
/// The offset of `iov_len` in a `struct iovec`.
const IOVEC_LENGTH_OFFSET: u64 = 8;
/// The bits of the port in the first word of a `struct sockaddr_in` or a `struct sockaddr_in6`.
const PORT_BITS: u64 = 0xffff << 16;

/// The change that a fault makes to a system call's arguments, result or timing.
#[derive(Clone, Serialize, Deserialize)]
pub enum SyscallFaultAction {
    /// The call is skipped, and returns this error number.
    Fail(i32),
    /// The call is made, but reports with this error number that an earlier write has failed. That write is undone.
    #[serde(rename = "Late")] // This is the name stored in results files.
    DeferredWriteError(i32, WriteUndoRecord),
    /// The call is made, and then returns this error number.
    FailAfterwards(i32),
    /// A non-blocking `connect` goes to port 0, where nothing can listen. The kernel reports the refusal to `poll`, in
    /// `SO_ERROR` and to the next transfer.
    RefusedLater,
    /// The call transfers only this many bytes or messages.
    Short(u64),
    /// The call returns late.
    Delay(SyscallDelay),
    /// The parameter at this index has this bit inverted.
    Flip(usize, u32),
    /// The parameter at this index is replaced with this value.
    Set(usize, u64),
    /// The parameter at this index is replaced with a pointer to a string of this length.
    Text(usize, usize),
}

/// A fault in one system call, which may go on to fail later calls.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProgramSyscallFault {
    pub number: i64,
    /// The hash by which timed mode recognises the call. See
    /// [`SyscallRecorder::identify`](crate::SyscallRecorder::identify).
    #[serde(rename = "likeness")] // This is the name stored in results files.
    pub match_key: u64,
    effect: SyscallFaultAction,
    /// The files of the faulted call if the fault is permanent, or `None` if it is transient.
    #[serde(rename = "lasts_for")] // This is the name stored in results files.
    persistent_paths: Option<Vec<SerializableOsString>>,
}

/// The lasting part of a permanent system call fault, which fails the later calls of the same family.
pub struct PersistentSyscallFault {
    errno: i32,
    family: SyscallFamily,
    files: Vec<SerializableOsString>,
    paths: PathGlobs,
}

/// Returns the override that makes the call which a tracee is entering fail with `errno`.
fn failing_override(tracee: &mut Tracee, request: &DecodedSyscall, errno: i32) -> Result<SyscallOverride> {
    let number = request.signature.number;
    // `brk` has no error numbers, and returns the old end of the heap.
    let result = if number == libc::SYS_brk { tracee.syscall(number, &[0])? } else { -i64::from(errno) };
    let mut call_override = SyscallOverride::new(tracee).skip_with_result(result);
    call_override.signal = request.signal_with(errno);
    Ok(call_override)
}

impl ProgramSyscallFault {
    pub(crate) fn new(request: &DecodedSyscall, effect: SyscallFaultAction, is_persistent: bool) -> Self {
        let persistent_paths = is_persistent.then(|| request.paths.iter().map(SerializableOsString::new).collect());
        Self { number: request.signature.number, match_key: 0, effect, persistent_paths }
    }

    /// Returns the numbers of the system calls that can be the faulted one.
    pub fn call_numbers(&self) -> Result<Vec<i64>> {
        Ok(self.signature()?.equivalent_numbers())
    }

    fn signature(&self) -> Result<SyscallSignature> {
        SyscallSignature::from_number(self.number).context("a fault is in an unknown system call")
    }

    /// Returns the part of the fault that fails later calls, or `None` if the fault is transient.
    pub fn persistent_fault(&self, spec: &ProgramCampaignSpec) -> Result<Option<PersistentSyscallFault>> {
        let (SyscallFaultAction::Fail(errno), Some(files)) = (self.effect.clone(), self.persistent_paths.clone())
        else {
            return Ok(None);
        };
        Ok(Some(PersistentSyscallFault { errno, family: self.signature()?.family, files, paths: path_globs(spec)? }))
    }

    /// Prepares the fault in a tracee that is about to make the call, and returns the override to make the call with.
    pub fn apply(&self, tracee: &mut Tracee) -> Result<SyscallOverride> {
        let signature = self.signature()?;
        let mut call_override = SyscallOverride::new(tracee);
        let position = |name| signature.position(name);
        match self.effect {
            SyscallFaultAction::Fail(errno) => {
                // An interrupted sleep reports the time that is left, which here is all of it.
                if let Some(time) = position("time")
                    && let Some(left) = position("time_left")
                {
                    let (time, left) = (call_override.arguments[time], call_override.arguments[left]);
                    // The pointer for the time left may be null, and the call then fails all the same.
                    let _ = tracee.read_words::<2>(time).and_then(|words| tracee.write_words(left, &words));
                }
                let request = DecodedSyscall::decode(tracee, self.signature()?);
                call_override = failing_override(tracee, &request, errno)?;
            }
            SyscallFaultAction::FailAfterwards(errno) => call_override.result = Some(-i64::from(errno)),
            SyscallFaultAction::RefusedLater => {
                let address = call_override.arguments[1];
                let [start] = tracee.read_words(address)?;
                call_override.patch(tracee, address, start & !PORT_BITS)?;
            }
            SyscallFaultAction::DeferredWriteError(errno, ref lost_write) => {
                lost_write.apply(tracee, call_override.arguments[0] as i32).context("cannot take back a write")?;
                call_override.result = Some(-i64::from(errno));
            }
            SyscallFaultAction::Short(length) => match position("count") {
                Some(count) => call_override.arguments[count] = length.min(call_override.arguments[count]),
                None if position("message").is_some() => {
                    let message = call_override.arguments[1];
                    let count_at = message + offset_of!(libc::msghdr, msg_iovlen) as u64;
                    let [vector, count] = tracee.read_words(message + offset_of!(libc::msghdr, msg_iov) as u64)?;
                    let count = truncate_iovec(tracee, &mut call_override, vector, count, length)?;
                    call_override.patch(tracee, count_at, count)?;
                }
                None => {
                    let [_, vector, count, ..] = call_override.arguments;
                    call_override.arguments[2] = truncate_iovec(tracee, &mut call_override, vector, count, length)?;
                }
            },
            SyscallFaultAction::Delay(delay) => call_override.delay = Some(delay),
            SyscallFaultAction::Flip(index, bit) => call_override.arguments[index] ^= 1 << bit,
            SyscallFaultAction::Set(index, value) => call_override.arguments[index] = value,
            SyscallFaultAction::Text(index, length) => {
                // The string goes at the end of the scratch area, because the tracer's own calls use the start.
                call_override.arguments[index] = SCRATCH + SCRATCH_SIZE - length as u64 - 1;
                tracee.write(call_override.arguments[index], &[vec![b'x'; length], vec![0]].concat())?;
            }
        }
        Ok(call_override)
    }

    /// Whether the fault is a lasting shortage, which also fails later calls on other files.
    pub fn spreads(&self) -> bool {
        let is_shortage = matches!(self.effect, SyscallFaultAction::Fail(errno) if is_resource_exhaustion(errno));
        is_shortage && self.is_permanent()
    }

    /// Whether the fault is a plain failure of one call, which is as possible whatever has happened before the call.
    pub fn suits_any_order(&self) -> bool {
        matches!(self.effect, SyscallFaultAction::Fail(_) | SyscallFaultAction::Short(_)) && !self.is_permanent()
    }

    /// Whether later calls fail too.
    pub fn is_permanent(&self) -> bool {
        self.persistent_paths.is_some()
    }

    /// The bit that the fault flips in a parameter, if that is what it does.
    pub fn flipped_bit(&self) -> Option<u32> {
        if let SyscallFaultAction::Flip(_, bit) = self.effect { Some(bit) } else { None }
    }

    /// The time by which the fault holds up its call, which is zero unless the fault is a delay.
    pub fn delay(&self) -> Duration {
        if let SyscallFaultAction::Delay(delay) = self.effect { delay.length } else { Duration::ZERO }
    }

    /// Whether a faulted call that returned `result` was really affected by the fault.
    pub fn took_effect(&self, result: i64) -> bool {
        match self.effect {
            SyscallFaultAction::Short(length) => result == length as i64,
            SyscallFaultAction::Delay(_) => true,
            _ => !RESTART_RESULTS.contains(&result),
        }
    }

    /// Creates the hook that applies the fault in exact mode.
    pub fn for_exact_mode(self, spec: &ProgramCampaignSpec) -> Result<impl InjectionHook + use<>> {
        Ok(ExactModeSyscallFaultHook { persistent: self.persistent_fault(spec)?, fault: self, in_flight: None })
    }
}

/// Shortens a list of `count` buffers at the address `vector` to `length` bytes. Returns the number of buffers left.
fn truncate_iovec(
    tracee: &mut Tracee,
    call_override: &mut SyscallOverride,
    vector: u64,
    count: u64,
    mut length: u64,
) -> Result<u64> {
    for index in 0..count {
        let size_at = vector + IOVEC_SIZE * index + IOVEC_LENGTH_OFFSET;
        match length.checked_sub(tracee.read_words::<1>(size_at)?[0]) {
            Some(rest @ 1..) => length = rest,
            _ => return call_override.patch(tracee, size_at, length).map(|()| index + 1),
        }
    }
    Ok(count)
}

impl PersistentSyscallFault {
    /// Returns the numbers of the system calls that the fault may fail.
    pub fn traced_calls(&self) -> Vec<i64> {
        self.family.numbers()
    }

    /// Points the fault at the files of `request`. In timed mode, temporary files have other names than in the golden
    /// run.
    pub fn retarget(&mut self, request: &DecodedSyscall) {
        self.files = request.paths.iter().map(SerializableOsString::new).collect();
    }

    /// Returns the override that fails the call which the tracee is entering, if the fault affects that call.
    pub fn fail_if_affected(&self, tracee: &mut Tracee) -> Result<Option<SyscallOverride>> {
        let number = tracee.registers.syscall_number();
        let Some(signature) = SyscallSignature::from_number(number).filter(|call| call.family == self.family) else {
            return Ok(None);
        };
        let request = DecodedSyscall::decode(tracee, signature);
        let is_same_file =
            request.paths.iter().map(|name| name.as_path()).eq(self.files.iter().map(SerializableOsString::path));
        // Stderr is taken to be a terminal, so that the program can still say what is wrong.
        let is_elsewhere = request.paths == [Path::new("/dev/stderr")] || !request.matches_paths(&self.paths);
        let is_hit = (is_same_file || (is_resource_exhaustion(self.errno) && !is_elsewhere))
            && SyscallFailureKind::Error(self.errno).is_possible(&request);
        is_hit.then(|| failing_override(tracee, &request, self.errno)).transpose()
    }
}

/// The hook that applies a system call fault in exact mode. It triggers before the call and again after it.
struct ExactModeSyscallFaultHook {
    fault: ProgramSyscallFault,
    persistent: Option<PersistentSyscallFault>,
    /// The override of the call in progress, and the address to which the call returns.
    in_flight: Option<(SyscallOverride, u64)>,
}

impl InjectionHook for ExactModeSyscallFaultHook {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        let Some((call_override, returns_to)) = self.in_flight.take() else {
            let instruction = DecodedX86Instruction::decode_next(run.tracee)?;
            // The run can be at another instruction only if the program is not deterministic.
            if !instruction.is_system_call() || i64::from(run.tracee.registers.rax as i32) != self.fault.number {
                return Ok(FaultHookNextAction::Done);
            }

            let call_override = self.fault.apply(run.tracee)?;
            run.tracee.registers.set_syscall_arguments(call_override.arguments);
            if call_override.skip {
                // The instruction still runs, with a call that does nothing.
                run.tracee.registers.rax = libc::SYS_getppid as u64;
            }
            self.in_flight = Some((call_override, instruction.next_address()));
            run.effects.applied = true;
            return Ok(FaultHookNextAction::after(1, run));
        };
        if run.tracee.registers.rip == returns_to {
            call_override.finish(run.tracee)?;
            run.effects.applied = self.fault.took_effect(run.tracee.registers.rax as i64);
        }
        if let Some(delay) = call_override.delay {
            run.kernel.delay(delay)?;
        }
        let Some(persistent) = &self.persistent else { return Ok(FaultHookNextAction::Done) };
        run.kernel.trace_calls(persistent.traced_calls());
        Ok(FaultHookNextAction::StayArmed)
    }

    fn uses_open_files(&self) -> bool {
        true
    }

    fn changes_files_by_path(&self) -> bool {
        matches!(&self.fault.effect, SyscallFaultAction::DeferredWriteError(_, write) if write.has_path())
    }

    fn may_raise_signals(&self) -> bool {
        true
    }

    fn before_syscall(&mut self, tracee: &mut Tracee, _: CallingThread) -> Result<Option<SyscallOverride>> {
        let Some(persistent) = &self.persistent else { return Ok(None) };
        persistent.fail_if_affected(tracee)
    }
}
