//! Reads one TOML table into several structs, as for a fault, which has common keys and the keys of its kind.
//!
//! Serde's `flatten` does the same, but loses the line of a mistake and cannot report unknown keys.

use super::deserializer::TABLE;
use super::error::{ConfigError, suggest_name};
use super::tree::{ConfigTable, LocatedValue, TomlValue};
use serde::de::{DeserializeOwned, Deserializer, Error, Visitor};

/// The keys that a struct with a derived `Deserialize` reads, aliases included. The struct must not use `flatten`.
pub fn keys_of<T: DeserializeOwned>() -> &'static [&'static str] {
    let mut keys = None;
    // The recorder always fails, once it has seen the names.
    let _ = T::deserialize(FieldNameRecorder(&mut keys));
    keys.unwrap_or_else(|| panic!("{} is not a struct with named fields and no `flatten`", std::any::type_name::<T>()))
}

/// A serde deserializer that only notes which fields a struct asks for.
struct FieldNameRecorder<'a>(&'a mut Option<&'static [&'static str]>);

impl<'de> Deserializer<'de> for FieldNameRecorder<'_> {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, ConfigError> {
        Err(ConfigError::custom(""))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        *self.0 = Some(fields);
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

fn into_table(value: LocatedValue) -> Result<ConfigTable, ConfigError> {
    match value.data {
        TomlValue::Table(table) => Ok(table),
        _ => Err(value.type_error(TABLE)),
    }
}

impl ConfigTable {
    /// Deserialises the whole table.
    pub fn deserialize<T: DeserializeOwned>(self) -> Result<T, ConfigError> {
        let offset = self.offset;
        T::deserialize(LocatedValue { offset, data: TomlValue::Table(self) }).map_err(|error| error.or_at(offset))
    }

    /// Removes the keys that the struct `T` has, and deserialises them. See [`keys_of`] for what `T` must be.
    pub fn extract<T: DeserializeOwned>(&mut self) -> Result<T, ConfigError> {
        let keys = keys_of::<T>();
        let entries = self.entries.extract_if(.., |key, _| keys.contains(&key.as_str())).collect();
        Self { offset: self.offset, entries }.deserialize()
    }

    /// Removes the table at `key`, if there is one.
    pub fn remove_table(&mut self, key: &str) -> Result<Option<Self>, ConfigError> {
        self.entries.shift_remove(key).map(|entry| into_table(entry.value)).transpose()
    }

    /// Removes the table of tables at `key`, such as `[workloads.NAME]`, and returns each with its name.
    pub fn remove_named_tables(&mut self, key: &str) -> Result<Vec<(String, Self)>, ConfigError> {
        let entries = self.remove_table(key)?.into_iter().flat_map(|table| table.entries);
        entries.map(|(name, entry)| Ok((name, into_table(entry.value)?))).collect()
    }

    /// Removes the array of tables at `key`, such as `[[faults]]`. A missing key gives no tables.
    pub fn remove_tables(&mut self, key: &str) -> Result<Vec<Self>, ConfigError> {
        let Some(entry) = self.entries.shift_remove(key) else { return Ok(Vec::new()) };
        match entry.value.data {
            TomlValue::Array(items) => items.into_iter().map(into_table).collect(),
            _ => Err(entry.value.type_error("a sequence")),
        }
    }

    /// Removes the key `kind`, and returns the one of `names` that it has as its value. If the key is missing, an
    /// unknown key is reported first, since that may be `kind` misspelt. `all_keys` lists the keys that are not
    /// unknown.
    pub fn remove_kind(
        &mut self,
        names: &'static [&'static str],
        all_keys: impl FnOnce() -> Vec<&'static str>,
    ) -> Result<&'static str, ConfigError> {
        let Some(entry) = self.entries.shift_remove("kind") else {
            self.require_keys_among(&[vec!["kind"], all_keys()].concat(), "", Vec::new)?;
            return Err(ConfigError::missing_field("kind").or_at(self.offset));
        };
        let offset = entry.value.offset;
        let given: String = serde::Deserialize::deserialize(entry.value)?;
        let name = names.iter().find(|name| **name == given);
        name.copied().ok_or_else(|| ConfigError::unknown_variant(&given, names).or_at(offset))
    }

    /// Fails if the table has a key that is not `allowed`. If that key is among `keys_of_others`, the error says that
    /// `owner`, such as "a kill fault", has no use for it. Otherwise it suggests the nearest allowed key.
    pub fn require_keys_among(
        &self,
        allowed: &[&str],
        owner: &str,
        keys_of_others: impl FnOnce() -> Vec<&'static str>,
    ) -> Result<(), ConfigError> {
        let Some((key, entry)) = self.entries.iter().find(|(key, _)| !allowed.contains(&key.as_str())) else {
            return Ok(());
        };
        let message = if keys_of_others().contains(&key.as_str()) {
            format!("{owner} has no use for {key}; leave it out")
        } else {
            format!("unknown key {key}; {}", suggest_name(key, allowed.iter().copied()))
        };
        Err(ConfigError::at(entry.key_offset, message))
    }
}
