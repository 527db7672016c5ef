//! The lines of the user's source files, and the language in which each is written.

use rustc_hash::FxHashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The size of the largest source file that is read.
const MAX_SOURCE_BYTES: u64 = 8 << 20;
/// The directories in which a source file with a relative name is looked for. Java names only a file's package.
const SOURCE_ROOTS: [&str; 4] = ["", "src", "src/main/java", "src/test/java"];

/// A language whose ways of handling errors can be recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceLanguage {
    /// C or C++.
    C,
    Rust,
    Go,
    Python,
    Java,
    JavaScript,
    Other,
}

impl SourceLanguage {
    fn of_file(path: &Path) -> Self {
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("c" | "h" | "cc" | "cpp" | "cxx" | "hh" | "hpp") => Self::C,
            Some("rs") => Self::Rust,
            Some("go") => Self::Go,
            // Only a script has no extension.
            Some("py") | None => Self::Python,
            Some("java") => Self::Java,
            Some("js" | "mjs" | "cjs" | "ts") => Self::JavaScript,
            Some(_) => Self::Other,
        }
    }
}

/// A line of source without its comment.
pub struct CodeLine {
    /// The number of spaces and tabs before the code.
    pub indentation: usize,
    /// The code, with single spaces between its words.
    pub code: String,
}

/// The code of a source file.
pub struct SourceText {
    pub language: SourceLanguage,
    /// The lines, of which line 1 is at index 0.
    pub lines: Vec<CodeLine>,
}

impl SourceText {
    pub fn new(language: SourceLanguage, text: &str) -> Self {
        let comment_marks: &[&str] = if language == SourceLanguage::Python { &["#"] } else { &["//", "/*"] };
        let read_line = |line: &str| {
            let is_outside_string = |&start: &usize| line[..start].matches('"').count().is_multiple_of(2);
            let marks = comment_marks.iter().flat_map(|mark| line.match_indices(mark)).map(|(start, _)| start);
            let start = marks.filter(is_outside_string).min().unwrap_or(line.len());
            let after_comment = line[start..].strip_prefix("/*").and_then(|comment| comment.split_once("*/"));
            let words =
                line[..start].split_whitespace().chain(after_comment.map_or("", |(_, rest)| rest).split_whitespace());
            CodeLine { indentation: line.len() - line.trim_start().len(), code: words.collect::<Vec<_>>().join(" ") }
        };
        Self { language, lines: text.lines().map(read_line).collect() }
    }

    /// Returns the index in `lines` of the line with this number, if the file has it.
    pub fn index_of(&self, number: u32) -> Option<usize> {
        (number as usize).checked_sub(1).filter(|&index| index < self.lines.len())
    }
}

/// Reads each source file once.
pub struct SourceFiles {
    directory: PathBuf,
    by_name: FxHashMap<String, Option<Rc<SourceText>>>,
}

impl SourceFiles {
    /// `directory` is the program's working directory.
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), by_name: FxHashMap::default() }
    }

    /// Returns the code of the file that a frame names, unless that file is not on this machine.
    pub fn open(&mut self, name: &str) -> Option<Rc<SourceText>> {
        let read = || {
            let is_source =
                |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_SOURCE_BYTES);
            let path = SOURCE_ROOTS.iter().map(|root| self.directory.join(root).join(name)).find(is_source)?;
            let text = fs::read(&path).ok()?;
            Some(Rc::new(SourceText::new(SourceLanguage::of_file(&path), &String::from_utf8_lossy(&text))))
        };
        self.by_name.entry(name.into()).or_insert_with(read).clone()
    }
}
