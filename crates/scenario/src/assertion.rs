//! What a JSONPath query must find in a reply.

use crate::capture::compile_pattern;
use crate::reply::{JsonPathTemplate, ScenarioReply, excerpt};
use crate::template::{self, ScenarioValues, as_text};
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

/// The table form of an assertion. One of the values that are found must be equal, and all must meet the other
/// conditions.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonAssertionConditions {
    exists: Option<bool>,
    /// How many values the query finds.
    count: Option<usize>,
    equals: Option<Value>,
    min: Option<f64>,
    max: Option<f64>,
    /// A regular expression that is found in the value's text.
    matches: Option<String>,
}

/// One entry of a step's `assert` table.
pub struct JsonAssertion {
    query: JsonPathTemplate,
    /// The entry's value as it is written, for messages.
    written: Value,
    conditions: JsonAssertionConditions,
    pattern: Option<Regex>,
}

/// Whether a value is the expected one. 1 equals 1.0, and the order of an object's fields does not matter.
fn is_equal(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (Value::Number(one), Value::Number(other)) if one.is_f64() || other.is_f64() => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| is_equal(one, other))
        }
        (Value::Object(one), Value::Object(other)) => {
            let has_field = |(name, field)| one.get::<String>(name).is_some_and(|found| is_equal(found, field));
            one.len() == other.len() && other.iter().all(has_field)
        }
        _ => found == expected,
    }
}

impl JsonAssertion {
    pub fn compile(query: &str, written: &Value) -> Result<Self, String> {
        let conditions = match written {
            Value::Object(table) if table.is_empty() => return Err("this assertion has no condition".into()),
            Value::Object(_) => JsonAssertionConditions::deserialize(written)
                .map_err(|error| format!("{error}; to compare with a whole object, write {{ equals = {{ ... }} }}"))?,
            value => JsonAssertionConditions { equals: Some(value.clone()), ..Default::default() },
        };
        let pattern = conditions.matches.as_deref().map(compile_pattern).transpose()?;
        Ok(Self { query: JsonPathTemplate::parse(query)?, written: written.clone(), conditions, pattern })
    }

    fn has_expected_value(&self, found: &Value, values: &ScenarioValues) -> bool {
        let is_expected = |written: &Value| {
            let expected = template::render_json(written, values);
            // A value from a header or a variable is text, and one that went through a form comes back as text.
            is_equal(found, &expected) || written.is_string() && as_text(found) == as_text(&expected)
        };
        self.conditions.equals.as_ref().is_none_or(is_expected)
    }

    fn is_within_bounds(&self, found: &Value) -> bool {
        let JsonAssertionConditions { min, max, .. } = self.conditions;
        min.is_none_or(|min| found.as_f64().is_some_and(|number| number >= min))
            && max.is_none_or(|max| found.as_f64().is_some_and(|number| number <= max))
            && self.pattern.as_ref().is_none_or(|pattern| pattern.is_match(&as_text(found)))
    }

    /// Fails with a description of what was found, unless the assertion holds.
    pub fn check(&self, reply: &ScenarioReply, values: &ScenarioValues) -> Result<(), String> {
        let found = self.query.select(reply, values)?;
        let JsonAssertionConditions { exists, count, .. } = self.conditions;
        let holds = if found.is_empty() {
            exists == Some(false) || count == Some(0)
        } else {
            exists != Some(false)
                && count.is_none_or(|count| count == found.len())
                && found.iter().any(|value| self.has_expected_value(value, values))
                && found.iter().all(|value| self.is_within_bounds(value))
        };
        if holds {
            return Ok(());
        }
        let description = match found[..] {
            [] => "is missing".into(),
            _ if reply.is_private => "has another value".into(),
            [value] => format!("is {}", excerpt(&value.to_string())),
            _ => format!("has {} values, from {} on", found.len(), excerpt(&found[0].to_string())),
        };
        let query = template::render(&self.query.text, values, Value::to_string);
        Err(format!("{query} {description}, and not {}", template::render_json(&self.written, values)))
    }

    /// The names of the values that the assertion uses.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        template::names_in(&self.query.text).chain(template::names_in_json(&self.written))
    }
}
