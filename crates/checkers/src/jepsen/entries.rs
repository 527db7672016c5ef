//! Splits a Jepsen history into its entries, with their line numbers. Only one entry is held as a tree at a time.

use super::columns::JepsenColumnReader;
use super::edn::EdnParser;
use anyhow::{Result, anyhow, bail, ensure};
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::{Map, Value as Json};
use std::fmt;

const MAX_ENTRY_BYTES: usize = 4 << 20;
/// A well-formed entry, for error messages.
pub const EXAMPLE_ENTRY: &str = "{:process 0, :type :invoke, :f :write, :value 1}";

/// Reads the entries of a Jepsen history one at a time, in whichever form the file has them.
pub enum JepsenEntryReader<'a> {
    Maps(JepsenMapReader<'a>),
    Columns(JepsenColumnReader<'a>),
}

impl<'a> JepsenEntryReader<'a> {
    pub fn new(text: &'a str) -> Self {
        JepsenColumnReader::recognize(text).map_or_else(|| Self::Maps(JepsenMapReader::new(text)), Self::Columns)
    }

    /// The line of the entry that was read last, or of the cause of an error.
    pub fn line(&self) -> usize {
        match self {
            Self::Maps(reader) => reader.line,
            Self::Columns(reader) => reader.line,
        }
    }

    pub fn next(&mut self) -> Result<Option<Map<String, Json>>> {
        match self {
            Self::Maps(reader) => reader.next(),
            Self::Columns(reader) => reader.next(),
        }
    }
}

/// Reads entries that are maps of EDN or JSON, with or without a list around them.
pub struct JepsenMapReader<'a> {
    text: &'a str,
    rest: &'a str,
    /// The bracket that will close the list of entries, if they are in one.
    closing_bracket: Option<&'static str>,
    /// The byte offset up to which lines have been counted.
    counted_bytes: usize,
    /// The number of the line at `counted_bytes`, from 1.
    line: usize,
}

impl<'a> JepsenMapReader<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, rest: text, closing_bracket: None, counted_bytes: 0, line: 1 }
    }

    fn count_lines(&mut self) {
        let read_bytes = self.text.len() - self.rest.len();
        self.line += self.text[self.counted_bytes..read_bytes].bytes().filter(|&byte| byte == b'\n').count();
        self.counted_bytes = read_bytes;
    }

    /// Runs a parser on at most [`MAX_ENTRY_BYTES`] of the remaining text.
    fn read<T>(&mut self, reader: impl FnOnce(&mut EdnParser<'a>) -> Result<T>) -> Result<T> {
        let length = self.rest.floor_char_boundary(MAX_ENTRY_BYTES);
        let mut edn = EdnParser { rest: &self.rest[..length] };
        let result = reader(&mut edn);
        if edn.rest.is_empty() && length < self.rest.len() {
            bail!("an entry is not closed within {} MiB; close it, or remove the bulk from it", MAX_ENTRY_BYTES >> 20);
        }
        // An error about a bracket that is never closed points to the start of the entry.
        if result.is_ok() || !edn.rest.trim().is_empty() {
            self.rest = &self.rest[length - edn.rest.len()..];
        }
        result.map_err(|error| {
            self.count_lines();
            anyhow!("{error}; mend the entry, or remove it if the file was cut short")
        })
    }

    fn consume(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).inspect(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Result<Option<Map<String, Json>>> {
        let is_first = self.rest.len() == self.text.len();
        self.read(|edn| edn.skip_blanks(0))?;
        if is_first {
            self.closing_bracket =
                [("[", "]"), ("(", ")")].into_iter().find(|(open, _)| self.consume(open)).map(|(_, close)| close);
            self.read(|edn| edn.skip_blanks(0))?;
        }
        if self.closing_bracket.is_some_and(|close| self.consume(close)) {
            self.closing_bracket = None;
            self.read(|edn| edn.skip_blanks(0))?;
            self.count_lines();
            ensure!(self.rest.is_empty(), "there is more after the list of entries; give one history in a file");
        }
        self.count_lines();
        if self.rest.is_empty() {
            let Some(close) = self.closing_bracket else { return Ok(None) };
            bail!("the list of entries has no closing {close}; add one if the file was cut short");
        }
        let is_json = self.rest.strip_prefix('{').is_some_and(|inside| inside.trim_start().starts_with('"'));
        match self.read(|edn| if is_json { parse_json(&mut edn.rest) } else { edn.parse_form(0) })? {
            Json::Object(entry) => Ok(Some(entry)),
            _ => bail!("this is not an entry of a Jepsen history; give EDN or JSON maps such as {EXAMPLE_ENTRY}"),
        }
    }
}

/// A JSON object in which no key occurs twice, with or without a colon. A plain map would keep only the last value.
#[derive(Default)]
struct JsonObjectWithUniqueKeys(Map<String, Json>);

impl<'de> Deserialize<'de> for JsonObjectWithUniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for JsonObjectWithUniqueKeys {
    type Value = Self;

    fn expecting(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = fields.next_entry::<String, Json>()? {
            let name = key.strip_prefix(':').unwrap_or(&key);
            if self.0.insert(name.into(), value).is_some() {
                return Err(de::Error::custom(format!("an object has {name} twice")));
            }
        }
        Ok(self)
    }
}

/// Parses one JSON object from the front of `rest`. After an error, `rest` starts on the line of its cause.
fn parse_json(rest: &mut &str) -> Result<Json> {
    let mut stream = serde_json::Deserializer::from_str(rest).into_iter();
    match stream.next().unwrap_or_else(|| Ok(JsonObjectWithUniqueKeys::default())) {
        Ok(JsonObjectWithUniqueKeys(fields)) => {
            *rest = &rest[stream.byte_offset()..];
            Ok(fields.into())
        }
        Err(error) => {
            let before = rest.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
            *rest = &rest[if error.is_eof() { rest.len() } else { before }..];
            bail!("bad JSON: {}", error.to_string().split(" at line").next().unwrap_or_default())
        }
    }
}
