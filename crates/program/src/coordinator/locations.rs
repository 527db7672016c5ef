//! Turns the code addresses in a worker's report into functions, source lines and backtraces.

use crate::worker::protocol::WorkerInjectionResult;
use linux::elf::SourceLine;
use results::{InjectionRecord, RecordedFaultModelKind};
use tracer::backtrace::CodeLocation;
use tracer::objects;
use tracer::objects::ElfCache;

const MAX_BACKTRACE_LINES: usize = 24;

/// A stack frame with the function and the source lines that its address belongs to.
struct SymbolizedFrame<'a> {
    frame: &'a CodeLocation,
    function: Option<String>,
    /// The source lines. There are several if functions were inlined, and the innermost comes first.
    lines: Vec<SourceLine>,
}

impl<'a> SymbolizedFrame<'a> {
    fn new(frame: &'a CodeLocation, objects: &ElfCache, with_lines: bool) -> Self {
        let elf = objects.for_location(frame);
        let function = elf.as_ref().and_then(|elf| Some(elf.symbol_at(frame.address)?.name()));
        Self {
            frame,
            function,
            lines: elf.filter(|_| with_lines).map(|elf| elf.source_lines(frame.address)).unwrap_or_default(),
        }
    }

    /// Formats the frame as lines of a backtrace, one for each inlined function.
    fn describe(&self) -> Vec<String> {
        let object =
            self.frame.object.as_deref().map_or("generated code", |path| path.rsplit('/').next().unwrap_or(path));
        let in_object = format!("{object}+{:#x}", self.frame.address);
        let named = |function: Option<&String>, location: String| {
            function.map_or(location.clone(), |name| format!("{name} ({location})"))
        };
        let in_source = |line: &SourceLine| {
            named(line.function.as_ref().or(self.function.as_ref()), format!("{}:{}", line.file, line.number))
        };
        match &self.lines[..] {
            [] if self.frame.object.is_none() => vec![object.into()],
            [] => vec![named(self.function.as_ref(), in_object)],
            lines => lines.iter().map(in_source).collect(),
        }
    }
}

/// Formats a code location as its function and source line, or as an offset in its object if no line is known.
pub fn describe_frame(frame: &CodeLocation, objects: &ElfCache) -> String {
    SymbolizedFrame::new(frame, objects, true).describe().swap_remove(0)
}

/// Returns the report's row with its code location filled in. A faulted call is attributed to the place in the user's
/// code that made it, if the debug information shows one, and also gets a backtrace.
pub fn row_with_location(report: &WorkerInjectionResult, objects: &ElfCache) -> InjectionRecord {
    let mut row = report.row.clone();
    let is_call = row.call.is_some();
    let symbolize = |frame| SymbolizedFrame::new(frame, objects, !(is_call && frame.is_in_runtime()));
    let frames: Vec<_> = report.frames.iter().map(symbolize).collect();
    // The first frame of a `call` fault is the function that fails, and not a caller.
    let callers = frames.iter().skip(usize::from(row.model == RecordedFaultModelKind::Call));
    let callers: Vec<_> = callers.filter(|caller| is_call && !caller.frame.is_in_runtime()).collect();
    let in_user_code = callers.iter().find_map(|&caller| {
        let line = caller.lines.iter().find(|line| objects::is_user_code(line))?;
        Some((caller, Some(line)))
    });
    let nearest = callers.first().copied().or(frames.first()).map(|frame| (frame, frame.lines.first()));
    if let Some((location, line)) = in_user_code.or(nearest) {
        row.object = location.frame.object.as_deref().map(String::from);
        row.address = Some(location.frame.address);
        row.function = location.function.clone();
        row.file = line.map(|line| line.file.clone());
        row.line = line.map(|line| line.number);
    }
    if is_call {
        row.backtrace = Some(format_backtrace(&frames));
    }
    row
}

/// Formats the backtrace of a call. Of the frames inside the C library, it shows only the one by which that was
/// entered.
fn format_backtrace(frames: &[SymbolizedFrame]) -> String {
    let (in_runtime, outside) = frames.split_at(frames.iter().take_while(|frame| frame.frame.is_in_runtime()).count());
    let entry = in_runtime.last().and_then(|frame| frame.describe().pop());
    let is_startup =
        |frame: &SymbolizedFrame| frame.function.as_deref().is_some_and(|name| name.starts_with("__libc_start"));
    let callers = outside.iter().take_while(|frame| !is_startup(frame));
    let mut lines: Vec<_> = entry.into_iter().chain(callers.flat_map(SymbolizedFrame::describe)).collect();
    lines.dedup();
    lines.truncate(MAX_BACKTRACE_LINES);
    lines.join("\n")
}
