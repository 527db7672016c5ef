//! Deserialises a table of an experiment file into a struct of command-line options.
//!
//! The struct derives both clap's `Args` and serde's `Deserialize`. The names, defaults, list separators and conflicts
//! of its options are declared only for clap, and this deserialiser takes them from there. A key is an option's name
//! without the leading dashes, with `_` or `-` between words. A flag takes `true`, and a repeatable option takes a
//! list.

use clap::{Arg, Args, Command};
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::{Map, Value, json};
use std::fmt::{self, Display};
use std::str::FromStr;

/// A mistake in a table of options.
#[derive(Debug)]
pub struct OptionTableError {
    /// The key as the table spells it. It is empty if the mistake is in the table as a whole.
    pub key: String,
    pub message: String,
}

impl Display for OptionTableError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.message.fmt(output)
    }
}

impl std::error::Error for OptionTableError {}

impl serde::de::Error for OptionTableError {
    fn custom<Message: Display>(message: Message) -> Self {
        Self { key: String::new(), message: message.to_string() }
    }
}

/// The values that a table gives to one option. It deserialises as the option's field.
struct OptionValuesDeserializer<'a> {
    option: &'a Arg,
    /// The key as the table spells it, or empty if the table does not have the option.
    key: &'a str,
    /// The values as text. A flag has one value if it is set, and none otherwise.
    words: Vec<String>,
}

fn describe_options<Options: Args>() -> Command {
    let mut command = Options::augment_args(Command::new("table").disable_help_flag(true));
    command.build();
    command
}

/// Returns the usual spelling of an option's key, with `_` between words.
fn key_of(option: &Arg) -> String {
    match (option.get_long(), option.get_short()) {
        (Some(long), _) => long.replace('-', "_"),
        (None, Some(letter)) => letter.into(),
        (None, None) => option.get_id().to_string(),
    }
}

/// Returns whether two keys name the same option.
pub fn is_same_key(first: &str, second: &str) -> bool {
    first.replace('-', "_") == second.replace('-', "_")
}

/// Returns the JSON Schema's `properties` for the options that have a name on the command line.
pub fn schema_properties<Options: Args>() -> Map<String, Value> {
    let property = |option: &Arg| {
        let takes_values = option.get_action().takes_values();
        let types = if takes_values { json!(["string", "number", "array"]) } else { json!("boolean") };
        let description = option.get_help().map(ToString::to_string).unwrap_or_default();
        (key_of(option), json!({"type": types, "description": description}))
    };
    describe_options::<Options>().get_arguments().filter(|option| !option.is_positional()).map(property).collect()
}

/// Deserialises a table of options. `unknown_key_advice` ends the error for an unknown key that resembles no known one.
pub fn deserialize_table<Options: Args + DeserializeOwned>(
    table: &Map<String, Value>,
    unknown_key_advice: &str,
) -> Result<Options, OptionTableError> {
    let command = describe_options::<Options>();
    let mut given = Vec::new();
    for (key, value) in table {
        let Some(option) = command.get_arguments().find(|option| is_same_key(&key_of(option), key)) else {
            let suggestion = input::did_you_mean(key, command.get_arguments().map(key_of));
            let message = format!("unknown key {key}; {}", suggestion.as_deref().unwrap_or(unknown_key_advice));
            return Err(OptionTableError { key: key.clone(), message });
        };
        given.push(OptionValuesDeserializer::from_table(option, key, value)?);
    }
    given.retain(|values| !values.words.is_empty());
    ensure_no_conflict(&command, &given)?;
    let is_given = |option: &Arg| given.iter().any(|values| values.option == option);
    let absent: Vec<_> =
        command.get_arguments().filter(|option| !is_given(option)).map(OptionValuesDeserializer::absent).collect();
    let fields = given.into_iter().chain(absent).map(|values| (values.option.get_id().as_str(), values));
    Options::deserialize(MapDeserializer::new(fields))
}

/// Fails if a table has two options that exclude each other, or one option under both spellings of its key.
fn ensure_no_conflict(command: &Command, given: &[OptionValuesDeserializer]) -> Result<(), OptionTableError> {
    let excludes = |option: &Arg, other: &Arg| command.get_arg_conflicts_with(option).contains(&other);
    for (index, first) in given.iter().enumerate() {
        for second in &given[index + 1..] {
            if first.option == second.option {
                return Err(second.repeated());
            } else if excludes(first.option, second.option) || excludes(second.option, first.option) {
                let message = format!("the argument '{}' cannot be used with '{}'", first.option, second.option);
                return Err(first.error(message));
            }
        }
    }
    Ok(())
}

/// Lists the scalars in a value as text.
fn value_texts(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(value_texts).collect(),
        Value::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    }
}

impl<'a> OptionValuesDeserializer<'a> {
    fn absent(option: &'a Arg) -> Self {
        let defaults = if option.get_action().takes_values() { option.get_default_values() } else { &[] };
        Self { option, key: "", words: defaults.iter().map(|value| value.to_string_lossy().into_owned()).collect() }
    }

    fn from_table(option: &'a Arg, key: &'a str, value: &Value) -> Result<Self, OptionTableError> {
        let mut values = Self { option, key, words: Vec::new() };
        let texts = value_texts(value);
        if !option.get_action().takes_values() {
            // A flag's value is text if it comes from a variable.
            if let Some(text) = texts.iter().find(|text| text.parse::<bool>().is_err()) {
                return Err(
                    values.error(format!("unexpected value '{text}' for '{option}' found; no more were expected"))
                );
            }
            values.words = texts.into_iter().filter(|text| text == "true").collect();
        } else if *value == Value::Bool(true) {
            return Err(values.error(format!("a value is required for '{option}' but none was supplied")));
        } else if *value != Value::Bool(false) {
            values.words = match option.get_value_delimiter() {
                Some(delimiter) => texts.iter().flat_map(|text| text.split(delimiter)).map(String::from).collect(),
                None => texts,
            };
        }
        Ok(values)
    }

    fn error(&self, message: String) -> OptionTableError {
        OptionTableError { key: self.key.into(), message }
    }

    fn repeated(&self) -> OptionTableError {
        self.error(format!("the argument '{}' cannot be used multiple times", self.option))
    }

    /// Returns the value of an option that takes exactly one.
    fn single_word(&self) -> Result<&str, OptionTableError> {
        match &self.words[..] {
            [word] => Ok(word),
            [] => Err(self.error(format!("this table needs the key {}", key_of(self.option)))),
            _ => Err(self.repeated()),
        }
    }

    fn parse_number<Number: FromStr<Err: Display>>(&self) -> Result<Number, OptionTableError> {
        let word = self.single_word()?;
        word.parse().map_err(|reason| self.invalid(word, reason))
    }

    fn invalid(&self, word: &str, reason: impl Display) -> OptionTableError {
        self.error(format!("invalid value '{word}' for '{}': {reason}", self.option))
    }

    /// Fails, with the list of choices, if the option has such a list and `word` is not on it.
    fn ensure_among_choices(&self, word: &str) -> Result<(), OptionTableError> {
        let choices = self.option.get_possible_values();
        let names: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
        if names.is_empty() || names.contains(&word) {
            return Ok(());
        }
        let mut message =
            format!("invalid value '{word}' for '{}' [possible values: {}]", self.option, names.join(", "));
        if let Some(suggestion) = input::did_you_mean(word, names.into_iter().map(String::from)) {
            message += &format!("; {suggestion}");
        }
        Err(self.error(message))
    }
}

impl<'de> Deserializer<'de> for OptionValuesDeserializer<'_> {
    type Error = OptionTableError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, OptionTableError> {
        let word = self.single_word()?;
        self.ensure_among_choices(word)?;
        visitor.visit_str(word).map_err(|reason: OptionTableError| self.invalid(word, reason))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, OptionTableError> {
        visitor.visit_bool(!self.words.is_empty())
    }

    fn deserialize_u8<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, OptionTableError> {
        visitor.visit_u8(self.parse_number()?)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, OptionTableError> {
        visitor.visit_u32(self.parse_number()?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, OptionTableError> {
        visitor.visit_u64(self.parse_number()?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, OptionTableError> {
        if self.words.is_empty() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, OptionTableError> {
        let Self { option, key, words } = self;
        let items = words.into_iter().map(|word| Self { option, key, words: vec![word] });
        SeqDeserializer::new(items).deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 i128 u16 u128 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct map struct enum identifier ignored_any
    }
}

impl IntoDeserializer<'_, OptionTableError> for OptionValuesDeserializer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
