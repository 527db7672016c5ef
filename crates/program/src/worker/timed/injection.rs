//! Puts one fault into a run in timed mode.

use super::schedule::InjectionTimeSchedule;
use crate::plan::InjectionRequest;
use crate::worker::context::WorkerContext;
use crate::worker::protocol::InjectionReport;
use anyhow::Result;
use linux::maps;
use linux::process::Pid;
use linux::tracee::{Tracee, TraceeStop};
use models::{
    FaultAction, FaultLabel, FaultModel, PersistentSyscallFault, SeededRng, SyscallFault, SyscallProfile, TargetThread,
};
use std::time::Duration;
use tracer::backtrace::{Backtracer, CodeLocation};
use tracer::kernel::SyscallOverride;
use tracer::run::RunFiles;
use tracer::timed::{InjectionHook, TracedProcess};
use translator::DecodedInstruction;

pub struct TimedModeInjection<'a> {
    context: &'a WorkerContext,
    request: &'a InjectionRequest,
    trigger: InjectionTrigger<'a>,
    /// Those of the run.
    pub files: Option<RunFiles>,
    /// The report so far, and a copy of the files at the fault.
    pub injected: Option<(InjectionReport, Option<RunFiles>)>,
}

enum InjectionTrigger<'a> {
    AtTime(&'a mut InjectionTimeSchedule),
    AtSyscall(Box<SyscallInjectionState<'a>>),
}

struct SyscallInjectionState<'a> {
    fault: &'a SyscallFault,
    label: &'a FaultLabel,
    profile: SyscallProfile,
    persistent: Option<PersistentSyscallFault>,
    /// Until the call has returned, the thread that makes it.
    faulted_thread: Option<Pid>,
}

impl<'a> TimedModeInjection<'a> {
    pub fn new(
        context: &'a WorkerContext,
        request: &'a InjectionRequest,
        schedule: &'a mut InjectionTimeSchedule,
    ) -> Result<Self> {
        let trigger = match request.fault.as_ref().map(|planned| (&planned.label, &planned.action)) {
            Some((label, FaultAction::SystemCall(fault))) => {
                let (syscall_profile, persistent) = (
                    SyscallProfile::new(&context.model_context)?,
                    fault.persistent_fault(&context.model_context.spec)?,
                );
                InjectionTrigger::AtSyscall(
                    SyscallInjectionState { fault, label, profile: syscall_profile, persistent, faulted_thread: None }
                        .into(),
                )
            }
            _ => InjectionTrigger::AtTime(schedule),
        };
        Ok(Self { context, request, trigger, files: None, injected: None })
    }

    /// How long the fault itself holds up the run.
    pub fn delay(&self) -> Duration {
        if let InjectionTrigger::AtSyscall(call) = &self.trigger { call.fault.delay() } else { Duration::ZERO }
    }

    fn record_injection(
        &mut self,
        mut label: FaultLabel,
        frames: Vec<CodeLocation>,
        process: &TracedProcess,
    ) -> &mut InjectionReport {
        label.fault += &format!(", in {}", process.program.file_name().unwrap_or_default().display());
        // Other processes may be changing them, and then the golden files have to do.
        let at_fault = self.files.as_ref().and_then(|files| files.copy(true).ok());
        &mut self
            .injected
            .insert((InjectionReport { frames, ..self.context.blank_report(self.request, label) }, at_fault))
            .0
    }
}

impl InjectionHook for TimedModeInjection<'_> {
    fn traced_syscalls(&self) -> Vec<i64> {
        let InjectionTrigger::AtSyscall(call) = &self.trigger else { return Vec::new() };
        call.persistent.as_ref().map_or(vec![call.fault.number], PersistentSyscallFault::traced_calls)
    }

    fn before_syscall(&mut self, tracee: &mut Tracee, process: &TracedProcess) -> Result<Option<SyscallOverride>> {
        let (InjectionTrigger::AtSyscall(call), number) = (&mut self.trigger, tracee.registers.syscall_number()) else {
            return Ok(None);
        };
        if self.injected.is_some() {
            let result = call.persistent.as_ref().map_or(Ok(None), |persistent| persistent.fail_if_affected(tracee))?;
            return Ok(result.map(|result| SyscallOverride::new(tracee).skip_with_result(result)));
        }
        if number != call.fault.number {
            return Ok(None);
        }
        let (wanted, found) =
            ((call.fault.match_key, self.request.moment), call.profile.identify(tracee, process.caller(), number)?);
        let Some((syscall, ..)) = found.filter(|&(_, match_key, earlier)| (match_key, earlier) == wanted) else {
            return Ok(None);
        };
        call.persistent.iter_mut().for_each(|persistent| persistent.retarget(&syscall));
        call.faulted_thread = Some(tracee.pid());
        let (fault, label) = (call.fault, call.label.clone());
        self.record_injection(label, Backtracer::new(&self.context.model_context.objects).backtrace(tracee)?, process);
        fault.apply(tracee).map(Some)
    }

    fn after_syscall(&mut self, thread: Pid, result: i64) {
        if let (InjectionTrigger::AtSyscall(call), Some((report, _))) = (&mut self.trigger, &mut self.injected)
            && call.faulted_thread.take_if(|victim| *victim == thread).is_some()
        {
            report.row.no_effect = !call.fault.took_effect(result);
        }
    }

    fn sample_after(&self) -> Option<Duration> {
        if let (InjectionTrigger::AtTime(schedule), None) = (&self.trigger, &self.injected) {
            Some(schedule.due_time())
        } else {
            None
        }
    }

    fn on_attempt_finished(&mut self, elapsed: Duration) {
        if let (InjectionTrigger::AtTime(schedule), None) = (&mut self.trigger, &self.injected) {
            schedule.record_miss(elapsed);
        }
    }

    fn has_given_up(&self) -> bool {
        matches!(&self.trigger, InjectionTrigger::AtTime(schedule) if schedule.is_past)
    }

    fn on_thread_paused(
        &mut self,
        tracee: &mut Tracee,
        process: &TracedProcess,
        elapsed: Duration,
    ) -> Result<Option<TraceeStop>> {
        let (model_context, registers) = (&self.context.model_context, tracee.registers);
        let instruction = DecodedInstruction::decode_next(tracee)?;
        // A thread that is caught in the kernel stops where it comes out, which would get far more than its share.
        if registers.is_after_syscall()
            || registers.is_at_handler_entry()
            || registers.rsp == process.stack_base
            || (registers.resumes_instruction() && !instruction.has_rep_prefix())
            || instruction.is_system_call()
        {
            return Ok(None);
        }
        let mappings = maps::read(tracee.pid())?;
        let here = mappings.iter().find(|mapping| mapping.range.contains(&registers.rip));
        let is_named =
            |mapping| models::scope_ranges(model_context, mapping).iter().any(|range| range.contains(&registers.rip));
        let FaultModel::Random(model) = &self.context.models[self.request.model] else { return Ok(None) };
        if !here.is_some_and(|mapping| model_context.spec.scope.is_empty() || is_named(mapping)) {
            return Ok(None);
        }
        let target = TargetThread { tracee, mappings: &mappings, stack_base: process.stack_base };
        let planned =
            model.choose_fault(&target, &mut SeededRng::for_location(model_context.spec.seed, self.request.id))?;
        let Some((label, FaultAction::Flip(flip))) = planned.map(|planned| (planned.label, planned.action)) else {
            return Ok(None);
        };
        if flip.afterwards
            && let Some(stop) = tracee.step()?
        {
            return Ok(Some(stop).filter(|&stop| stop != TraceeStop::Paused));
        }
        // Another thread may have unmapped the place by now, and then there is a next time.
        if let Ok([old, new]) = flip.word.modify(tracee, |old| flip.corrupt(old, model_context.spec.bits.stuck_at)) {
            let row = &mut self
                .record_injection(
                    label,
                    vec![CodeLocation::resolve(registers.rip, &mappings, &model_context.objects)],
                    process,
                )
                .row;
            row.fault += &format!(" at {elapsed:.1?}");
            row.no_effect = old == new;
        }
        Ok(None)
    }
}
