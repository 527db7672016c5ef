//! A call stack with its functions and source lines, and the frames in it that count as the program's own.

use crate::ownership::{CodeOwner, base_name};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::Arc;
use tracer::objects::{self, CodeLocation};

const MAX_BACKTRACE_LINES: usize = 24;
/// The frames of a program that leaves all of its work to a library, which are `_start` and `main`.
const LAUNCHER_FRAMES: usize = 2;

/// Parts of the names of the functions through which buffered streams read and write.
const BUFFERING_FUNCTIONS: &[&str] = &["_IO_", "basic_filebuf", "__basic_file", "BufWriter", "BufReader", "bufio."];
/// The starts of the source files of the code with which interpreters load modules and classes.
const MODULE_LOADERS: &[&str] = &[
    "<frozen importlib",
    "<frozen zipimport",
    "java/lang/ClassLoader",
    "jdk/internal/loader/",
    "node:internal/modules/",
];
/// The marks that compilers put between a function's name and that of a closure in it.
const CLOSURE_MARKS: &[&str] = &["::{{closure}}", "::{closure", ".func", ".deferwrap", ".gowrap"];

/// A line of source code, and the function that contains it.
#[derive(Clone, Serialize, Deserialize)]
pub struct SourcePosition {
    pub function: Option<Arc<str>>,
    pub file: Arc<str>,
    pub line: Option<u32>,
}

/// One function on a call stack. A function that was inlined, or that ended in a tail call, has a frame of its own.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SymbolizedFrame {
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// The frame's machine code, unless it is a frame of a script.
    pub code: Option<CodeLocation>,
    pub(crate) owner: CodeOwner,
    /// The address at which the function starts, if it has no name.
    pub(crate) function_start: Option<u64>,
    /// A number that tells the function's calls apart where `line` does not: an address, or an offset in bytecode.
    pub(crate) call_offset: Option<u64>,
}

/// What identifies a function among the frames of one campaign.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FunctionIdentity {
    /// The path of the source file, or else of the object file.
    pub container: Arc<str>,
    /// The name without its parameters. A closure has the name of the function that contains it.
    pub name: Option<String>,
    start: Option<u64>,
}

impl SymbolizedFrame {
    pub(crate) fn function_identity(&self) -> FunctionIdentity {
        let container = self.file.clone().or_else(|| self.code.as_ref()?.object.clone()).unwrap_or_default();
        FunctionIdentity {
            container,
            name: self.function.as_deref().map(enclosing_function),
            start: self.function_start,
        }
    }

    pub(crate) fn source_position(&self) -> Option<SourcePosition> {
        Some(SourcePosition { function: self.function.clone(), file: self.file.clone()?, line: self.line })
    }

    /// Whether the frame is in a language's runtime or standard library.
    pub fn is_runtime(&self) -> bool {
        self.owner == CodeOwner::Runtime
    }

    fn is_in_c_library(&self) -> bool {
        self.code.as_ref().is_some_and(CodeLocation::is_in_runtime)
    }
}

/// Reduces a function's name to what a rebuild leaves the same: no types, and no number that a compiler has given to a
/// closure or a copy.
fn enclosing_function(name: &str) -> String {
    let is_closure_mark = |start: usize, mark: &str| {
        mark.starts_with("::") || name[start + mark.len()..].starts_with(|next: char| next.is_ascii_digit())
    };
    let marks = CLOSURE_MARKS.iter().flat_map(|mark| name.match_indices(mark));
    let end = marks.filter(|&(start, mark)| is_closure_mark(start, mark)).map(|(start, _)| start).min();
    let name = &name[..end.unwrap_or(name.len())];
    // Java calls a lambda in the method `save` something like `lambda$save$0`.
    match name.split_once("lambda$") {
        Some((class, rest)) => format!("{class}{}", rest.split('$').next().unwrap_or(rest)),
        None => objects::plain_function_name(name),
    }
}

impl fmt::Display for SymbolizedFrame {
    /// Writes the frame as `function (file:line)`, with an offset in the object file if there is no source file.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let place = match (&self.file, self.line, &self.code) {
            (Some(file), Some(line), _) => format!("{file}:{line}"),
            (Some(file), None, _) => file.to_string(),
            (None, _, Some(CodeLocation { object: Some(path), address })) => {
                format!("{}+{address:#x}", base_name(path))
            }
            (None, ..) => "generated code".into(),
        };
        match &self.function {
            Some(function) => write!(formatter, "{function} ({place})"),
            None => formatter.write_str(&place),
        }
    }
}

/// A call stack whose frames have their functions and source lines. The innermost frame comes first.
pub struct SymbolizedStack {
    /// A number that no other stack of the same [`Symbolizer`](crate::Symbolizer) has.
    pub id: usize,
    pub frames: Vec<SymbolizedFrame>,
    /// The indices of the program's own frames.
    own: Vec<usize>,
}

impl SymbolizedStack {
    pub(crate) fn new(id: usize, frames: Vec<SymbolizedFrame>) -> Self {
        // Without any frame of the user's, the subject is a stripped program or an installed package.
        let count = |owner| frames.iter().filter(|frame| frame.owner == owner).count();
        let last_own = match (count(CodeOwner::User), count(CodeOwner::Program)) {
            (0, 0..=LAUNCHER_FRAMES) => CodeOwner::Dependency,
            (0, _) => CodeOwner::Program,
            _ => CodeOwner::User,
        };
        let own = (0..frames.len()).filter(|&index| frames[index].owner <= last_own).collect();
        Self { id, frames, own }
    }

    /// The program's own frames, innermost first. They are the user's, or else a stripped program's. If that only
    /// starts a library, or there is none, they are all outside the runtime.
    pub fn own_frames(&self) -> impl Iterator<Item = &SymbolizedFrame> + Clone {
        self.own.iter().map(|&index| &self.frames[index])
    }

    /// Whether the innermost frame is one of the program's own.
    pub fn starts_in_own_code(&self) -> bool {
        self.own.first() == Some(&0)
    }

    /// The index of the innermost frame among those that are of most interest to the user.
    fn leading_index(&self) -> Option<usize> {
        self.own.iter().copied().min_by_key(|&index| self.frames[index].owner)
    }

    /// The frame to show first. Without a frame of the program's own, it is the innermost outside the C library.
    pub fn leading_frame(&self) -> Option<&SymbolizedFrame> {
        let outside_c_library = || self.frames.iter().find(|frame| !frame.is_in_c_library());
        self.leading_index().map(|index| &self.frames[index]).or_else(outside_c_library).or(self.frames.first())
    }

    /// The frames that the program's innermost own frame has called, or all if it has none.
    fn called_frames(&self) -> &[SymbolizedFrame] {
        &self.frames[..self.own.first().copied().unwrap_or(self.frames.len())]
    }

    /// The plain name of the function that the program's innermost own frame has called, if that is known.
    pub fn called_function(&self) -> Option<String> {
        let name = self.called_frames().last().filter(|_| !self.own.is_empty())?.function.as_deref()?;
        // Of a path such as `std::sync::Mutex::lock`, the type and the method are enough.
        let name = enclosing_function(name);
        let start = name.rmatch_indices("::").nth(1).map_or(0, |(index, separator)| index + separator.len());
        Some(name[start..].trim_start_matches('_').into())
    }

    /// Whether the call comes from a buffered stream, and so may carry data that other lines have written.
    pub(crate) fn is_buffered(&self) -> bool {
        let mut names = self.called_frames().iter().filter_map(|frame| frame.function.as_deref());
        names.any(|name| BUFFERING_FUNCTIONS.iter().any(|part| name.contains(part)))
    }

    /// Whether a dependency makes the call on behalf of the program's own code.
    pub(crate) fn is_made_by_dependency(&self) -> bool {
        self.called_frames().iter().any(|frame| frame.owner == CodeOwner::Dependency)
    }

    /// Whether the innermost frame outside the runtime is a dependency's, even if that counts as the program's own.
    pub(crate) fn starts_in_dependency(&self) -> bool {
        let mut owners = self.frames.iter().map(|frame| frame.owner);
        owners.find(|&owner| owner != CodeOwner::Runtime) == Some(CodeOwner::Dependency)
    }

    /// Whether an interpreter makes the call in order to load a module or a class.
    pub fn is_loading_code(&self) -> bool {
        let mut files = self.called_frames().iter().filter_map(|frame| frame.file.as_deref());
        files.any(|file| MODULE_LOADERS.iter().any(|start| file.starts_with(start)))
    }

    /// Formats the stack with one frame on each line. Of the runtime's frames it shows only the one that the program
    /// called, and of a dependency that the program called only the first and the last.
    pub fn backtrace(&self) -> String {
        let in_runtime = match self.own.is_empty() {
            true => self.frames.iter().take_while(|frame| frame.is_in_c_library()).count(),
            false => self.frames.iter().take_while(|frame| frame.owner == CodeOwner::Runtime).count(),
        };
        let lead = self.leading_index().unwrap_or(in_runtime);
        let is_shown = |&(index, frame): &(usize, &SymbolizedFrame)| match index {
            _ if index < lead => [in_runtime.saturating_sub(1), in_runtime, lead - 1].contains(&index),
            _ if self.own.is_empty() => !frame.is_in_c_library(),
            _ => frame.owner != CodeOwner::Runtime,
        };
        let mut lines: Vec<_> =
            self.frames.iter().enumerate().filter(is_shown).map(|(_, frame)| frame.to_string()).collect();
        lines.dedup();
        lines.truncate(MAX_BACKTRACE_LINES);
        lines.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closure_or_a_copy_has_the_name_of_its_function() {
        for (name, expected) in [
            ("main.save.func1.2", "main.save"),
            ("main.(*Store).functions", "main.(*Store).functions"),
            ("app::save::{{closure}}", "app::save"),
            ("com.acme.Store.lambda$save$3", "com.acme.Store.save"),
            ("bool store::save<int>(int const&) [clone .isra.0]", "store::save"),
            ("save.constprop.0", "save"),
            ("<module>", "<module>"),
        ] {
            assert_eq!(enclosing_function(name), expected);
        }
    }
}
