//! The failing system calls that `--model schedule,syscall` adds to half of its schedules.
//!
//! An instruction count means nothing once the threads are in another order. A fault therefore hits the next call of its
//! kind, on its file, after as many others as the golden run makes.

use super::runner::ScheduleRunner;
use crate::worker::context::ProgramWorkerContext;
use anyhow::Result;
use models::{
    FaultDescriptionColumns, FaultModelContext, ProgramFaultAction, ProgramFaultModel, ProgramSyscallFault, SeededRng,
    SyscallRecorder,
};
use results::InjectionRecord;
use rustc_hash::FxHashMap;
use tracer::hook::InjectionHook;
use tracer::run::StoppedThreadContext;

/// The share of the schedules that get a fault.
const FAULT_CHANCE: f64 = 0.5;

/// A fault for one call of a run whose threads are in any order.
#[derive(Clone)]
pub struct ScheduledCallFault {
    label: FaultDescriptionColumns,
    fault: ProgramSyscallFault,
    /// The number of like calls between the start of the first thread and the faulted call.
    earlier_matches: u64,
}

/// The faults from which the schedules of a campaign draw, grouped by the place in the program that makes the call.
pub struct CallFaultCandidates(Vec<Vec<ScheduledCallFault>>);

/// The fault of a run that has not come to its call yet.
pub struct AwaitedCallFault {
    scheduled: ScheduledCallFault,
    counter: SyscallRecorder,
    hook: Option<Box<dyn InjectionHook>>,
}

impl CallFaultCandidates {
    /// Lists the faults of the calls that the golden run makes once it has threads, if the campaign faults calls.
    pub fn list(context: &ProgramWorkerContext, runner: &mut ScheduleRunner) -> Result<Self> {
        let model = context.models.iter().find_map(|model| match model {
            ProgramFaultModel::SystemCalls(model) => Some(model),
            _ => None,
        });
        let Some(model) = model else { return Ok(Self(Vec::new())) };
        let mut recorder = SyscallRecorder::new(&context.model_context)?;
        recorder.record_run(&mut context.launcher.start(&mut runner.translator, None)?, &mut runner.translator)?;
        let moments = recorder.call_moments().clone();
        let (mut sites, mut numbers) = (Vec::new(), FxHashMap::default());
        for listed in recorder.list_faults(model).faults.into_iter().filter(|listed| listed.moment > runner.start) {
            if let ProgramFaultAction::SystemCall(fault) = listed.fault.action
                && fault.suits_any_order()
            {
                let label = listed.fault.label;
                let number = *numbers.entry(label.site.as_ref().map(|site| site.name.clone())).or_insert(sites.len());
                sites.resize_with(numbers.len(), Vec::new);
                let earlier_matches = moments.count_between(fault.match_key, runner.start, listed.moment);
                sites[number].push(ScheduledCallFault { label, fault, earlier_matches });
            }
        }
        Ok(Self(sites))
    }

    /// Draws the fault of one run, if it gets any.
    pub fn draw(&self, rng: &mut SeededRng) -> Option<ScheduledCallFault> {
        if self.0.is_empty() || !rng.chance(FAULT_CHANCE) {
            return None;
        }
        let site = &self.0[rng.below(self.0.len() as u64) as usize];
        Some(site[rng.below(site.len() as u64) as usize].clone())
    }
}

impl ScheduledCallFault {
    pub fn call_numbers(&self) -> Result<Vec<i64>> {
        self.fault.call_numbers()
    }

    pub fn await_call(&self, context: &FaultModelContext) -> Result<AwaitedCallFault> {
        let hook = Box::new(self.fault.clone().for_exact_mode(&context.spec)?);
        Ok(AwaitedCallFault { scheduled: self.clone(), counter: SyscallRecorder::new(context)?, hook: Some(hook) })
    }

    /// Adds the fault to the row of a schedule.
    pub fn describe_in(&self, row: &mut InjectionRecord) {
        row.fault += &format!(", and {}", self.label.fault);
        row.kind = self.label.kind.clone();
        row.call = self.label.call.clone();
        row.path = self.label.path.clone();
        row.site = self.label.site.as_ref().map(|site| site.name.clone());
    }
}

impl AwaitedCallFault {
    pub fn description(&self) -> &str {
        &self.scheduled.label.fault
    }

    /// Counts the call that a thread has stopped before, and returns the fault's hook if the call is its own.
    pub fn take_if_due(&mut self, stop: &StoppedThreadContext) -> Result<Option<Box<dyn InjectionHook>>> {
        let Some(caller) = stop.caller.filter(|_| self.hook.is_some()) else { return Ok(None) };
        let call = self.counter.identify(stop.tracee, caller, stop.tracee.registers.rax as i64)?;
        let ScheduledCallFault { fault, earlier_matches, .. } = &self.scheduled;
        let is_due =
            call.is_some_and(|call| (call.match_key, call.earlier_matches) == (fault.match_key, *earlier_matches));
        Ok(self.hook.take_if(|_| is_due))
    }
}
