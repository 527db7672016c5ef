//! Texts with placeholders, such as `/orders/{{order}}`.

use regex::{Captures, Regex};
use serde_json::Value;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{\{ *([\w-]+) *\}\}").expect("the pattern is valid"));

/// The parameters and the captured values of one pass through a scenario, by name.
pub type ScenarioValues = BTreeMap<String, Value>;

/// A value as it stands in a text: a string without its quotes, and anything else as JSON.
pub fn as_text(value: &Value) -> Cow<'_, str> {
    value.as_str().map_or_else(|| value.to_string().into(), Cow::from)
}

/// The names of a text's placeholders.
pub fn names_in(text: &str) -> impl Iterator<Item = &str> {
    PLACEHOLDER.captures_iter(text).map(|found| found.extract::<1>().1[0])
}

/// The names of the placeholders in the strings of a JSON value.
pub fn names_in_json(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => names_in(text).collect(),
        Value::Array(items) => items.iter().flat_map(names_in_json).collect(),
        Value::Object(fields) => fields.values().flat_map(names_in_json).collect(),
        _ => Vec::new(),
    }
}

/// Splits a text that starts with a placeholder into that placeholder's name and the rest.
pub fn split_leading_placeholder(text: &str) -> Option<(&str, &str)> {
    let (whole, [name]) = PLACEHOLDER.captures(text)?.extract();
    Some((name, text.strip_prefix(whole)?))
}

/// Replaces each placeholder by its value, as `encode` writes it. A name that has no value stands for null.
pub fn render(text: &str, values: &ScenarioValues, encode: impl Fn(&Value) -> String) -> String {
    PLACEHOLDER.replace_all(text, |found: &Captures| encode(values.get(&found[1]).unwrap_or(&Value::Null))).into()
}

/// Replaces each placeholder by its value's own text.
pub fn render_plain(text: &str, values: &ScenarioValues) -> String {
    render(text, values, |value| as_text(value).into())
}

/// Replaces the placeholders in the strings of a JSON value. A string that is one placeholder takes its value's type.
pub fn render_json(template: &Value, values: &ScenarioValues) -> Value {
    match template {
        Value::String(text) => match split_leading_placeholder(text) {
            Some((name, "")) => values.get(name).cloned().unwrap_or_default(),
            _ => render_plain(text, values).into(),
        },
        Value::Array(items) => items.iter().map(|item| render_json(item, values)).collect(),
        Value::Object(fields) => {
            Value::Object(fields.iter().map(|(name, field)| (name.clone(), render_json(field, values))).collect())
        }
        other => other.clone(),
    }
}
