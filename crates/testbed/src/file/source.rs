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
const SHELL_COMMANDS: [&str; 5] = ["command", "setup", "before_run", "undo", "vars"];
#[rustfmt::skip]
const NOT_TEXT: &[&str] = &[
    "status", "warehouses", "askers", "internal", "steps", "workers", "blocks", "tear", "entries", "weight", "slots", "corrective",
    "use", "cpu", "n", "j", "hit", "baud", "pid", "count", "spare", "port", "sentinel_port", "rate", "connections", "keys", "times", "factor", "transits", "stubs",
    "optional", "one_way", "seed", "bits", "no_shortcuts", "nth", "first", "close",
];

/// A small file could otherwise grow without bound, by naming a long variable many times.
const MOST_EXPANDED: usize = 16 << 20;

static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$(?:(\w+)|\{(\w+)\})").expect("the pattern is valid"));

pub struct Source {
    pub path: PathBuf,
    pub text: String,
    /// Those of each table, by its own. The checks ask for every fault.
    keys: OnceLock<HashMap<String, Vec<String>>>,
}

/// What is wrong at a key, such as `faults/2/target`.
pub struct Mistake {
    pub key: String,
    pub message: String,
}

/// Counts the bytes of the values in `added`, and leaves out those past the limit.
fn expand(value: &mut DeValue, path: &[&str], vars: &BTreeMap<String, String>, added: &mut usize) {
    let is_for_shell = match path {
        ["program", key] => *key == "check",
        ["nodes" | "sensors" | "variants" | "measures" | "needs", _] | ["faults", "match", _] => false,
        _ => path.last().is_some_and(|key| SHELL_COMMANDS.contains(key)),
    };
    match value {
        _ if is_for_shell => {}
        DeValue::Table(table) => {
            table
                .iter_mut()
                .for_each(|(key, value)| expand(value.get_mut(), &[path, &[&**key.get_ref()]].concat(), vars, added));
        }
        DeValue::Array(items) => items.iter_mut().for_each(|item| expand(item.get_mut(), path, vars, added)),
        DeValue::String(text) => {
            let mut known = |found: &Captures| {
                let value = vars.get(found.get(1).or(found.get(2))?.as_str())?;
                *added += value.len();
                (*added <= MOST_EXPANDED).then(|| value.clone())
            };
            let expanded =
                VARIABLE.replace_all(text, |found: &Captures| known(found).unwrap_or(found[0].into())).into_owned();
            let may_be_number = expanded != *text && path.last().is_some_and(|key| NOT_TEXT.contains(key));
            // The parser cannot cut a value loose from its text, which therefore has to stay.
            let number = may_be_number.then(|| DeValue::parse(expanded.clone().leak()).ok()).flatten();
            *value = number.map_or(DeValue::String(expanded.into()), Spanned::into_inner);
        }
        _ => {}
    }
}

fn list_keys(value: &DeValue, key: String, all: &mut HashMap<String, Vec<String>>) {
    let below = |part: &str| if key.is_empty() { part.into() } else { format!("{key}/{part}") };
    match value {
        DeValue::Table(table) => {
            table.iter().for_each(|(name, value)| list_keys(value.get_ref(), below(name.get_ref()), all));
            all.insert(key, table.keys().map(|name| name.get_ref().to_string()).collect());
        }
        DeValue::Array(items) => {
            items
                .iter()
                .enumerate()
                .for_each(|(index, item)| list_keys(item.get_ref(), below(&index.to_string()), all));
        }
        _ => {}
    }
}

/// Serde's messages name all that would have been right. The nearest is of more use.
fn reword(message: &str) -> String {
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
    format!("unknown {what} {given}; {}", advice(given, quoted))
}

/// The nearest of the `known` names, or else all of them.
pub fn advice<'a>(given: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let all = || known.clone().take(40).collect::<Vec<_>>().join(", ");
    input::suggest(given, known.clone().map(String::from)).unwrap_or_else(|| match all() {
        none if none.is_empty() => "there is none to choose from".into(),
        all => format!("choose from {all}"),
    })
}

impl Source {
    pub fn new(path: PathBuf, text: String) -> Self {
        Self { path, text, keys: OnceLock::new() }
    }

    fn error_at(&self, offset: usize, message: &str) -> anyhow::Error {
        let line =
            1 + self.text.as_bytes()[..offset.min(self.text.len())].iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("{}: line {line}: {message}", self.path.display())
    }

    fn explain_toml(&self, error: toml::de::Error) -> anyhow::Error {
        self.error_at(error.span().map_or(0, |span| span.start), &reword(error.message()))
    }

    fn tree(&self) -> Result<Spanned<DeValue<'_>>> {
        let table = DeTable::parse(&self.text).map_err(|error| self.explain_toml(error))?;
        Ok(Spanned::new(table.span(), DeValue::Table(table.into_inner())))
    }

    pub fn read<T: DeserializeOwned>(&self, vars: &BTreeMap<String, String>) -> Result<T> {
        let (mut tree, mut added) = (self.tree()?, 0);
        expand(tree.get_mut(), &[], vars, &mut added);
        ensure!(
            added <= MOST_EXPANDED,
            self.error_at(0, "its variables expand to more than 16 MiB; keep such data in a file")
        );
        T::deserialize(toml::de::ValueDeserializer::from(tree)).map_err(|error| self.explain_toml(error))
    }

    /// The value at a key, or the nearest above it that is there.
    fn find<'a>(tree: &'a Spanned<DeValue<'a>>, key: &str) -> &'a Spanned<DeValue<'a>> {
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
            self.tree().into_iter().for_each(|tree| list_keys(tree.get_ref(), String::new(), &mut all));
            all
        };
        self.keys.get_or_init(list).get(key).cloned().unwrap_or_default()
    }

    pub fn explain(&self, Mistake { key, message }: Mistake) -> anyhow::Error {
        self.error_at(self.tree().map_or(0, |tree| Self::find(&tree, &key).span().start), &message)
    }
}
