//! What makes two call sites the same, and the names that call sites get in results files and baselines.

use super::source_text::SourceFiles;
use crate::ownership::base_name;
use crate::symbolized::{FunctionIdentity, SymbolizedFrame};
use std::rc::Rc;

/// The number of characters of a line of source that go into a site's name.
const MAX_QUOTED_CHARACTERS: usize = 120;

/// A line of a function, or a call instruction in code that has no lines.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CodePlace {
    pub function: FunctionIdentity,
    pub line: Option<u32>,
    call_offset: Option<u64>,
}

impl CodePlace {
    pub fn of(frame: &SymbolizedFrame) -> Self {
        Self { function: frame.function_identity(), line: frame.line, call_offset: frame.call_offset }
    }

    /// Returns the code on the place's line. A line that is only that of the function's start does not count.
    fn quote(&self, sources: &mut SourceFiles) -> Option<String> {
        let source = sources.open(&self.function.container).filter(|_| self.call_offset.is_none())?;
        let code = &source.lines[source.index_of(self.line?)?].code;
        (!code.is_empty()).then(|| code.chars().take(MAX_QUOTED_CHARACTERS).collect())
    }

    /// Names the place's file and function, as in `save.c: save`.
    fn function_label(&self) -> String {
        let file = base_name(&self.function.container);
        self.function.name.as_ref().map_or(file.into(), |name| format!("{file}: {name}"))
    }
}

/// What identifies a call site within one campaign.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CallSiteIdentity {
    /// A place in the program's code, followed by the places in the helpers through which it opens its file.
    Code(Vec<CodePlace>),
    /// Like `Code`, for a file that is opened there and read on other lines. One line may open an input and an output.
    Input(Vec<CodePlace>),
    /// Whatever one program does with one file, where no place in its code is responsible.
    File { program: Rc<str>, file: Rc<str> },
}

impl CallSiteIdentity {
    /// Names the site without any line number, address or directory of the build. `first_call` describes the site's
    /// first call, and stands in for source code that is missing.
    pub fn name(&self, first_call: &str, sources: &mut SourceFiles) -> String {
        let name = match self {
            Self::File { program, file } => format!("{program}: {file}"),
            Self::Code(places) => name_places(places, first_call, sources),
            Self::Input(places) => name_places(places, first_call, sources) + " (reading)",
        };
        // A baseline has one site on each line.
        name.replace(char::is_control, " ")
    }
}

fn name_places(places: &[CodePlace], first_call: &str, sources: &mut SourceFiles) -> String {
    let quoted = |place: &CodePlace| Some(format!("{}: {}", place.function_label(), place.quote(sources)?));
    match places.iter().map(quoted).collect::<Option<Vec<_>>>() {
        Some(quoted) => quoted.join(" > "),
        None => format!("{}: {first_call}", places.first().map(CodePlace::function_label).unwrap_or_default()),
    }
}
