//! The serde deserializer of TOML values.
//!
//! It differs from the `toml` crate's in two ways. A string that holds a variable becomes a number or a flag wherever
//! the Rust type asks for one, and errors describe the expected type in users' words.

use super::error::ConfigError;
use super::tree::{LocatedValue, TomlTableEntry, TomlValue};
use serde::de::value::{SeqDeserializer, StringDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess, Unexpected, Visitor};

const WHOLE_NUMBER: &str = "a whole number from 0 up";
pub(super) const TABLE: &str = "a table, as in { key = value }";

impl LocatedValue {
    /// Passes the value to the visitor as the type that it has in the file.
    fn visit<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match self.data {
            TomlValue::Text(text) | TomlValue::ExpandedText(text) => visitor.visit_string(text),
            TomlValue::Integer(number) => match (i64::try_from(number), u64::try_from(number)) {
                (Ok(number), _) => visitor.visit_i64(number),
                (_, Ok(number)) => visitor.visit_u64(number),
                _ => visitor.visit_i128(number),
            },
            TomlValue::Float(number) => visitor.visit_f64(number),
            TomlValue::Bool(flag) => visitor.visit_bool(flag),
            TomlValue::Date => Err(ConfigError::custom("no key takes a date or a time of day; put it in quotes")),
            TomlValue::Array(items) => SeqDeserializer::new(items.into_iter()).deserialize_any(visitor),
            TomlValue::Table(table) => {
                visitor.visit_map(TomlTableMapAccess { entries: table.entries.into_iter(), value: None })
            }
        }
    }

    /// Visits the value as the type that `expected` describes, and places any error at the value.
    fn visit_expecting<'de, V: Visitor<'de>>(self, expected: &str, visitor: V) -> Result<V::Value, ConfigError> {
        let offset = self.offset;
        self.visit(visitor).map_err(|error| error.expecting(expected).or_at(offset))
    }

    /// Reads a string that came from a variable as the TOML value that it spells, such as a number.
    fn with_expansion_parsed(self) -> Self {
        match &self.data {
            TomlValue::ExpandedText(text) => Self::parse(text, self.offset).unwrap_or(self),
            _ => self,
        }
    }

    /// The error for a value that does not have the type which `expected` describes.
    pub(super) fn type_error(&self, expected: &str) -> ConfigError {
        let found = match &self.data {
            TomlValue::Text(text) | TomlValue::ExpandedText(text) => Unexpected::Str(text),
            TomlValue::Integer(number) => {
                i64::try_from(*number).map_or(Unexpected::Other("integer"), Unexpected::Signed)
            }
            TomlValue::Float(number) => Unexpected::Float(*number),
            TomlValue::Bool(flag) => Unexpected::Bool(*flag),
            TomlValue::Date => Unexpected::Other("date"),
            TomlValue::Array(_) => Unexpected::Seq,
            TomlValue::Table(_) => Unexpected::Map,
        };
        ConfigError::invalid_type(found, &expected).or_at(self.offset)
    }
}

/// Defines the deserializer's methods for numbers and flags, each with its description for error messages.
macro_rules! deserialize_scalars {
    ($($method:ident => $expected:expr,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
            self.with_expansion_parsed().visit_expecting($expected, visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for LocatedValue {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        let offset = self.offset;
        self.visit(visitor).map_err(|error| error.or_at(offset))
    }

    deserialize_scalars! {
        deserialize_bool => "a boolean",
        deserialize_u8 => WHOLE_NUMBER,
        deserialize_u16 => "a port, from 1 to 65535",
        deserialize_u32 => WHOLE_NUMBER,
        deserialize_u64 => WHOLE_NUMBER,
        deserialize_i32 => "a whole number",
        deserialize_i64 => "a whole number",
        deserialize_f64 => "a number",
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, ConfigError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match self.data {
            TomlValue::Table(_) => self.deserialize_any(visitor),
            _ => Err(self.type_error(TABLE)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, ConfigError> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, names: &[&str], visitor: V) -> Result<V::Value, ConfigError> {
        match self.data {
            TomlValue::Text(name) | TomlValue::ExpandedText(name) => visitor
                .visit_enum(StringDeserializer::<ConfigError>::new(name))
                .map_err(|error| error.or_at(self.offset)),
            _ => Err(self.type_error(&format!("one of {}", names.join(", ")))),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i128 u128 f32 char str string bytes byte_buf unit unit_struct seq tuple tuple_struct identifier
    }
}

impl IntoDeserializer<'_, ConfigError> for LocatedValue {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Hands the entries of a TOML table to a serde visitor, and places errors at their key or value.
struct TomlTableMapAccess {
    entries: indexmap::map::IntoIter<String, TomlTableEntry>,
    /// The value of the key that was handed out last.
    value: Option<LocatedValue>,
}

impl<'de> MapAccess<'de> for TomlTableMapAccess {
    type Error = ConfigError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, ConfigError> {
        let Some((key, TomlTableEntry { key_offset, value })) = self.entries.next() else { return Ok(None) };
        self.value = Some(value);
        seed.deserialize(StringDeserializer::<ConfigError>::new(key)).map(Some).map_err(|error| error.or_at(key_offset))
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, ConfigError> {
        let value = self.value.take().expect("serde asks for a key before its value");
        let offset = value.offset;
        // A type's own check, such as that of a duration's unit, fails after the deserializer has returned.
        seed.deserialize(value).map_err(|error| error.or_at(offset))
    }
}
