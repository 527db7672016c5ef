//! Builds the parts of a step's request. Each value is encoded for the place where it stands, so that it stays text.

use crate::config::ScenarioStepConfig;
use crate::template::{self, ScenarioValues, as_text};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

pub const JSON_TYPE: &str = "application/json";
pub const FORM_TYPE: &str = "application/x-www-form-urlencoded";

/// Every character but the unreserved ones of RFC 3986.
const NOT_UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const NOT_IN_REQUEST_LINE: &AsciiSet = &CONTROLS.add(b' ');

fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, NOT_UNRESERVED).to_string()
}

/// The path and the query of a link that a reply gave. The request goes to the target, whichever host the link names.
fn path_of_link(link: &str) -> String {
    let link = link.split('#').next().unwrap_or(link);
    let path = match link.strip_prefix("http://").or(link.strip_prefix("https://")) {
        Some(rest) => rest.find(['/', '?']).map_or("", |start| &rest[start..]),
        None => link,
    };
    format!("/{}", utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), NOT_IN_REQUEST_LINE))
}

/// The target of the request. A placeholder at its very start is a link, such as that of a `Location` header.
pub fn render_target(path: &str, values: &ScenarioValues) -> String {
    let (link, rest) =
        template::split_leading_placeholder(path).map_or((None, path), |(name, rest)| (values.get(name), rest));
    let start = link.map(|link| path_of_link(&as_text(link))).unwrap_or_default();
    start + &template::render(rest, values, |value| percent_encode(&as_text(value)))
}

/// The body of the request, if it has one. `content_type` decides how the values in a plain `body` are encoded.
pub fn render_body(step: &ScenarioStepConfig, content_type: &str, values: &ScenarioValues) -> Option<String> {
    if let Some(json) = &step.json {
        return Some(template::render_json(json, values).to_string());
    }
    if let Some(form) = &step.form {
        let field = |(name, value): (&String, _)| {
            let value = template::render_plain(&ToString::to_string(value), values);
            format!("{}={}", percent_encode(name), percent_encode(&value))
        };
        return Some(form.iter().map(field).collect::<Vec<_>>().join("&"));
    }
    let content_type = content_type.to_ascii_lowercase();
    let encode = |value: &Value| match value {
        Value::String(_) if content_type.contains("json") => {
            let quoted = value.to_string();
            quoted[1..quoted.len() - 1].into()
        }
        Value::String(text) if content_type.contains("xml") => {
            let escape =
                |letter: char| if "<>&\"'".contains(letter) { format!("&#{};", letter as u32) } else { letter.into() };
            text.chars().map(escape).collect()
        }
        _ if content_type.starts_with(FORM_TYPE) => percent_encode(&as_text(value)),
        _ => as_text(value).into(),
    };
    Some(template::render(step.body.as_ref()?, values, encode))
}
