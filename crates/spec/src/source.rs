//! The text of an experiment file: its variables put in, and its mistakes traced to their lines.

use anyhow::{Result, anyhow, ensure};
use regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A shell sees these, and expands variables itself with the quoting that the user has written.
const SHELL_COMMAND_KEYS: [&str; 5] = ["command", "setup", "before_run", "undo", "vars"];
#[rustfmt::skip]
const NON_STRING_KEYS: &[&str] = &[
    "status", "warehouses", "askers", "internal", "steps", "workers", "blocks", "tear", "entries", "weight", "slots", "corrective",
    "use", "cpu", "n", "j", "hit", "baud", "pid", "count", "spare", "port", "sentinel_port", "rate", "connections", "keys", "times", "factor", "transits", "stubs",
    "optional", "one_way", "seed", "bits", "no_shortcuts", "nth", "first", "close",
];

/// A small file could otherwise grow without bound, by naming a long variable many times.
const MAX_EXPANDED_BYTES: usize = 16 << 20;

static VARIABLE_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$(?:(\w+)|\{(\w+)\})").expect("the pattern is valid"));

pub struct ExperimentSource {
    pub path: PathBuf,
    pub text: String,
    /// Those of each table, by its own. The checks ask for every fault.
    keys: OnceLock<HashMap<String, Vec<String>>>,
}

/// What is wrong at a key, such as `faults/2/target`.
pub struct ValidationError {
    pub key: String,
    pub message: String,
}

/// Counts the bytes of the values in `added`, and leaves out those past the limit.
fn expand_variables(value: &mut DeValue, path: &[&str], vars: &BTreeMap<String, String>, added: &mut usize) {
    let is_for_shell = match path {
        ["program", key] => *key == "check",
        ["nodes" | "sensors" | "variants" | "measures" | "needs", _] | ["faults", "match", _] => false,
        _ => path.last().is_some_and(|key| SHELL_COMMAND_KEYS.contains(key)),
    };
    match value {
        _ if is_for_shell => {}
        DeValue::Table(table) => {
            table.iter_mut().for_each(|(key, value)| {
                expand_variables(value.get_mut(), &[path, &[&**key.get_ref()]].concat(), vars, added)
            });
        }
        DeValue::Array(items) => items.iter_mut().for_each(|item| expand_variables(item.get_mut(), path, vars, added)),
        DeValue::String(text) => {
            let mut known = |found: &Captures| {
                let value = vars.get(found.get(1).or(found.get(2))?.as_str())?;
                *added += value.len();
                (*added <= MAX_EXPANDED_BYTES).then(|| value.clone())
            };
            let expanded = VARIABLE_PATTERN
                .replace_all(text, |found: &Captures| known(found).unwrap_or(found[0].into()))
                .into_owned();
            let may_be_number = expanded != *text && path.last().is_some_and(|key| NON_STRING_KEYS.contains(key));
            // The parser cannot cut a value loose from its text, which therefore has to stay.
            let number = may_be_number.then(|| DeValue::parse(expanded.clone().leak()).ok()).flatten();
            *value = number.map_or(DeValue::String(expanded.into()), Spanned::into_inner);
        }
        _ => {}
    }
}

fn collect_keys(value: &DeValue, key: String, all: &mut HashMap<String, Vec<String>>) {
    let below = |part: &str| if key.is_empty() { part.into() } else { format!("{key}/{part}") };
    match value {
        DeValue::Table(table) => {
            table.iter().for_each(|(name, value)| collect_keys(value.get_ref(), below(name.get_ref()), all));
            all.insert(key, table.keys().map(|name| name.get_ref().to_string()).collect());
        }
        DeValue::Array(items) => {
            items
                .iter()
                .enumerate()
                .for_each(|(index, item)| collect_keys(item.get_ref(), below(&index.to_string()), all));
        }
        _ => {}
    }
}

/// Serde's messages name all that would have been right. The nearest is of more use.
fn simplify_serde_message(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let what = match message.split('`').next() {
        Some("unknown field ") => "key",
        Some("unknown variant ") => "value",
        Some("missing field ") => return format!("this table needs the key {}", quoted.next().unwrap_or_default()),
        _ => {
            let jargon =
                Regex::new(r"expected (?:([ui](?:\d+|size))|(f64)|struct \w+|a map)").expect("the pattern is valid");
            let plain = |found: &Captures| match (found.get(1), found.get(2)) {
                (Some(kind), _) if kind.as_str() == "u16" => "expected a port, from 1 to 65535",
                (Some(_), _) => "expected a whole number from 0 up",
                (_, Some(_)) => "expected a number",
                _ => "expected a table, as in { key = value }",
            };
            return jargon.replace(message.trim(), plain).replace('\n', "; ");
        }
    };
    let given = quoted.next().unwrap_or_default();
    format!("unknown {what} {given}; {}", suggest_name(given, quoted))
}

/// The nearest of the `known` names, or else all of them.
pub fn suggest_name<'a>(given: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let all = || known.clone().take(40).collect::<Vec<_>>().join(", ");
    input::did_you_mean(given, known.clone().map(String::from)).unwrap_or_else(|| match all() {
        none if none.is_empty() => "there is none to choose from".into(),
        all => format!("choose from {all}"),
    })
}

impl ExperimentSource {
    pub fn new(path: PathBuf, text: String) -> Self {
        Self { path, text, keys: OnceLock::new() }
    }

    fn error_at(&self, offset: usize, message: &str) -> anyhow::Error {
        let line =
            1 + self.text.as_bytes()[..offset.min(self.text.len())].iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("{}: line {line}: {message}", self.path.display())
    }

    fn locate_toml_error(&self, error: toml::de::Error) -> anyhow::Error {
        self.error_at(error.span().map_or(0, |span| span.start), &simplify_serde_message(error.message()))
    }

    fn parse_tree(&self) -> Result<Spanned<DeValue<'_>>> {
        let table = DeTable::parse(&self.text).map_err(|error| self.locate_toml_error(error))?;
        Ok(Spanned::new(table.span(), DeValue::Table(table.into_inner())))
    }

    pub fn deserialize<T: DeserializeOwned>(&self, vars: &BTreeMap<String, String>) -> Result<T> {
        let (mut tree, mut added) = (self.parse_tree()?, 0);
        expand_variables(tree.get_mut(), &[], vars, &mut added);
        ensure!(
            added <= MAX_EXPANDED_BYTES,
            self.error_at(0, "its variables expand to more than 16 MiB; keep such data in a file")
        );
        T::deserialize(toml::de::ValueDeserializer::from(tree)).map_err(|error| self.locate_toml_error(error))
    }

    /// The value at a key, or the nearest above it that is there.
    fn find_value<'a>(tree: &'a Spanned<DeValue<'a>>, key: &str) -> &'a Spanned<DeValue<'a>> {
        let mut found = tree;
        for part in key.split('/') {
            let by_index = || found.get_ref().get(part.parse::<usize>().ok()?);
            let Some(next) = found.get_ref().get(part).or_else(by_index) else { break };
            found = next;
        }
        found
    }

    /// Those that the table at `key` has.
    pub fn keys(&self, key: &str) -> Vec<String> {
        let list = || {
            let mut all = HashMap::new();
            self.parse_tree().into_iter().for_each(|tree| collect_keys(tree.get_ref(), String::new(), &mut all));
            all
        };
        self.keys.get_or_init(list).get(key).cloned().unwrap_or_default()
    }

    pub fn locate_error(&self, ValidationError { key, message }: ValidationError) -> anyhow::Error {
        self.error_at(self.parse_tree().map_or(0, |tree| Self::find_value(&tree, &key).span().start), &message)
    }
}
