//! A message rule as users write it, in JSON or in an experiment file.

use crate::direction::ProxyStreamDirection;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::Duration;

/// The fault that a rule injects into each message that it selects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MessageFaultAction {
    #[default]
    Delay,
    Drop,
    Duplicate,
    Reorder,
    /// Flips one bit of the message's payload.
    Corrupt,
    /// Gives the client an error reply. A selected request is not executed by the server.
    Error,
    /// Sends a made-up message ahead of the selected one.
    Bogus,
    /// Delivers the request, and drops its reply.
    #[serde(alias = "lose_reply")]
    LoseReply,
}

impl MessageFaultAction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Delay => "delay",
            Self::Drop => "drop",
            Self::Duplicate => "duplicate",
            Self::Reorder => "reorder",
            Self::Corrupt => "corrupt",
            Self::Error => "error",
            Self::Bogus => "bogus",
            Self::LoseReply => "lose-reply",
        }
    }
}

/// The wildcard patterns that a message must match, by the name of the protocol's field, such as `path`.
pub type MessageMatchPatterns = BTreeMap<String, String>;

/// The settings of a rule: which messages it selects, and which fault it injects into them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MessageRuleSpec {
    #[serde(default)]
    pub name: String,
    pub action: MessageFaultAction,
    #[serde(default)]
    pub direction: ProxyStreamDirection,
    #[serde(default, rename = "match")]
    pub matching: MessageMatchPatterns,
    /// The addresses or networks of the clients that the rule applies to. An empty list means all clients.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<String>,
    /// Selects only the matching message with this number, counted from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nth: Option<u64>,
    /// Selects only this many matching messages, from the start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first: Option<u64>,
    /// The probability that a matching message is selected.
    #[serde(default, deserialize_with = "deserialize_share", skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
    /// How long a selected message is delayed. For `reorder`, how long it waits to be overtaken.
    #[serde(default, deserialize_with = "deserialize_duration", serialize_with = "serialize_duration")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<Duration>,
    /// The protocol's code for an injected error, such as an HTTP status or an SQLSTATE.
    #[serde(default, deserialize_with = "deserialize_text", skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// The text of an injected error or of a bogus message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// Whether the connection is closed when a message is dropped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub close: bool,
}

/// Deserializes a string or a number as text.
fn deserialize_text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(input)? {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.trim().into())),
        Value::Number(number) => Ok(Some(number.to_string())),
        other => Err(D::Error::custom(format!("{other} is neither a text nor a number"))),
    }
}

fn deserialize_share<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let parse = |text: String| {
        let invalid = || D::Error::custom(format!("{text} is not a share; write one such as \"10%\" or 0.1"));
        input::parse_fraction(&text).ok_or_else(invalid)
    };
    deserialize_text(input)?.map(parse).transpose()
}

fn deserialize_duration<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let parse = |text: String| {
        humantime::parse_duration(&text)
            .map_err(|_| D::Error::custom(format!("{text} is not a time; write it with its unit, as in \"500ms\"")))
    };
    deserialize_text(input)?.map(parse).transpose()
}

fn serialize_duration<S: Serializer>(time: &Option<Duration>, output: S) -> Result<S::Ok, S::Error> {
    time.map(|time| humantime::format_duration(time).to_string()).serialize(output)
}
