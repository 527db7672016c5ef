//! Expands `$NAME` and `${NAME}` in the strings of an experiment file.

use super::error::ConfigError;
use super::scalars::ConfigScalar;
use super::tree::{ConfigTable, LocatedValue, TomlValue};
use regex::{Captures, Regex};
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// The keys that are left as they are, because a shell expands their variables with the user's own quoting.
const SHELL_COMMAND_KEYS: [&str; 7] = ["command", "setup", "before_workload", "before_run", "verify", "undo", "vars"];

/// The most bytes that variables may add. A small file could otherwise name a long variable very many times.
const MAX_EXPANDED_BYTES: usize = 16 << 20;

static VARIABLE_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$(?:(\w+)|\{(\w+)\})").expect("the pattern is valid"));

/// Whether the value under these nested keys is left as it is written, as a shell command is.
fn is_left_as_written(path: &[&str]) -> bool {
    match path {
        ["program", key] => ["check", "state", "server", "server_ready", "server-ready"].contains(key),
        // This path is read before any variable exists, and may have a `$` of its own.
        ["directory"] => true,
        // The user chooses these names, so one may be "command" without being a command.
        ["nodes" | "sensors" | "variants" | "measures" | "needs" | "workloads", _] | ["faults", "match", _] => false,
        ["workload", _, _, ..] | ["workloads", _, _, _, ..] => false,
        _ => path.last().is_some_and(|key| SHELL_COMMAND_KEYS.contains(key)),
    }
}

impl ConfigScalar {
    /// Whether faultload expands the variables in this value. It leaves those of a shell command to the shell.
    pub fn is_expanded(&self) -> bool {
        let keys: Vec<_> = self.keys.iter().map(String::as_str).collect();
        !(1..=keys.len()).any(|depth| is_left_as_written(&keys[..depth]))
    }
}

fn name_of<'a>(variable: &Captures<'a>) -> &'a str {
    variable.get(1).or(variable.get(2)).map_or("", |name| name.as_str())
}

/// The names that a text refers to as `$NAME` or `${NAME}`.
pub fn variable_names(text: &str) -> impl Iterator<Item = &str> {
    VARIABLE_PATTERN.captures_iter(text).map(|variable| name_of(&variable))
}

/// Replaces each variable in a text by its value, and leaves those for which `value_of` has none.
pub fn replace_variables(text: &str, mut value_of: impl FnMut(&str) -> Option<String>) -> String {
    VARIABLE_PATTERN
        .replace_all(text, |found: &Captures| value_of(name_of(found)).unwrap_or_else(|| found[0].into()))
        .into()
}

/// Walks a document and replaces the variables in its strings, up to a limit on the added bytes.
struct VariableExpander<'a> {
    vars: &'a BTreeMap<String, String>,
    added_bytes: usize,
}

impl VariableExpander<'_> {
    fn expand_table(&mut self, table: &mut ConfigTable, path: &[&str]) {
        for (key, entry) in &mut table.entries {
            let path = [path, &[key]].concat();
            if !is_left_as_written(&path) {
                self.expand_value(&mut entry.value, &path);
            }
        }
    }

    fn expand_value(&mut self, value: &mut LocatedValue, path: &[&str]) {
        match &mut value.data {
            TomlValue::Table(table) => self.expand_table(table, path),
            TomlValue::Array(items) => {
                for item in items {
                    self.expand_value(item, path);
                }
            }
            TomlValue::Text(text) => {
                let expanded = replace_variables(text, |name| self.value_of(name));
                if expanded != *text {
                    value.data = TomlValue::ExpandedText(expanded);
                }
            }
            _ => {}
        }
    }

    /// The value of a variable, unless it is unknown or the limit has been passed.
    fn value_of(&mut self, name: &str) -> Option<String> {
        let value = self.vars.get(name)?;
        self.added_bytes += value.len();
        (self.added_bytes <= MAX_EXPANDED_BYTES).then(|| value.clone())
    }
}

impl ConfigTable {
    /// Replaces the variables in a whole document. Names that are not in `vars` stay as they are.
    pub(crate) fn expand_variables(&mut self, vars: &BTreeMap<String, String>) -> Result<(), ConfigError> {
        let mut expander = VariableExpander { vars, added_bytes: 0 };
        expander.expand_table(self, &[]);
        if expander.added_bytes > MAX_EXPANDED_BYTES {
            return Err(ConfigError::at(0, "its variables expand to more than 16 MiB; keep such data in a file"));
        }
        Ok(())
    }
}
