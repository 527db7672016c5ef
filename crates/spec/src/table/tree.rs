//! The parsed form of a TOML document, with the position of every key and value.

use super::error::ConfigError;
use indexmap::IndexMap;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A TOML table from an experiment file. It keeps its keys in order and knows where each was written.
#[derive(Clone)]
pub struct ConfigTable {
    /// The byte offset of the table's header or opening brace.
    pub(super) offset: usize,
    pub(super) entries: IndexMap<String, TomlTableEntry>,
}

/// The value of one key in a TOML table, with the byte offset of the key.
#[derive(Clone)]
pub(super) struct TomlTableEntry {
    pub key_offset: usize,
    pub value: LocatedValue,
}

/// A TOML value with its byte offset in the file.
#[derive(Clone)]
pub(super) struct LocatedValue {
    pub offset: usize,
    pub data: TomlValue,
}

/// A TOML value of any type.
#[derive(Clone)]
pub(super) enum TomlValue {
    Text(String),
    /// A string in which a variable was expanded. It may stand for a number or a flag, as in `rate = "$RATE"`.
    ExpandedText(String),
    Integer(i128),
    Float(f64),
    Bool(bool),
    /// A date or a time of day, which no key accepts.
    Date,
    Array(Vec<LocatedValue>),
    Table(ConfigTable),
}

impl LocatedValue {
    /// Parses the text of one TOML value, and places it at `offset`. Returns `None` if the text is no such value.
    pub fn parse(text: &str, offset: usize) -> Option<Self> {
        let value = Self::from_toml(DeValue::parse(text).ok()?).ok()?;
        Some(Self { offset, ..value })
    }

    fn from_toml(value: Spanned<DeValue>) -> Result<Self, ConfigError> {
        let offset = value.span().start;
        let too_large = || ConfigError::at(offset, "this number is too large");
        let data = match value.into_inner() {
            DeValue::String(text) => TomlValue::Text(text.into_owned()),
            DeValue::Integer(number) => {
                TomlValue::Integer(i128::from_str_radix(number.as_str(), number.radix()).map_err(|_| too_large())?)
            }
            DeValue::Float(number) => {
                let is_in_range = |parsed: &f64| !parsed.is_infinite() || number.as_str().contains("inf");
                TomlValue::Float(number.as_str().parse().ok().filter(is_in_range).ok_or_else(too_large)?)
            }
            DeValue::Boolean(flag) => TomlValue::Bool(flag),
            DeValue::Datetime(_) => TomlValue::Date,
            DeValue::Array(items) => {
                TomlValue::Array(items.into_iter().map(Self::from_toml).collect::<Result<_, _>>()?)
            }
            DeValue::Table(table) => TomlValue::Table(ConfigTable::from_toml(table, offset)?),
        };
        Ok(Self { offset, data })
    }

    /// Looks up a key of a table, or an index of an array.
    fn child(&self, name: &str) -> Option<&Self> {
        match &self.data {
            TomlValue::Table(table) => Some(&table.entries.get(name)?.value),
            TomlValue::Array(items) => items.get(name.parse::<usize>().ok()?),
            _ => None,
        }
    }
}

impl ConfigTable {
    /// Parses a whole TOML document.
    pub(crate) fn parse(text: &str) -> Result<Self, ConfigError> {
        let document = DeTable::parse(text)
            .map_err(|error| ConfigError::at(error.span().map_or(0, |span| span.start), error.message()))?;
        Self::from_toml(document.into_inner(), 0)
    }

    fn from_toml(table: DeTable, offset: usize) -> Result<Self, ConfigError> {
        let mut entries = IndexMap::new();
        for (key, value) in table {
            let entry = TomlTableEntry { key_offset: key.span().start, value: LocatedValue::from_toml(value)? };
            entries.insert(key.into_inner().into_owned(), entry);
        }
        Ok(Self { offset, entries })
    }

    /// The table's keys, in the order of the file.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Builds an error at the line of `key`, or at the line of the table if it has no such key.
    pub fn error_at_key(&self, key: &str, message: impl Into<String>) -> ConfigError {
        ConfigError::at(self.values_along(key).last().map_or(self.offset, |value| value.offset), message)
    }

    /// The table at a path such as `faults/2`. The empty path is this table itself.
    pub(crate) fn table_at(&self, path: &str) -> Option<&Self> {
        if path.is_empty() {
            return Some(self);
        }
        match &self.values_along(path).get(path.matches('/').count())?.data {
            TomlValue::Table(table) => Some(table),
            _ => None,
        }
    }

    /// The values on the way to a path such as `faults/2/target`, as far as they exist.
    fn values_along(&self, path: &str) -> Vec<&LocatedValue> {
        let mut names = path.split('/');
        let first = names.next().and_then(|name| self.entries.get(name)).map(|entry| &entry.value);
        std::iter::successors(first, |value| value.child(names.next()?)).collect()
    }
}
