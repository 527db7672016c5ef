//! Finds the line of a call in JavaScript source.
//!
//! V8 builds a function's line table only when something asks it for a stack trace, so there is none to read. The call
//! is looked up in the function's source instead, by the name of the function that it calls.

/// Returns the number of lines from the start of `function` to its call of `callee`. If there are several such calls,
/// the one is chosen whose first argument is the literal `first_argument`. Returns `None` unless one line remains.
pub fn line_of_call(function: &str, callee: &str, first_argument: Option<&str>) -> Option<usize> {
    let is_in_name = |letter: char| letter.is_alphanumeric() || matches!(letter, '_' | '$');
    // Each call's line, and the source after its opening parenthesis.
    let mut calls = Vec::new();
    for (start, _) in function.match_indices(callee).filter(|_| !callee.is_empty()) {
        let (before, after) = (&function[..start], &function[start + callee.len()..]);
        let line_start = before.rsplit('\n').next().unwrap_or_default().trim();
        let is_call =
            !before.ends_with(is_in_name) && !line_start.ends_with("function") && !line_start.starts_with("//");
        if let Some(arguments) = after.strip_prefix('(').filter(|_| is_call) {
            calls.push((before.matches('\n').count(), arguments.trim_start()));
        }
    }
    let only_line = |calls: &[(usize, &str)]| {
        let &(line, _) = calls.first()?;
        calls.iter().all(|&(other, _)| other == line).then_some(line)
    };
    only_line(&calls).or_else(|| {
        let wanted = first_argument?;
        let quotes = ['"', '\'', '`'];
        let is_wanted =
            |arguments: &str| Some(arguments.strip_prefix(quotes)?.strip_prefix(wanted)?.starts_with(quotes));
        calls.retain(|(_, arguments)| is_wanted(arguments) == Some(true));
        only_line(&calls)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_found_by_its_name_or_its_literal_and_never_guessed() {
        let source = "() {\n  function save(name) {}\n  autosave(x);\n  save('a');\n  // load(x)\n  save(\"ab\");\n  x.load(y);\n}";
        assert_eq!(line_of_call(source, "load", None), Some(6));
        assert_eq!(line_of_call(source, "save", Some("a")), Some(3));
        assert_eq!(line_of_call(source, "save", Some("ab")), Some(5));
        for (callee, argument) in [("save", None), ("save", Some("c")), ("other", None), ("", None)] {
            assert_eq!(line_of_call(source, callee, argument), None);
        }
    }
}
