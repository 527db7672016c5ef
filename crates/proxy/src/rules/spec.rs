//! A rule as people write it.

use crate::way::Way;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    #[default]
    Delay,
    Drop,
    Duplicate,
    Reorder,
    Corrupt,
    Error,
    Bogus,
    #[serde(alias = "lose_reply")]
    LoseReply,
}

impl Action {
    pub fn name(self) -> &'static str {
        ["delay", "drop", "duplicate", "reorder", "corrupt", "error", "bogus", "lose-reply"][self as usize]
    }
}

/// A pattern for some of the protocol's fields.
pub type Matching = BTreeMap<String, String>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleSpec {
    #[serde(default)]
    pub name: String,
    pub action: Action,
    #[serde(default)]
    pub direction: Way,
    #[serde(default, rename = "match")]
    pub matching: Matching,
    /// Clients' addresses or networks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nth: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first: Option<u64>,
    #[serde(default, deserialize_with = "read_share", skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
    #[serde(default, deserialize_with = "read_time", serialize_with = "write_time")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<Duration>,
    #[serde(default, deserialize_with = "read_text", skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub close: bool,
}

/// A number stands for its digits.
fn read_text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(input)? {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.trim().into())),
        Value::Number(number) => Ok(Some(number.to_string())),
        other => Err(D::Error::custom(format!("{other} is neither a text nor a number"))),
    }
}

fn read_share<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let parse = |text: String| {
        let mistake = || D::Error::custom(format!("{text} is not a share; write one such as \"10%\" or 0.1"));
        input::share(&text).ok_or_else(mistake)
    };
    read_text(input)?.map(parse).transpose()
}

fn read_time<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let parse = |text: String| {
        humantime::parse_duration(&text)
            .map_err(|_| D::Error::custom(format!("{text} is not a time; write it with its unit, as in \"500ms\"")))
    };
    read_text(input)?.map(parse).transpose()
}

fn write_time<S: Serializer>(time: &Option<Duration>, output: S) -> Result<S::Ok, S::Error> {
    time.map(|time| humantime::format_duration(time).to_string()).serialize(output)
}
