//! Recognises the ways in which source code lets an error end: a handler that swallows it, a result that is ignored,
//! and a function that has no way to return it.
//!
//! This reads lines and their indentation, and parses no language. It only decides which faults are one finding, and
//! never whether a fault is one.

use super::source_text::{CodeLine, SourceLanguage, SourceText};

/// The names in a handler's clause with which it catches a failed system call.
#[rustfmt::skip]
const IO_EXCEPTIONS: &[&str] = &[
    "OSError", "IOError", "EnvironmentError", "Exception", "BaseException", "IOException", "UncheckedIOException",
    "Throwable", "exception", "runtime_error", "system_error", "filesystem_error", "failure",
];
/// The words with which a handler passes an error on.
const ESCALATIONS: &[&str] = &["raise", "throw", "exit", "_exit", "exitCode", "abort", "reject"];
/// The words with which a `try` statement goes on at its own indentation.
const TRY_CONTINUATIONS: &[&str] = &["{", "}", ")", "except", "catch", "else", "finally"];
/// The number of lines over which a function's header, or a check of a call, is taken to reach.
const NEARBY_LINES: usize = 4;

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter| !is_in_word(letter)).filter(|word| !word.is_empty())
}

fn has_any_word(code: &str, wanted: &[&str]) -> bool {
    words(code).any(|word| wanted.contains(&word))
}

/// Splits code around its first use of `name` as a function: one that `(` or a list of types follows.
fn split_at_function<'a>(code: &'a str, name: &str) -> Option<(&'a str, &'a str)> {
    let mut uses = code.match_indices(name).map(|(start, _)| (&code[..start], &code[start + name.len()..]));
    uses.find(|(before, after)| !before.ends_with(is_in_word) && after.trim_start().starts_with(['(', '<', '[']))
}

impl SourceText {
    fn joined(&self, start: usize, count: usize) -> String {
        self.lines.iter().skip(start).take(count).map(|line| line.code.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// Whether the code at this index, or the check that follows it, throws an exception.
    pub fn throws_near(&self, index: usize) -> bool {
        has_any_word(&self.joined(index, NEARBY_LINES), &["throw"])
    }

    /// Whether the line at this index calls the function `callee` and ignores its result. `None` stands for any callee.
    pub fn ignores_result(&self, index: usize, callee: Option<&str>) -> bool {
        let code = self.lines[index].code.as_str();
        if callee.is_some_and(|callee| split_at_function(code, callee).is_none()) {
            return false;
        }
        let is_explicit = match self.language {
            SourceLanguage::Go => {
                ["_ = ", "_, _ = ", "defer ", "go "].iter().any(|start| code.starts_with(start))
                    || code.contains(", _ := ")
                    || code.contains(", _ = ")
            }
            SourceLanguage::Rust => {
                ["let _ = ", "_ = "].iter().any(|start| code.starts_with(start))
                    || code.ends_with(".ok();")
                    || code.contains(".unwrap_or")
            }
            _ => code.starts_with("(void)"),
        };
        let Some((called, _)) = code.split_once('(') else { return is_explicit };
        let is_name = !called.is_empty() && called.chars().all(|letter| is_in_word(letter) || ".:->".contains(letter));
        // In Rust, `save(path).unwrap();` and `save(path)?;` use the result.
        let is_whole_statement = match self.language {
            SourceLanguage::Go => code.ends_with(')'),
            _ => code.ends_with(");") && !code.contains(")."),
        };
        let is_callee = callee.is_none_or(|callee| words(called).last() == Some(callee));
        is_explicit || (is_name && is_whole_statement && is_callee && !has_any_word(called, &["if", "while", "return"]))
    }

    /// Whether the function `name` around the line at this index can return an error. Returns `None` if its header is
    /// not found.
    pub fn can_return_error(&self, index: usize, name: &str) -> Option<bool> {
        let is_header = |&at: &usize| {
            let CodeLine { indentation, code } = &self.lines[at];
            split_at_function(code, name).is_some_and(|(before, _)| match self.language {
                SourceLanguage::Go => code.starts_with("func "),
                SourceLanguage::Rust => before.ends_with("fn "),
                _ => !code.ends_with(';') && (*indentation == 0 || *indentation < self.lines[index].indentation),
            })
        };
        let at = (0..=index).rev().find(is_header)?;
        let header = self.joined(at, 2 * NEARBY_LINES).replace("interface{}", "any");
        let (before, after) = split_at_function(header.split('{').next()?, name)?;
        Some(match self.language {
            SourceLanguage::Go => has_any_word(after, &["error"]) || after.trim_end().ends_with("bool"),
            SourceLanguage::Rust => after.contains("->"),
            _ => {
                // Some styles put the return type on a line of its own.
                let return_type = if before.is_empty() { &self.lines[at.checked_sub(1)?].code } else { before };
                !has_any_word(return_type, &["void"]) || return_type.contains('*')
            }
        })
    }

    /// Finds the innermost `try` statement around the line at this index that swallows a failed call's exception.
    /// Returns the index of the first line with the code that it guards.
    pub fn swallowing_try(&self, index: usize) -> Option<usize> {
        let start = self.enclosing_statements(index).find(|&start| self.swallows(start, index))?;
        let is_bare = |&at: &usize| ["try:", "try {", "try", "{", ""].contains(&self.lines[at].code.as_str());
        (start..=index).find(|at| !is_bare(at))
    }

    /// Lists the line at this index, and the first lines of the statements around it within its function.
    fn enclosing_statements(&self, index: usize) -> impl Iterator<Item = usize> {
        // Java closes a `try` statement's resources on the line of its closing brace.
        let mut indentation = self.lines[index].indentation + usize::from(self.lines[index].code.starts_with('}'));
        let outer = (0..index).rev().filter(move |&at| {
            let line = &self.lines[at];
            let is_outer = line.indentation < indentation && !["", "{"].contains(&line.code.as_str());
            if is_outer {
                indentation = line.indentation;
            }
            is_outer
        });
        let starts_function = |code: &str| has_any_word(code, &["def", "function"]) || code.contains("=>");
        std::iter::once(index).chain(outer.take_while(move |&at| !starts_function(&self.lines[at].code)))
    }

    /// Whether the statement that starts at `start` swallows the exception of a failed call on the line at `index`.
    fn swallows(&self, start: usize, index: usize) -> bool {
        let first = &self.lines[start];
        match words(&first.code).next() {
            Some("with") => return first.code.contains("suppress(") && has_any_word(&first.code, IO_EXCEPTIONS),
            Some("try") => {}
            _ => return false,
        }
        let belongs = |line: &&CodeLine| {
            let goes_on = TRY_CONTINUATIONS.iter().any(|start| line.code.starts_with(start));
            line.code.is_empty()
                || line.indentation > first.indentation
                || (line.indentation == first.indentation && goes_on)
        };
        let statement = std::iter::once(first).chain(self.lines[start + 1..].iter().take_while(belongs));
        let keyword = if self.language == SourceLanguage::Python { "except" } else { "catch" };
        let mut handlers: Vec<String> = Vec::new();
        for (at, line) in (start..).zip(statement) {
            let starts_handler = line.indentation == first.indentation && has_any_word(&line.code, &[keyword]);
            match (line.code.split_once(keyword).filter(|_| starts_handler && at >= index), handlers.last_mut()) {
                (Some((_, clause)), _) => handlers.push(clause.into()),
                (None, Some(handler)) => *handler += &format!("\n{}", line.code),
                (None, None) => {}
            }
        }
        handlers.iter().find(|handler| self.catches_io(handler)).is_some_and(|handler| !escalates(handler))
    }

    /// Whether a handler catches the exception of a failed call. `handler` is its code after the keyword.
    fn catches_io(&self, handler: &str) -> bool {
        let end = if self.language == SourceLanguage::Python { ':' } else { '{' };
        let clause = handler.split(end).next().unwrap_or(handler);
        self.language == SourceLanguage::JavaScript
            || words(clause).next().is_none()
            || has_any_word(clause, IO_EXCEPTIONS)
    }
}

/// Whether a handler's code throws again, ends the program, or returns an exit status other than 0.
fn escalates(handler: &str) -> bool {
    let is_failure = |value: &str| value.starts_with(|first: char| first == '-' || ('1'..='9').contains(&first));
    has_any_word(handler, ESCALATIONS) || handler.split("return ").skip(1).any(is_failure)
}

#[cfg(test)]
mod tests {
    use super::SourceLanguage::*;
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_result_is_ignored_only_where_nothing_uses_it() {
        for (language, code, is_ignored) in [
            (C, "store->save(path); // why", true),
            (C, "(void) save(path);", true),
            (C, "check(save(path));", false),
            (C, "if (save(path)) return 1;", false),
            (C, "return save(path);", false),
            (Go, "_ = save(path)", true),
            (Go, "n, _ := store.save(path)", true),
            (Go, "save(path)", true),
            (Go, "err = save(path)", false),
            (Rust, "let _ = save(path);", true),
            (Rust, "save(path).ok();", true),
            (Rust, "save(path).unwrap();", false),
            (Rust, "save(path)?;", false),
            (Rust, "save(path)", false),
        ] {
            assert_eq!(SourceText::new(language, code).ignores_result(0, Some("save")), is_ignored, "{code}");
        }
    }

    #[test]
    fn a_header_says_whether_its_function_can_return_an_error() {
        for (language, header, can_return) in [
            (C, "static void save(int fd) {", false),
            (C, "static void\nsave (int fd)\n{", false),
            (C, "void *save(void) {", true),
            (C, "int save(void) {", true),
            (Go, "func (s *Store) save(path string) error {", true),
            (Go, "func save(path string) {", false),
            (Rust, "fn save<W: Write>(\n    out: W,\n) -> io::Result<()> {", true),
            (Rust, "fn save() {", false),
        ] {
            let source = SourceText::new(language, &format!("{header}\n    work();"));
            assert_eq!(source.can_return_error(source.lines.len() - 1, "save"), Some(can_return), "{header}");
        }
    }

    #[test]
    fn a_try_statement_swallows_what_it_catches_and_does_not_pass_on() {
        for (language, text, first_guarded) in [
            (Python, "try:\n    a()\n    if b:\n        call()\nexcept OSError:\n    pass", Some(1)),
            (Python, "try:\n    try:\n        call()\n    except KeyError: pass\nexcept: pass", Some(2)),
            (Python, "with suppress(OSError):\n    call()", Some(0)),
            (Python, "try:\n    call()\nexcept OSError:\n    undo()\n    raise", None),
            (Python, "try:\n    call()\nexcept Exception:\n    return 1", None),
            (Python, "try:\n    a()\nexcept OSError:\n    call()", None),
            (Python, "try:\n    def f():\n        call()\nexcept OSError:\n    pass", None),
            (
                Java,
                "try (var out = open()) {\n    call();\n} catch (IOException e) {\n    log(e);\n}\nthrow x;",
                Some(0),
            ),
            (Java, "try {\n    call();\n} catch (IOException e) {\n    throw e;\n}", None),
            (JavaScript, "try { call(); } catch {}", Some(0)),
            (C, "try\n{\n    call();\n}\ncatch (...)\n{\n}", Some(2)),
        ] {
            let index = text.lines().position(|line| line.contains("call()")).unwrap();
            assert_eq!(SourceText::new(language, text).swallowing_try(index), first_guarded, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_is_read_without_a_panic_and_a_try_starts_before_its_line(
            text in r#"(try|except|catch|save|void|fn |func |//|/\*|\*/|[ \t\n\n(){}:;#"é]){1,60}"#,
        ) {
            for language in [C, Rust, Go, Python, Java, JavaScript] {
                let source = SourceText::new(language, &text);
                for index in 0..source.lines.len() {
                    source.ignores_result(index, Some("save"));
                    source.can_return_error(index, "save");
                    prop_assert!(source.swallowing_try(index).is_none_or(|start| start <= index));
                }
            }
        }
    }
}
