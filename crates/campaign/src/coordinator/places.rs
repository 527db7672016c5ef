//! Turns addresses into functions and source lines.

use crate::objects::{self, Objects};
use crate::stacks::Frame;
use crate::worker::protocol::Report;
use linux::elf::Line;
use results::Injection;

/// How many lines a backtrace has at most.
const DEEPEST: usize = 24;

struct Place<'a> {
    frame: &'a Frame,
    function: Option<String>,
    /// The innermost first, if functions were inlined.
    lines: Vec<Line>,
}

impl<'a> Place<'a> {
    fn of(frame: &'a Frame, objects: &Objects, with_lines: bool) -> Self {
        let elf = objects.of(frame);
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
        let named = |function: Option<&String>, place: String| {
            function.map_or(place.clone(), |name| format!("{name} ({place})"))
        };
        let in_source = |line: &Line| {
            named(line.function.as_ref().or(self.function.as_ref()), format!("{}:{}", line.file, line.number))
        };
        match &self.lines[..] {
            [] if self.frame.object.is_none() => vec![object.into()],
            [] => vec![named(self.function.as_ref(), in_object)],
            lines => lines.iter().map(in_source).collect(),
        }
    }
}

pub fn describe(frame: &Frame, objects: &Objects) -> String {
    Place::of(frame, objects, true).describe().swap_remove(0)
}

/// The row with its place in the code. That of a call is where the programmer made it, if anything tells.
pub fn located(report: &Report, objects: &Objects) -> Injection {
    let (mut row, is_call) = (report.row.clone(), report.row.call.is_some());
    let place = |frame| Place::of(frame, objects, !(is_call && frame.is_in_runtime()));
    let places: Vec<_> = report.frames.iter().map(place).collect();
    // The first frame of a `call` fault is the function that fails.
    let callers =
        places.iter().skip(usize::from(row.model == "call")).filter(|place| is_call && !place.frame.is_in_runtime());
    let own = callers
        .clone()
        .find_map(|place| Some((place, Some(place.lines.iter().find(|line| objects::is_own_line(line))?))));
    let nearest = || callers.clone().next().or(places.first()).map(|place| (place, place.lines.first()));
    if let Some((place, line)) = own.or_else(nearest) {
        (row.object, row.address) = (place.frame.object.as_deref().map(String::from), Some(place.frame.address));
        row.function = place.function.clone();
        (row.file, row.line) = line.map(|line| (line.file.clone(), line.number)).unzip();
    }
    if is_call {
        // What goes on inside the C library is of no interest, but the function by which it was entered is.
        let inside = places.iter().take_while(|place| place.frame.is_in_runtime()).count();
        let entry = places[..inside].last().and_then(|place| place.describe().pop());
        let outside = places[inside..]
            .iter()
            .take_while(|place| place.function.as_deref().is_none_or(|name| !name.starts_with("__libc_start")));
        let mut lines: Vec<_> = entry.into_iter().chain(outside.flat_map(Place::describe)).collect();
        lines.dedup();
        lines.truncate(DEEPEST);
        row.backtrace = Some(lines.join("\n"));
    }
    row
}
