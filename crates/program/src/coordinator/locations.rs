//! Turns addresses into functions and source lines.

use crate::worker::protocol::InjectionReport;
use linux::elf::SourceLine;
use results::InjectionRecord;
use tracer::backtrace::CodeLocation;
use tracer::objects;
use tracer::objects::ElfCache;

/// How many lines a backtrace has at most.
const MAX_BACKTRACE_LINES: usize = 24;

struct SymbolizedFrame<'a> {
    frame: &'a CodeLocation,
    function: Option<String>,
    /// The innermost first, if functions were inlined.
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

pub fn describe_frame(frame: &CodeLocation, objects: &ElfCache) -> String {
    SymbolizedFrame::new(frame, objects, true).describe().swap_remove(0)
}

/// The row with its place in the code. That of a call is where the programmer made it, if anything tells.
pub fn row_with_location(report: &InjectionReport, objects: &ElfCache) -> InjectionRecord {
    let (mut row, is_call) = (report.row.clone(), report.row.call.is_some());
    let location = |frame| SymbolizedFrame::new(frame, objects, !(is_call && frame.is_in_runtime()));
    let locations: Vec<_> = report.frames.iter().map(location).collect();
    // The first frame of a `call` fault is the function that fails.
    let callers = locations
        .iter()
        .skip(usize::from(row.model == "call"))
        .filter(|location| is_call && !location.frame.is_in_runtime());
    let own = callers
        .clone()
        .find_map(|location| Some((location, Some(location.lines.iter().find(|line| objects::is_user_code(line))?))));
    let nearest = || callers.clone().next().or(locations.first()).map(|location| (location, location.lines.first()));
    if let Some((location, line)) = own.or_else(nearest) {
        (row.object, row.address) = (location.frame.object.as_deref().map(String::from), Some(location.frame.address));
        row.function = location.function.clone();
        (row.file, row.line) = line.map(|line| (line.file.clone(), line.number)).unzip();
    }
    if is_call {
        // What goes on inside the C library is of no interest, but the function by which it was entered is.
        let inside = locations.iter().take_while(|location| location.frame.is_in_runtime()).count();
        let entry = locations[..inside].last().and_then(|location| location.describe().pop());
        let outside = locations[inside..]
            .iter()
            .take_while(|location| location.function.as_deref().is_none_or(|name| !name.starts_with("__libc_start")));
        let mut lines: Vec<_> = entry.into_iter().chain(outside.flat_map(SymbolizedFrame::describe)).collect();
        lines.dedup();
        lines.truncate(MAX_BACKTRACE_LINES);
        row.backtrace = Some(lines.join("\n"));
    }
    row
}
