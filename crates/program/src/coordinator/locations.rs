//! Turns the stack in a worker's report into a function, a source line and a backtrace.

use crate::worker::protocol::WorkerInjectionResult;
use results::{FaultedRunStrategy, InjectionRecord, RecordedFaultModelKind};
use stacks::{SymbolizedFrame, Symbolizer};

/// Returns the report's row with its code location filled in. A faulted call is attributed to the innermost frame of
/// the program's own code, and also gets a backtrace.
pub fn row_with_location(report: &WorkerInjectionResult, symbolizer: &mut Symbolizer) -> InjectionRecord {
    let mut row = report.row.clone();
    if row.route == FaultedRunStrategy::Recorded {
        return row;
    }
    let is_schedule = row.model == RecordedFaultModelKind::Schedule;
    if is_schedule && report.frames.is_empty() {
        return row;
    }
    if row.call.is_none() && !is_schedule {
        if let Some(location) = report.frames.first().and_then(|frame| frame.native()) {
            set_location(&mut row, &symbolizer.instruction(location));
        }
        return row;
    }
    let stack = symbolizer.stack(&report.frames);
    row.backtrace = Some(stack.backtrace());
    // The first frame of a `call` fault is the function that fails, and not a caller.
    let callers = match &report.frames[..] {
        [_, callers @ ..] if row.model == RecordedFaultModelKind::Call && stack.starts_in_own_code() => {
            symbolizer.stack(callers)
        }
        _ => stack,
    };
    // For a call without a frame of the program's own, the plan may have supplied the line that opened its file.
    let has_fallback = row.file.is_some() && callers.own_frames().next().is_none();
    if let Some(frame) = callers.leading_frame().filter(|_| !has_fallback) {
        set_location(&mut row, frame);
    }
    row
}

fn set_location(row: &mut InjectionRecord, frame: &SymbolizedFrame) {
    row.object = frame.code.as_ref().and_then(|code| code.object.as_deref()).map(String::from);
    row.address = frame.code.as_ref().map(|code| code.address);
    row.function = frame.function.as_deref().map(String::from);
    row.file = frame.file.as_deref().map(String::from);
    row.line = frame.line;
}
