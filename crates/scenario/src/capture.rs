//! Takes a value out of a reply, for later steps.

use crate::config::CaptureConfig;
use crate::reply::{JsonPathTemplate, ScenarioReply};
use crate::template::ScenarioValues;
use regex::Regex;
use serde_json::Value;

/// Where in a reply a captured value is.
pub enum ReplyCapture {
    Json(JsonPathTemplate),
    /// A header, or else the body, or the first group of the pattern in it.
    Text {
        header: Option<String>,
        pattern: Option<Regex>,
    },
}

pub fn compile_pattern(pattern: &str) -> Result<Regex, String> {
    Regex::new(pattern).map_err(|error| format!("this is no regular expression: {}", input::regex_error_reason(&error)))
}

impl ReplyCapture {
    pub fn compile(config: &CaptureConfig) -> Result<Self, String> {
        Ok(match config {
            CaptureConfig::JsonPath(query) => Self::Json(JsonPathTemplate::parse(query)?),
            CaptureConfig::Text { header, pattern } => {
                Self::Text { header: header.clone(), pattern: pattern.as_deref().map(compile_pattern).transpose()? }
            }
        })
    }

    /// Finds the value, or returns `None` if the reply does not have it.
    pub fn find(&self, reply: &ScenarioReply, values: &ScenarioValues) -> Result<Option<Value>, String> {
        Ok(match self {
            Self::Json(query) => query.select(reply, values)?.into_iter().find(|value| !value.is_null()).cloned(),
            Self::Text { header, pattern } => {
                let narrow = |text: &str| match pattern {
                    Some(pattern) => {
                        pattern.captures(text).and_then(|found| Some(found.get(1).or(found.get(0))?.as_str().into()))
                    }
                    None => Some(text.trim().into()),
                };
                match header {
                    Some(name) => reply.headers(name).find_map(narrow),
                    None => narrow(&reply.body),
                }
            }
        })
    }
}
