//! Names the way in which a schedule has failed. Schedules that fail in the same way are one finding.

use crate::worker::protocol::WorkerInjectionResult;
use anyhow::Result;
use results::{FindingSeverity, InjectionOutcome, InjectionRecord};
use stacks::{StackFrame, StackReader, Symbolizer};
use std::collections::BTreeSet;
use tracer::objects::ElfCache;
use tracer::run::{ExactModeRun, HangReason, ProgramTermination};

/// What the schedules of one finding have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ScheduleFailure {
    site: Option<String>,
    outcome: InjectionOutcome,
    pub severity: FindingSeverity,
}

impl ScheduleFailure {
    pub fn of(row: &InjectionRecord) -> Option<Self> {
        Some(Self { site: row.site.clone(), outcome: row.outcome, severity: row.severity? })
    }
}

/// Where in the program a run has crashed or deadlocked.
pub struct FailurePlace {
    /// A name for it that holds no line number.
    site: String,
    /// The stack of the thread that has crashed, or of one that waits for a lock.
    frames: Vec<StackFrame>,
}

/// Finds the place of a crash or a deadlock, in a run that has ended.
pub fn locate(
    run: &mut ExactModeRun,
    termination: ProgramTermination,
    objects: &ElfCache,
) -> Result<Option<FailurePlace>> {
    let mut symbolizer = Symbolizer::new(objects);
    let mut function_of = |frames: &[StackFrame]| {
        let stack = symbolizer.stack(frames);
        stack.leading_frame().and_then(|frame| frame.function.clone()).unwrap_or("unknown code".into())
    };
    match termination {
        ProgramTermination::Signal { number, .. } if run.is_in_main_process() => {
            let frames = StackReader::new(objects).read(&run.tracee)?;
            let site = format!("{} in {}", linux::process::signal_name(number), function_of(&frames));
            Ok(Some(FailurePlace { site, frames }))
        }
        ProgramTermination::Hang(HangReason::Deadlock | HangReason::Blocked) => {
            let mut threads =
                run.inspect_threads(|thread| Ok((thread.awaited, StackReader::new(objects).read(thread.tracee)?)))?;
            // A thread that only waits for another to end is no part of the bug, unless all do.
            if threads.iter().any(|(awaited, _)| !awaited.is_end_of_task()) {
                threads.retain(|(awaited, _)| !awaited.is_end_of_task());
            }
            let functions = BTreeSet::from_iter(threads.iter().map(|(_, frames)| function_of(frames)));
            let site = format!("deadlock in {}", Vec::from_iter(functions).join(", "));
            Ok(threads.pop().map(|(_, frames)| FailurePlace { site, frames }))
        }
        _ => Ok(None),
    }
}

/// Gives the report of a run that has been judged the site of its finding.
pub fn assign_site(report: &mut WorkerInjectionResult, place: Option<FailurePlace>) {
    let row = &mut report.row;
    let Some(severity) = row.severity else { return };
    if let Some(FailurePlace { site, frames }) = place {
        (row.site, report.frames) = (Some(site), frames);
        return;
    }
    // A run with a failed call already has that call's site.
    row.site.get_or_insert_with(|| match (row.outcome, row.exit_status) {
        (InjectionOutcome::Hang, _) => "a schedule that never ends".into(),
        (InjectionOutcome::Correct, _) => "the order of the output".into(),
        (InjectionOutcome::Silent, _) if severity == FindingSeverity::High => "a schedule that fails --check".into(),
        (InjectionOutcome::Silent, _) => "a schedule with other results".into(),
        (_, Some(0)) => "an error that ends a thread or a child".into(),
        (_, Some(status)) => format!("an error with exit {status}"),
        (_, None) => row.signal.clone().unwrap_or_default(),
    });
}
