//! The hook that injects the faults of one request into a run in timed mode.

use super::schedule::TimedInjectionDueTime;
use crate::plan::InjectionRequest;
use crate::worker::context::ProgramWorkerContext;
use crate::worker::protocol::WorkerInjectionResult;
use crate::worker::row;
use anyhow::Result;
use linux::process::Pid;
use linux::tracee::{Tracee, TraceeStop};
use models::live::{BitFlipAttemptOutcome, flip_stopped_thread};
use models::{
    FaultDescriptionColumns, PersistentSyscallFault, ProgramFaultAction, ProgramFaultModel, ProgramSyscallFault,
    SeededRng, SyscallRecorder,
};
use stacks::{StackFrame, StackReader};
use std::time::Duration;
use tracer::hook::{CallingThread, InjectionHook};
use tracer::kernel::SyscallOverride;
use tracer::run::SandboxedRunFiles;
use translator::DecodedX86Instruction;

/// The hook for one attempt to inject a fault into a native run, at a given time or at a given system call.
pub struct TimedModeInjectionHook<'a> {
    context: &'a ProgramWorkerContext,
    request: &'a InjectionRequest,
    trigger: TimedModeInjectionTrigger<'a>,
    /// The run's files, which the caller sets once the run has started.
    pub files: Option<SandboxedRunFiles>,
    /// The report and a copy of the run's files at the injection, once the fault has been injected.
    pub injected: Option<(WorkerInjectionResult, Option<SandboxedRunFiles>)>,
}

/// The event at which a fault is injected in timed mode: an elapsed time or a system call.
enum TimedModeInjectionTrigger<'a> {
    AtTime(&'a mut TimedInjectionDueTime),
    AtSyscall(Box<SyscallInjectionState<'a>>),
}

/// The system call faults of a run in timed mode, with the state that is needed to recognise their calls.
struct SyscallInjectionState<'a> {
    /// The faults whose calls have not come yet.
    waiting: Vec<AwaitedSyscallFault<'a>>,
    /// The numbers of the system calls that can be faulted ones.
    numbers: Vec<i64>,
    profile: SyscallRecorder,
    persistent: Option<PersistentSyscallFault>,
    /// The faults whose calls are in progress, each with the thread that makes the call.
    in_flight: Vec<(Pid, &'a ProgramSyscallFault)>,
    /// The time by which all the faults together hold up the run.
    delay: Duration,
    has_any_effect: bool,
}

/// A system call fault that waits for its call in timed mode.
struct AwaitedSyscallFault<'a> {
    fault: &'a ProgramSyscallFault,
    label: FaultDescriptionColumns,
    /// The number of calls with the fault's match key that come before its own.
    earlier_matches: u64,
}

impl<'a> SyscallInjectionState<'a> {
    /// Prepares the faults of a request, or returns `None` if they are not faults of system calls.
    fn new(context: &ProgramWorkerContext, request: &'a InjectionRequest) -> Result<Option<Self>> {
        let later = request.fault.iter().flat_map(|planned| planned.action.later_faults());
        let first = request.fault.iter().map(|planned| (planned, request.moment));
        let mut waiting = Vec::new();
        let mut numbers = Vec::new();
        for (planned, earlier_matches) in first.chain(later.map(|later| (&later.fault, later.earlier_matches))) {
            if let ProgramFaultAction::SystemCall(fault) = planned.action.first() {
                numbers.extend(fault.call_numbers()?);
                waiting.push(AwaitedSyscallFault { fault, label: planned.row_label(), earlier_matches });
            }
        }
        numbers.sort();
        numbers.dedup();
        let Some(first) = waiting.first() else { return Ok(None) };
        Ok(Some(Self {
            profile: SyscallRecorder::new(&context.model_context)?,
            persistent: first.fault.persistent_fault(&context.model_context.spec)?,
            delay: waiting.iter().map(|awaited| awaited.fault.delay()).sum(),
            waiting,
            numbers,
            in_flight: Vec::new(),
            has_any_effect: false,
        }))
    }
}

impl<'a> TimedModeInjectionHook<'a> {
    pub fn new(
        context: &'a ProgramWorkerContext,
        request: &'a InjectionRequest,
        schedule: &'a mut TimedInjectionDueTime,
    ) -> Result<Self> {
        let trigger = match SyscallInjectionState::new(context, request)? {
            Some(state) => TimedModeInjectionTrigger::AtSyscall(state.into()),
            None => TimedModeInjectionTrigger::AtTime(schedule),
        };
        Ok(Self { context, request, trigger, files: None, injected: None })
    }

    /// How long the fault itself holds up the run.
    pub fn delay(&self) -> Duration {
        if let TimedModeInjectionTrigger::AtSyscall(call) = &self.trigger { call.delay } else { Duration::ZERO }
    }

    fn record_injection(
        &mut self,
        mut label: FaultDescriptionColumns,
        frames: Vec<StackFrame>,
        thread: CallingThread,
    ) -> &mut WorkerInjectionResult {
        let program = thread.program.file_name().unwrap_or_default().display().to_string();
        label.fault += &format!(", in {program}");
        // The copy can fail while other processes change the files. The golden run's files are then used in its place.
        let at_fault = self.files.as_ref().and_then(|files| files.copy(true).ok());
        let mut report = WorkerInjectionResult { frames, ..self.context.blank_report(self.request, label) };
        row::set_task(&mut report.row, thread, program);
        &mut self.injected.insert((report, at_fault)).0
    }
}

impl InjectionHook for TimedModeInjectionHook<'_> {
    fn traced_syscalls(&self) -> Vec<i64> {
        let TimedModeInjectionTrigger::AtSyscall(call) = &self.trigger else { return Vec::new() };
        call.persistent.as_ref().map_or(call.numbers.clone(), PersistentSyscallFault::traced_calls)
    }

    fn before_syscall(&mut self, tracee: &mut Tracee, thread: CallingThread) -> Result<Option<SyscallOverride>> {
        let TimedModeInjectionTrigger::AtSyscall(call) = &mut self.trigger else { return Ok(None) };
        let number = tracee.registers.syscall_number();
        if call.waiting.is_empty() {
            let Some(persistent) = &call.persistent else { return Ok(None) };
            return persistent.fail_if_affected(tracee);
        }
        if !call.numbers.contains(&number) {
            return Ok(None);
        }
        let Some(syscall) = call.profile.identify(tracee, thread, number)? else { return Ok(None) };
        let is_due = |awaited: &AwaitedSyscallFault| {
            (awaited.fault.match_key, awaited.earlier_matches) == (syscall.match_key, syscall.earlier_matches)
        };
        let Some(index) = call.waiting.iter().position(is_due) else { return Ok(None) };
        let AwaitedSyscallFault { fault, label, .. } = call.waiting.remove(index);
        if let Some(persistent) = &mut call.persistent {
            persistent.retarget(&syscall.request);
        }
        call.in_flight.push((tracee.pid(), fault));
        if let Some((report, _)) = &mut self.injected {
            report.row.fault += &format!("; {}", label.fault);
            return fault.apply(tracee).map(Some);
        }
        self.record_injection(label, StackReader::new(&self.context.model_context.objects).read(tracee)?, thread);
        fault.apply(tracee).map(Some)
    }

    fn after_syscall(&mut self, thread: Pid, result: i64) -> Result<()> {
        if let (TimedModeInjectionTrigger::AtSyscall(call), Some((report, _))) = (&mut self.trigger, &mut self.injected)
            && let Some((_, fault)) = call.in_flight.extract_if(.., |(faulted, _)| *faulted == thread).next()
        {
            call.has_any_effect |= fault.took_effect(result);
            report.row.no_effect = !call.has_any_effect;
        }
        Ok(())
    }

    fn sample_after(&self) -> Option<Duration> {
        if let (TimedModeInjectionTrigger::AtTime(schedule), None) = (&self.trigger, &self.injected) {
            Some(schedule.due_time())
        } else {
            None
        }
    }

    fn on_attempt_finished(&mut self, elapsed: Duration) {
        if let (TimedModeInjectionTrigger::AtTime(schedule), None) = (&mut self.trigger, &self.injected) {
            schedule.record_miss(elapsed);
        }
    }

    fn has_given_up(&self) -> bool {
        matches!(&self.trigger, TimedModeInjectionTrigger::AtTime(schedule) if schedule.is_past)
    }

    fn on_thread_paused(
        &mut self,
        tracee: &mut Tracee,
        thread: CallingThread,
        elapsed: Duration,
    ) -> Result<Option<TraceeStop>> {
        let model_context = &self.context.model_context;
        let registers = tracee.registers;
        let instruction = DecodedX86Instruction::decode_next(tracee)?;
        // A thread that is interrupted in the kernel stops where it returns to user mode. Those instructions would get
        // far more than their share of the faults.
        if registers.is_after_syscall()
            || registers.is_at_handler_entry()
            || registers.rsp == thread.stack_base
            || (registers.resumes_instruction() && !instruction.has_rep_prefix())
            || instruction.is_system_call()
        {
            return Ok(None);
        }
        let ProgramFaultModel::Random(model) = &self.context.models[self.request.model] else { return Ok(None) };
        let mut rng = SeededRng::for_location(model_context.spec.seed, self.request.id);
        match flip_stopped_thread(model_context, &**model, tracee, Some(thread.stack_base), &mut rng)? {
            BitFlipAttemptOutcome::Applied(flip) => {
                let row = &mut self.record_injection(flip.label, vec![StackFrame::Native(flip.location)], thread).row;
                row.fault += &format!(" at {elapsed:.1?}");
                row.time_s = Some(elapsed.as_secs_f64());
                row.no_effect = !flip.has_effect;
                Ok(None)
            }
            BitFlipAttemptOutcome::Missed => Ok(None),
            BitFlipAttemptOutcome::Interrupted(stop) => Ok(Some(stop)),
        }
    }
}
