//! Lists the differences between two bodies, by JSON field or by token.

use crate::tokens::{is_word, tokenize};
use crate::volatility::{is_volatile_name, is_volatile_object, label_before, may_become};
use serde_json::Value;
use std::fmt;
use std::ops::Range;

/// How many characters of a value are quoted in a message.
const MAX_QUOTED_CHARS: usize = 60;

/// The body of a response, in the form in which it is compared.
#[derive(Clone)]
pub enum ParsedBody {
    /// An object or an array.
    Json(Value),
    /// The lines that are not blank, each with its number.
    Text(Vec<(usize, String)>),
}

/// The part of a body that holds a run of tokens.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodySection {
    Whole,
    /// A JSON value, by a path such as `.items[0].id`.
    Field(String),
    /// A line of text, counted from 1.
    Line(usize),
}

/// In what way a part of a body differs from the one that was expected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BodyDifferenceKind {
    /// A clock, a counter or the like has another value of the same sort.
    VolatileValue,
    /// One word, number or Boolean has become another.
    Value,
    /// A run of tokens has become a run of another length.
    Length,
    /// An array has the same elements in another order.
    Order,
    /// A field, an element or a line has come or gone, or a value has another type.
    Structure,
}

/// One place at which a body differs from the expected one.
#[derive(Clone, Debug)]
pub struct BodyDifference {
    pub section: BodySection,
    /// The tokens of the expected body's section that differ.
    pub tokens: Range<usize>,
    pub kind: BodyDifferenceKind,
    pub expected: String,
    pub found: String,
}

impl BodySection {
    /// Whether this section is `other`, or has it inside.
    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Whole, _) => true,
            (Self::Field(outer), Self::Field(inner)) => {
                inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            }
            _ => self == other,
        }
    }
}

impl fmt::Display for BodySection {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Field(path) if !path.is_empty() => write!(output, "the field {}", path.trim_start_matches('.')),
            Self::Line(number) => write!(output, "line {number}"),
            _ => output.write_str("the body"),
        }
    }
}

/// Shortens a value for a message.
pub fn quote(value: &str) -> String {
    match value.char_indices().nth(MAX_QUOTED_CHARS) {
        _ if value.is_empty() => "nothing".into(),
        Some((end, _)) => format!("`{}…`", &value[..end]),
        None => format!("`{value}`"),
    }
}

impl fmt::Display for BodyDifference {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{} has {} in place of {}", self.section, quote(&self.found), quote(&self.expected))
    }
}

/// Decodes text. Bytes that are not UTF-8 are read as Latin-1, which keeps every difference.
fn decode(body: &[u8]) -> String {
    str::from_utf8(body).map_or_else(|_| body.iter().copied().map(char::from).collect(), String::from)
}

fn count_json_words(value: &Value) -> usize {
    match value {
        Value::Object(fields) => fields.values().map(count_json_words).sum(),
        Value::Array(items) => items.iter().map(count_json_words).sum(),
        Value::String(text) => tokenize(text).into_iter().filter(|token| is_word(token)).count(),
        _ => 1,
    }
}

impl ParsedBody {
    pub fn parse(body: &[u8]) -> Self {
        if matches!(body.trim_ascii_start(), [b'{' | b'[', ..])
            && let Ok(value) = serde_json::from_slice(body)
        {
            return Self::Json(value);
        }
        let text = decode(body);
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim_ascii().is_empty());
        Self::Text(lines.map(|(number, line)| (number, line.into())).collect())
    }

    /// The number of words and numbers in the body, without the names of JSON fields.
    pub fn word_count(&self) -> usize {
        match self {
            Self::Json(value) => count_json_words(value),
            Self::Text(lines) => {
                lines.iter().flat_map(|(_, line)| tokenize(line)).filter(|token| is_word(token)).count()
            }
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Json(value) => value.to_string(),
            Self::Text(lines) => match &lines[..] {
                [] => String::new(),
                [(_, line)] => line.clone(),
                _ => format!("{} lines", lines.len()),
            },
        }
    }

    /// Lists how `found` differs from this body. One of `node_names` may stand in place of another.
    pub fn differences(&self, found: &Self, node_names: &[String]) -> Vec<BodyDifference> {
        let mut finder = BodyDifferenceFinder { node_names, differences: Vec::new() };
        match (self, found) {
            (Self::Json(expected), Self::Json(found)) => finder.compare_json("", false, expected, found),
            (Self::Text(expected), Self::Text(found)) if expected.len() == found.len() => {
                for ((number, expected), (_, found)) in
                    expected.iter().zip(found).filter(|(one, other)| one.1 != other.1)
                {
                    finder.compare_tokens(&BodySection::Line(*number), false, &tokenize(expected), &tokenize(found));
                }
            }
            _ => finder.add_whole(BodySection::Whole, BodyDifferenceKind::Structure, self.describe(), found.describe()),
        }
        finder.differences
    }
}

/// Walks two bodies side by side, and collects their differences.
struct BodyDifferenceFinder<'a> {
    node_names: &'a [String],
    differences: Vec<BodyDifference>,
}

fn sorted_elements(items: &[Value]) -> Vec<String> {
    let mut elements: Vec<_> = items.iter().map(Value::to_string).collect();
    elements.sort_unstable();
    elements
}

impl BodyDifferenceFinder<'_> {
    fn add_whole(&mut self, section: BodySection, kind: BodyDifferenceKind, expected: String, found: String) {
        self.differences.push(BodyDifference { section, tokens: 0..usize::MAX, kind, expected, found });
    }

    /// Compares two JSON values. `is_volatile` says whether their name, or that of their object, makes them readings.
    fn compare_json(&mut self, path: &str, is_volatile: bool, expected: &Value, found: &Value) {
        use BodyDifferenceKind::{Order, Structure};
        let section = || BodySection::Field(path.into());
        match (expected, found) {
            _ if expected == found => {}
            (Value::Object(expected), Value::Object(found)) => {
                let holds_readings = is_volatile_object(path.rsplit('.').next().unwrap_or_default());
                let added = found.keys().filter(|name| !expected.contains_key(*name));
                for name in expected.keys().chain(added).filter(|name| expected.get(*name) != found.get(*name)) {
                    let path = format!("{path}.{name}");
                    match [expected, found].map(|fields| fields.get(name)) {
                        [Some(expected), Some(found)] => {
                            self.compare_json(&path, holds_readings || is_volatile_name(name), expected, found)
                        }
                        values => {
                            let [expected, found] = values.map(|value| value.map(Value::to_string).unwrap_or_default());
                            self.add_whole(BodySection::Field(path), Structure, expected, found);
                        }
                    }
                }
            }
            (Value::Array(expected_items), Value::Array(found_items)) if expected_items.len() == found_items.len() => {
                if sorted_elements(expected_items) == sorted_elements(found_items) {
                    return self.add_whole(section(), Order, expected.to_string(), found.to_string());
                }
                for (index, (expected, found)) in expected_items.iter().zip(found_items).enumerate() {
                    self.compare_json(&format!("{path}[{index}]"), is_volatile, expected, found);
                }
            }
            (Value::String(expected), Value::String(found)) => {
                let count = self.differences.len();
                self.compare_tokens(&section(), is_volatile, &tokenize(expected), &tokenize(found));
                if self.differences.len() == count {
                    self.add_whole(section(), BodyDifferenceKind::Length, expected.clone(), found.clone());
                }
            }
            (Value::Number(_), Value::Number(_)) | (Value::Bool(_), Value::Bool(_)) => {
                self.compare_tokens(&section(), is_volatile, &[&expected.to_string()], &[&found.to_string()]);
            }
            _ => self.add_whole(section(), Structure, expected.to_string(), found.to_string()),
        }
    }

    fn compare_tokens(&mut self, section: &BodySection, is_volatile: bool, expected: &[&str], found: &[&str]) {
        let is_node = |token: &str| self.node_names.iter().any(|name| name == token);
        let varies = |index: usize, found: &str| {
            let is_named_volatile = is_volatile || is_volatile_name(&label_before(&expected[..index]));
            may_become(expected, index, found, is_named_volatile) || is_node(expected[index]) && is_node(found)
        };
        let mut add = |tokens: Range<usize>, kind, found: &[&str]| {
            let (expected, found) = (expected[tokens.clone()].join(" "), found.join(" "));
            self.differences.push(BodyDifference { section: section.clone(), tokens, kind, expected, found });
        };
        if expected.len() == found.len() {
            for index in (0..expected.len()).filter(|&index| expected[index] != found[index]) {
                let is_volatile = varies(index, found[index]);
                let kind = if is_volatile { BodyDifferenceKind::VolatileValue } else { BodyDifferenceKind::Value };
                add(index..index + 1, kind, &found[index..=index]);
            }
            return;
        }
        let matches = |index: usize, found: &str| expected[index] == found || varies(index, found);
        let shorter = expected.len().min(found.len());
        let head = (0..shorter).take_while(|&index| matches(index, found[index])).count();
        let tail =
            (1..=shorter - head).take_while(|back| matches(expected.len() - back, found[found.len() - back])).count();
        add(head..expected.len() - tail, BodyDifferenceKind::Length, &found[head..found.len() - tail]);
    }
}
