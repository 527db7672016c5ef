//! Lists the strings and numbers of a document, for checks that concern all keys alike.

use super::error::ConfigError;
use super::tree::{ConfigTable, LocatedValue, TomlValue};

/// One string or integer in an experiment file.
pub struct ConfigScalar {
    /// The nested keys that lead to the value, without the indices of arrays.
    pub keys: Vec<String>,
    pub text: String,
    offset: usize,
}

impl ConfigScalar {
    /// The innermost key.
    pub fn key(&self) -> &str {
        self.keys.last().map_or("", String::as_str)
    }

    /// Builds an error at the line of the value.
    pub fn error(&self, message: String) -> ConfigError {
        ConfigError::at(self.offset, message)
    }
}

fn collect_value(value: &LocatedValue, keys: &[String], scalars: &mut Vec<ConfigScalar>) {
    let text = match &value.data {
        TomlValue::Text(text) | TomlValue::ExpandedText(text) => text.clone(),
        TomlValue::Integer(number) => number.to_string(),
        TomlValue::Array(items) => return items.iter().for_each(|item| collect_value(item, keys, scalars)),
        TomlValue::Table(table) => return collect_table(table, keys, scalars),
        TomlValue::Float(_) | TomlValue::Bool(_) | TomlValue::Date => return,
    };
    scalars.push(ConfigScalar { keys: keys.into(), text, offset: value.offset });
}

fn collect_table(table: &ConfigTable, keys: &[String], scalars: &mut Vec<ConfigScalar>) {
    for (key, entry) in &table.entries {
        collect_value(&entry.value, &[keys, std::slice::from_ref(key)].concat(), scalars);
    }
}

impl ConfigTable {
    /// Every string and integer in the table and in those inside it.
    pub fn scalars(&self) -> Vec<ConfigScalar> {
        let mut scalars = Vec::new();
        collect_table(self, &[], &mut scalars);
        scalars
    }
}
