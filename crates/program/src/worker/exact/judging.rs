//! Judges an exact-mode run that has ended, with what only the tracer knows of its threads and processes.

use super::deadlock;
use super::injector::ExactModeInjector;
use crate::worker::protocol::WorkerInjectionResult;
use anyhow::Result;
use outcome::FaultedRunTiming;
use results::FindingSeverity;
use tracer::run::{ExactModeRun, ProgramTermination, SandboxedRunFiles};

impl ExactModeInjector {
    /// Takes the run down, and fills in its outcome. `at_fault` holds the files as they were at the injection.
    pub fn judge_ended_run(
        &self,
        report: &mut WorkerInjectionResult,
        termination: ProgramTermination,
        mut run: ExactModeRun,
        at_fault: &SandboxedRunFiles,
    ) -> Result<()> {
        let objects = &self.context.model_context.objects;
        let files = run.files.clone();
        let denied = run.kernel.unsupported_feature;
        let timing = FaultedRunTiming {
            has_golden_clock: self.golden_end_time == Some(run.kernel.virtual_time()),
            is_concurrent: run.kernel.tasks.threads_created() > 1,
        };
        let mut memory_faults = run.memory_faults.clone();
        if matches!(termination, ProgramTermination::Signal { number: libc::SIGABRT, .. })
            && report.row.call.is_some()
            && memory_faults.abort_message.is_none()
        {
            memory_faults.abort_message = tracer::read_abort_message(&run.tracee, objects);
        }
        let killed_child =
            run.killed_children.iter().find(|child| !self.golden_killed_children.contains(child)).cloned();
        let is_cut_off = run.has_cut_off_processes && !self.does_golden_run_cut_off;
        let blocked_threads = deadlock::describe_threads(&mut run, termination, objects)?;
        drop(run);

        self.context.judge(report, termination, &files, at_fault, &memory_faults, timing)?;
        if !blocked_threads.is_empty() {
            report.row.difference = Some(blocked_threads.join("\n"));
            report.differences = blocked_threads;
        }
        if is_cut_off {
            report.row.ending = Some(format!("{termination}, while another process was still running"));
            // That process might yet have put things right.
            report.row.severity = report.row.severity.map(|severity| severity.max(FindingSeverity::Medium));
        }
        if let Some(killed_child) = killed_child {
            report.row.ending = Some(format!("{termination}, after {killed_child}"));
        }
        if let Some(what) = denied {
            report.row.ending = Some(format!("{termination}, after it was denied {what}"));
            report.row.denied = Some(what.into());
            // The harm may come from the denial, which is no part of the fault, and so is not certain.
            report.row.severity = report.row.severity.map(|severity| severity.max(FindingSeverity::Medium));
        }
        Ok(())
    }
}
