//! A reply as the assertions and the captures of a step see it.

use crate::template::{self, ScenarioValues};
use serde_json::Value;
use serde_json_path::JsonPath;
use std::borrow::Cow;
use std::cell::OnceCell;

/// The most characters of a reply that a message quotes.
const MAX_QUOTED_CHARS: usize = 100;

/// The start of a text, for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// The headers and the body of a reply. The body is parsed as JSON when it is first needed as such.
pub struct ScenarioReply<'a> {
    headers: &'a [(String, String)],
    pub body: Cow<'a, str>,
    json: OnceCell<Option<Value>>,
    /// Whether the reply has a secret to capture, such as a token. Messages do not quote such a reply.
    pub is_private: bool,
}

impl<'a> ScenarioReply<'a> {
    pub fn new(headers: &'a [(String, String)], body: &'a [u8], is_private: bool) -> Self {
        Self { headers, body: String::from_utf8_lossy(body), json: OnceCell::new(), is_private }
    }

    /// The start of the body after a colon, for a message.
    pub fn quotation(&self) -> String {
        if self.is_private { String::new() } else { format!(": {:?}", excerpt(&self.body)) }
    }

    /// The values of the headers with this name.
    pub fn headers(&self, name: &str) -> impl Iterator<Item = &'a str> {
        self.headers.iter().filter(move |header| header.0.eq_ignore_ascii_case(name)).map(|header| &*header.1)
    }

    fn json(&self) -> Result<&Value, String> {
        let json = self.json.get_or_init(|| serde_json::from_str(self.body.trim_start_matches('\u{feff}')).ok());
        json.as_ref().ok_or_else(|| format!("the body is not JSON{}", self.quotation()))
    }
}

/// A JSONPath query (RFC 9535), in which a placeholder stands for a literal, as in `$[?@.id == {{order}}]`.
pub struct JsonPathTemplate {
    pub text: String,
    /// The parsed query, unless it has placeholders.
    fixed: Option<JsonPath>,
}

fn parse_query(query: &str) -> Result<JsonPath, String> {
    JsonPath::parse(query).map_err(|error| format!("{query} is no JSONPath, such as \"$.items[0].id\": {error}"))
}

impl JsonPathTemplate {
    pub fn parse(text: &str) -> Result<Self, String> {
        let query = parse_query(&template::render(text, &ScenarioValues::new(), |_| "0".into()))?;
        Ok(Self { text: text.into(), fixed: template::names_in(text).next().is_none().then_some(query) })
    }

    /// The values that the query finds in the reply's body.
    pub fn select<'a>(&self, reply: &'a ScenarioReply, values: &ScenarioValues) -> Result<Vec<&'a Value>, String> {
        let json = reply.json()?;
        Ok(match &self.fixed {
            Some(query) => query.query(json).all(),
            None => parse_query(&template::render(&self.text, values, Value::to_string))?.query(json).all(),
        })
    }
}
