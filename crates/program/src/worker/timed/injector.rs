//! Takes a fault to its outcome in timed mode, with further attempts if a run ends before the fault is injected.

use super::controls::ControlRunTally;
use super::injection::TimedModeInjectionHook;
use super::schedule::TimedInjectionDueTime;
use crate::plan::InjectionRequest;
use crate::worker::context::ProgramWorkerContext;
use crate::worker::engine::InjectionEngine;
use crate::worker::protocol::WorkerInjectionResult;
use ::timed::{TimedModeHangLimits, TimedModeRun, TimedRunResourceUsage};
use anyhow::{Result, bail};
use models::{FaultDescriptionColumns, PlannedProgramFault, ProgramFaultAction};
use outcome::FailedCallTraits;
use results::{FaultedRunStrategy, InjectionOutcome};
use rustc_hash::FxHashSet;
use std::time::{Duration, Instant};
use tracer::kernel::VirtualWallClock;
use tracer::run::{HangReason, ProgramTermination};

/// The most runs that are made for a system call fault whose call does not occur.
const MAX_SYSCALL_ATTEMPTS: u32 = 4;
/// The most runs that may end before a bit fault is injected. On a busy machine, the injection time is easily missed.
const MAX_BIT_FLIP_ATTEMPTS: u32 = 10;
/// How often a fault of a system call has to be silent again for that to be no chance variation of the program.
const SILENT_CONFIRMATIONS: u32 = 3;
/// The further time that a run gets after a failed call. A correct program may wait and try again, or print a backtrace.
const ERROR_PATH_TIME: Duration = Duration::from_secs(10);

/// The engine that injects each fault into a new native run, which may have several threads and processes.
pub struct TimedModeInjector {
    pub context: ProgramWorkerContext,
    /// The time and memory that an undisturbed golden run uses.
    pub golden_usage: TimedRunResourceUsage,
    /// The time and memory that a golden run uses if it is stopped at its system calls, as a run with a system call
    /// fault is.
    pub traced_usage: TimedRunResourceUsage,
    /// Whether the wall clock advances for the program, instead of being frozen.
    pub date_moves: bool,
    /// The cgroup under which runs with a memory or CPU limit get their own.
    pub cgroup: Option<sandbox::cgroup::Cgroup>,
    /// The failed calls after which a run has hung even with the time for a long error path.
    pub(super) hanging_sites: FxHashSet<FailedCallSite>,
    pub(super) controls: ControlRunTally,
}

/// The place in the program at which a call fails, and whether it goes on failing.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct FailedCallSite {
    site: Option<String>,
    is_permanent: bool,
}

impl FailedCallSite {
    /// Describes a request's fault, if that is a failed call.
    fn of(context: &ProgramWorkerContext, request: &InjectionRequest) -> Option<Self> {
        let planned = request.fault.as_ref()?;
        let ProgramFaultAction::SystemCall(fault) = planned.action.first() else { return None };
        let row = context.blank_report(request, planned.row_label()).row;
        FailedCallTraits::of(&row).is_some().then(|| Self { site: row.site, is_permanent: fault.is_permanent() })
    }
}

/// Returns the wall clock for a run that starts now.
pub fn date_mode(date_moves: bool) -> VirtualWallClock {
    if date_moves { VirtualWallClock::Running { since: Instant::now() } } else { VirtualWallClock::Frozen }
}

impl TimedModeInjector {
    /// Makes runs until one gets the fault, and judges that one.
    fn inject_once(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        let context = &self.context;
        let mut schedule = TimedInjectionDueTime::new(request.moment, self.golden_usage.wall_time);
        let mut attempts = 0;
        let (expected_usage, max_attempts) = if request.fault.is_some() {
            (&self.traced_usage, MAX_SYSCALL_ATTEMPTS)
        } else {
            (&self.golden_usage, MAX_BIT_FLIP_ATTEMPTS)
        };
        let failed_call = FailedCallSite::of(context, request);
        // Waiting out every hang at one site would be slow, and would not change the finding.
        let error_path_time = match &failed_call {
            Some(site) if !self.hanging_sites.contains(site) => ERROR_PATH_TIME,
            _ => Duration::ZERO,
        };
        while attempts < max_attempts {
            let mut injection = TimedModeInjectionHook::new(context, request, &mut schedule)?;
            let mut timed_run = TimedModeRun::start(&context.launcher, date_mode(self.date_moves), None, &injection)?;
            injection.files = Some(timed_run.files.clone());
            let mut allowance = TimedModeHangLimits::from_golden(expected_usage, injection.delay() + error_path_time);
            if let Some(timeout) = context.model_context.spec.timeout {
                allowance.charged_time = Duration::MAX;
                allowance.wall_time = timeout + expected_usage.wall_time;
            }
            let termination = timed_run.finish(&allowance, &mut injection)?;
            let files = timed_run.files.clone();
            let killed_child = timed_run.first_killed_child.take();
            let length = timed_run.usage.wall_time;
            let memory_faults = timed_run.memory_faults.clone();
            let timing = outcome::FaultedRunTiming {
                has_golden_clock: false,
                is_concurrent: timed_run.has_had_several_threads(),
            };
            drop(timed_run);
            let Some((mut report, at_fault)) = injection.injected else {
                // A run that was abandoned for an earlier injection time is no attempt. One that ended too soon is, and
                // the next attempt injects earlier.
                if !std::mem::take(&mut schedule.is_past) {
                    attempts += 1;
                    schedule.run_duration = length.min(schedule.run_duration) * 3 / 4;
                }
                continue;
            };
            if !report.row.no_effect {
                context.judge(
                    &mut report,
                    termination,
                    &files,
                    at_fault.as_ref().unwrap_or(&context.judge.golden.files),
                    &memory_faults,
                    timing,
                )?;
            }
            if termination == ProgramTermination::Hang(HangReason::Time) {
                self.hanging_sites.extend(failed_call);
            }
            if let Some(killed_child) = killed_child.filter(|_| report.row.outcome != InjectionOutcome::NotInjected) {
                report.row.ending = Some(format!("{termination}, after {killed_child}"));
            }
            report.row.route = FaultedRunStrategy::Timed;
            return Ok(report);
        }
        let not_injected_label = || FaultDescriptionColumns {
            fault: "no thread was caught where a fault could hit it".into(),
            ..FaultDescriptionColumns::default()
        };
        let mut report = context.blank_report(
            request,
            request.fault.as_ref().map_or_else(not_injected_label, PlannedProgramFault::row_label),
        );
        report.row.route = FaultedRunStrategy::Timed;
        Ok(report)
    }

    /// Whether a fault of a system call, which unlike a bit fault can be placed again, is silent each time.
    fn is_silent_again(&mut self, request: &InjectionRequest) -> Result<bool> {
        for _ in 0..SILENT_CONFIRMATIONS {
            if request.fault.is_none() || self.inject_once(request)?.row.outcome != InjectionOutcome::Silent {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl InjectionEngine for TimedModeInjector {
    fn inject(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        if let Some(ProgramFaultAction::ResourceLimit(limit)) = request.fault.as_ref().map(|planned| &planned.action) {
            return self.run_with_limit(request, *limit);
        }
        let report = self.inject_once(request)?;
        self.controls.add_faulted_run();
        let is_silent = report.row.outcome == InjectionOutcome::Silent;
        if is_silent && self.controls.is_control_due() && !self.is_silent_again(request)? {
            while self.controls.is_control_due() {
                let start = Instant::now();
                let (control, _) = self.repeat_golden_run(&mut ())?;
                self.context.ensure_golden_results(control.termination, &control.files)?;
                self.controls.add_control_run(start.elapsed());
            }
        }
        Ok(report)
    }

    fn replay(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        self.inject(request)
    }

    fn debug(&mut self, _: &InjectionRequest) -> Result<()> {
        bail!("--gdb needs the instruction clock")
    }
}
