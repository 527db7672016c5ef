//! Reads the fields of one entry in a Jepsen history, and notices those that would otherwise be passed over.

use super::entries::EXAMPLE_ENTRY;
use anyhow::{Context, Result, bail};
use serde_json::{Map, Value as Json};
use std::time::UNIX_EPOCH;

/// The fields that are read, and those that Jepsen and its tests add and that have no bearing on a verdict.
const KNOWN_FIELDS: &[&str] = &[
    "process",
    "type",
    "f",
    "value",
    "key",
    "time",
    "index",
    "error",
    "exception",
    "node",
    "debug",
    "latency",
    "op-index",
    "final?",
];
/// Other names under which a history could give the register of an operation.
const REGISTER_FIELDS: &[&str] = &["k", "register", "reg", "object", "obj"];
/// A time is held in this many parts of its unit, so that fractions keep their order.
pub const TIME_SCALE: i128 = 1_000_000_000;

/// The fields of one entry, by their keywords. JSON may write a keyword without its colon.
pub struct JepsenEntry(pub Map<String, Json>);

/// The name of a keyword or of a string, without the colon.
pub fn keyword_name(value: &Json) -> Option<&str> {
    value.as_str().map(|text| text.strip_prefix(':').unwrap_or(text))
}

/// Formats the start of a value, for an error message.
pub fn excerpt(value: &Json) -> String {
    value.to_string().chars().take(40).collect()
}

fn scale_number(text: &str) -> Option<i128> {
    let fraction = || text.parse::<f64>().ok().filter(|number| number.is_finite());
    let whole = text.parse::<i128>().ok().and_then(|whole| whole.checked_mul(TIME_SCALE));
    whole.or_else(|| Some((fraction()? * TIME_SCALE as f64) as i128))
}

impl JepsenEntry {
    /// Looks up a keyword such as `:f`.
    pub fn get(&self, keyword: &str) -> Option<&Json> {
        self.0.get(keyword).or_else(|| self.0.get(&keyword[1..]))
    }

    /// Looks up a keyword, and takes nil for no value.
    pub fn get_non_nil(&self, keyword: &str) -> Option<&Json> {
        self.get(keyword).filter(|value| !value.is_null())
    }

    /// Looks up a keyword that every entry must have.
    pub fn required(&self, keyword: &str) -> Result<&Json> {
        let found = self.get_non_nil(keyword);
        found.with_context(|| format!("the entry has no {keyword}; it should be like {EXAMPLE_ENTRY}"))
    }

    /// The name of the keyword or string in a field.
    pub fn name_in(&self, keyword: &str) -> Option<&str> {
        self.get(keyword).and_then(keyword_name)
    }

    pub fn is_of_nemesis(&self) -> bool {
        self.name_in(":process") == Some("nemesis")
    }

    /// The names of the fields that faultload neither reads nor knows to be harmless.
    pub fn unknown_fields(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(|name| name.strip_prefix(':').unwrap_or(name)).filter(|name| !KNOWN_FIELDS.contains(name))
    }

    /// Fails if the entry seems to name its register in another field than `:key`.
    pub fn reject_other_register_fields(&self) -> Result<()> {
        match self.unknown_fields().find(|name| REGISTER_FIELDS.contains(name)) {
            Some(name) => {
                bail!(":{name} is not read; rename it to :key if it names the register, and otherwise remove it")
            }
            None => Ok(()),
        }
    }

    /// The entry's `:time`, multiplied by [`TIME_SCALE`]. A date counts in nanoseconds from 1970.
    pub fn scaled_time(&self) -> Result<Option<i128>> {
        let Some(time) = self.get_non_nil(":time") else { return Ok(None) };
        let of_date = |text: &str| {
            let date = humantime::parse_rfc3339_weak(text.trim_end_matches("-00:00")).ok()?;
            Some(date.duration_since(UNIX_EPOCH).ok()?.as_nanos() as i128 * TIME_SCALE)
        };
        let scaled = match time {
            Json::Number(number) => number
                .as_i64()
                .map(|whole| i128::from(whole) * TIME_SCALE)
                .or_else(|| scale_number(&number.to_string())),
            Json::String(text) => scale_number(text).or_else(|| of_date(text)),
            _ => None,
        };
        scaled
            .map(Some)
            .with_context(|| format!(":time is {}; give a number or a date in UTC, or remove it", excerpt(time)))
    }
}
