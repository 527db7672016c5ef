//! Errors in the keys and values of an experiment file, worded for the person who wrote the file.

use serde::de::{self, Expected, Unexpected};
use std::fmt;

/// The most names that an error message offers to choose from.
const MAX_LISTED_NAMES: usize = 40;

/// A mistake in the syntax, a key or a value of an experiment file. Its text leaves out the line, which
/// [`ExperimentSource::add_line`](crate::ExperimentSource::add_line) adds.
#[derive(Clone, Debug)]
pub struct ConfigError {
    /// The byte offset of the mistake in the file. It is filled in by the innermost value that the error passes.
    offset: Option<usize>,
    problem: ConfigErrorKind,
}

/// What is wrong in a [`ConfigError`], kept in parts where a caller can word it better.
#[derive(Clone, Debug)]
enum ConfigErrorKind {
    MissingKey {
        table: String,
        key: &'static str,
    },
    /// A value has the wrong type or lies outside its type's range.
    Mismatch {
        found: String,
        expected: String,
    },
    Other(String),
}

/// Suggests the nearest of the `known` names for a misspelt one, or lists them if none is near.
pub fn suggest_name<'a>(given: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    if let Some(suggestion) = input::did_you_mean(given, known.clone().map(String::from)) {
        return suggestion;
    }
    let names: Vec<_> = known.take(MAX_LISTED_NAMES).collect();
    if names.is_empty() { "there is none to choose from".into() } else { format!("choose from {}", names.join(", ")) }
}

impl ConfigError {
    pub(crate) fn at(offset: usize, message: impl Into<String>) -> Self {
        Self { offset: Some(offset), problem: ConfigErrorKind::Other(message.into()) }
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset.unwrap_or(0)
    }

    /// Places the error at `offset`, unless a value further inside has placed it already.
    pub(super) fn or_at(mut self, offset: usize) -> Self {
        self.offset.get_or_insert(offset);
        self
    }

    /// Replaces Rust's name for the expected type, such as `u16`, if the error is about the current value.
    pub(super) fn expecting(mut self, description: &str) -> Self {
        if let (None, ConfigErrorKind::Mismatch { expected, .. }) = (self.offset, &mut self.problem) {
            *expected = description.into();
        }
        self
    }

    /// Names the table in an error about a missing key, as in "this cpu fault" in place of "this table".
    pub fn naming_table(mut self, name: &str) -> Self {
        if let ConfigErrorKind::MissingKey { table, .. } = &mut self.problem {
            *table = name.into();
        }
        self
    }

    fn unplaced(problem: ConfigErrorKind) -> Self {
        Self { offset: None, problem }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match &self.problem {
            ConfigErrorKind::MissingKey { table, key } => write!(output, "{table} needs the key {key}"),
            ConfigErrorKind::Mismatch { found, expected } => write!(output, "{found}, expected {expected}"),
            ConfigErrorKind::Other(message) => output.write_str(&message.trim().replace('\n', "; ")),
        }
    }
}

impl std::error::Error for ConfigError {}

impl de::Error for ConfigError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::unplaced(ConfigErrorKind::Other(message.to_string()))
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = format!("invalid type: {found}");
        Self::unplaced(ConfigErrorKind::Mismatch { found, expected: expected.to_string() })
    }

    fn invalid_value(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = format!("invalid value: {found}");
        Self::unplaced(ConfigErrorKind::Mismatch { found, expected: expected.to_string() })
    }

    fn unknown_variant(given: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown value {given}; {}", suggest_name(given, known.iter().copied())))
    }

    fn unknown_field(given: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown key {given}; {}", suggest_name(given, known.iter().copied())))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::unplaced(ConfigErrorKind::MissingKey { table: "this table".into(), key })
    }
}
