//! The value types of an experiment file, such as durations and percentages. Each is read from the forms that people
//! write, and is serialised in a form that it reads back unchanged.

use input::parse_fraction;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

/// The longest duration that an experiment file may give.
const MAX_DURATION: Duration = Duration::from_secs(30 * 86_400);
/// The furthest that a clock fault may move a clock, which is 100 years.
const MAX_SHIFT: Duration = Duration::from_secs(100 * 366 * 86_400);
const MIN_BITS_PER_SECOND: f64 = 1000.0;

/// A single value in an experiment file: a string, a number or a boolean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a text or a number is needed here")]
pub enum ScalarValue {
    Text(String),
    Integer(i64),
    Float(f64),
    Bool(bool),
}

impl fmt::Display for ScalarValue {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(output),
            Self::Integer(number) => number.fmt(output),
            Self::Float(number) => number.fmt(output),
            Self::Bool(flag) => flag.fmt(output),
        }
    }
}

/// A duration with its unit, such as "500ms", "1.5s" or "2m".
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub struct ConfigDuration(pub Duration);

impl TryFrom<ScalarValue> for ConfigDuration {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        match humantime::parse_duration(given.to_string().trim()) {
            Ok(time) if time <= MAX_DURATION => Ok(Self(time)),
            Ok(_) => Err(format!("{given} is longer than 30 days")),
            Err(_) => Err(format!("{given} is not a time; write it with its unit, as in \"500ms\", \"5s\" or \"2m\"")),
        }
    }
}

impl Serialize for ConfigDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

/// The duration that the file gives, or else `default` milliseconds.
pub fn duration_or_millis(time: Option<ConfigDuration>, default: u64) -> Duration {
    time.map_or(Duration::from_millis(default), |time| time.0)
}

/// A fraction from 0 to 1, written as "10%" or 0.1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub struct Fraction(pub f64);

impl TryFrom<ScalarValue> for Fraction {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        let fraction = parse_fraction(&given.to_string()).filter(|fraction| (0.0..=1.0).contains(fraction));
        fraction.map(Self).ok_or_else(|| format!("{given} is not a share; write one up to \"100%\", or from 0 to 1"))
    }
}

/// A link's bandwidth, written as "10Mbit", "1Gbit/s" or "500kB/s", and held in bits a second.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub struct Bandwidth(pub f64);

fn parse_bits_per_second(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let unit = unit.trim_end().trim_end_matches("/s");
    let bits_by_unit = [("bits", 1.0), ("bit", 1.0), ("bps", 1.0), ("b", 1.0), ("B", 8.0)];
    let (prefix, bits) = bits_by_unit.into_iter().find_map(|(name, bits)| Some((unit.strip_suffix(name)?, bits)))?;
    let (prefix, base) = prefix.strip_suffix('i').map_or((prefix, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g"].iter().position(|known| known.eq_ignore_ascii_case(prefix))?;
    Some(number.trim().parse::<f64>().ok()? * bits * base.powi(power as i32))
}

impl TryFrom<ScalarValue> for Bandwidth {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        let rate = parse_bits_per_second(&given.to_string()).filter(|&rate| rate >= MIN_BITS_PER_SECOND);
        rate.map(Self)
            .ok_or_else(|| format!("{given} is not a bandwidth of 1kbit or more, such as \"10Mbit\" or \"500kB/s\""))
    }
}

impl Serialize for Bandwidth {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}bit", self.0))
    }
}

/// Reads a number of bytes, such as "64MiB", "1.5GB" or 4096. A trailing "/s" is allowed, for transfer rates.
pub fn parse_size(given: &ScalarValue) -> Result<f64, String> {
    let text = given.to_string();
    let size = text.trim().trim_end_matches("/s").parse::<bytesize::ByteSize>();
    size.map(|size| size.0 as f64).map_err(|_| format!("{given} is not a size, such as \"64MiB\""))
}

/// Reads a ratio such as "20%" or 0.2. Unlike a [`Fraction`], it may be negative or above 1.
pub fn parse_ratio(given: &ScalarValue) -> Result<f64, String> {
    parse_fraction(&given.to_string())
        .filter(|ratio| ratio.is_finite())
        .ok_or_else(|| format!("{given} is not a share, such as \"20%\" or 0.2"))
}

/// How far a clock is moved forward or back, such as "+10s" or "-1h".
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub struct ClockShift {
    pub nanoseconds: i64,
}

impl TryFrom<ScalarValue> for ClockShift {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        let text = given.to_string();
        let (sign, length) = match text.trim().strip_prefix('-') {
            Some(length) => (-1, length),
            None => (1, text.trim().trim_start_matches('+')),
        };
        match humantime::parse_duration(length.trim()) {
            Ok(length) if length.as_secs() <= MAX_SHIFT.as_secs() => {
                Ok(Self { nanoseconds: sign * length.as_nanos() as i64 })
            }
            _ => Err(format!("{given} is not a shift of up to 100 years, such as \"+10s\" or \"-1h\"")),
        }
    }
}

impl Serialize for ClockShift {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let sign = if self.nanoseconds < 0 { '-' } else { '+' };
        let length = humantime::format_duration(Duration::from_nanos(self.nanoseconds.unsigned_abs()));
        serializer.collect_str(&format_args!("{sign}{length}"))
    }
}

/// How many of a fault's candidate nodes are picked: a count, or a percentage such as "20%".
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub enum TargetNodeCountOrShare {
    Count(usize),
    Share(f64),
}

impl TryFrom<ScalarValue> for TargetNodeCountOrShare {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        let text = given.to_string();
        if let Ok(count @ 1..) = text.parse() {
            return Ok(Self::Count(count));
        }
        let share = parse_fraction(&text).filter(|share| text.ends_with('%') && *share > 0.0 && *share <= 1.0);
        share.map(Self::Share).ok_or_else(|| format!("{given} is neither a count from 1 nor a share such as \"20%\""))
    }
}

impl Serialize for TargetNodeCountOrShare {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Count(count) => count.serialize(serializer),
            Self::Share(share) => serializer.collect_str(&format_args!("{}%", share * 100.0)),
        }
    }
}

impl TargetNodeCountOrShare {
    /// The number of nodes to pick out of `candidates`. A percentage is rounded, and picks at least one.
    pub fn resolve(self, candidates: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Share(share) => ((share * candidates as f64).round() as usize).max(1),
        }
    }
}

/// One string, or a list of strings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "StringOrList")]
pub struct StringList(pub Vec<String>);

impl StringList {
    /// Whether the list has no strings. It is here for serde's `skip_serializing_if`.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The two ways to write a list of strings: as one string, or as an array.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a text in quotes, or a list of them, is needed here")]
enum StringOrList {
    One(String),
    Many(Vec<String>),
}

impl From<StringOrList> for StringList {
    fn from(given: StringOrList) -> Self {
        match given {
            StringOrList::One(text) => Self(vec![text]),
            StringOrList::Many(texts) => Self(texts),
        }
    }
}

impl Deref for StringList {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: TryFrom<ScalarValue>>(text: &str) -> Option<T> {
        ScalarValue::Text(text.into()).try_into().ok()
    }

    #[test]
    fn a_bandwidth_tells_bits_from_bytes() {
        let rates = ["10Mbit", "10 mbit/s", "10Mbps", "1250kB/s", "1KiB", "10", "fast"]
            .map(|text| read(text).map(|Bandwidth(rate)| rate));
        assert_eq!(rates, [Some(1e7), Some(1e7), Some(1e7), Some(1e7), Some(8192.0), None, None]);
    }

    #[test]
    fn a_bare_number_is_no_time_and_no_share_above_one() {
        assert_eq!(
            ["1.5s", "5"].map(|text| read(text).map(|ConfigDuration(time)| time.as_millis())),
            [Some(1500), None]
        );
        assert_eq!(
            ["10 %", "0.1", "10"].map(|text| read(text).map(|Fraction(share)| share)),
            [Some(0.1), Some(0.1), None]
        );
    }

    #[test]
    fn a_share_of_the_nodes_is_at_least_one() {
        let picks =
            ["2", "50%", "1%", "0", "0.5"].map(|text| read::<TargetNodeCountOrShare>(text).map(|pick| pick.resolve(4)));
        assert_eq!(picks, [Some(2), Some(2), Some(1), None, None]);
    }

    fn assert_round_trips<T>(texts: &[&str])
    where
        T: TryFrom<ScalarValue> + Serialize + serde::de::DeserializeOwned + PartialEq + fmt::Debug,
    {
        for text in texts {
            let value: T = read(text).expect(text);
            assert_eq!(serde_json::from_value::<T>(serde_json::to_value(&value).unwrap()).unwrap(), value);
        }
    }

    #[test]
    fn every_value_reads_back_what_it_serialises() {
        assert_round_trips::<ConfigDuration>(&["0s", "1.5s", "30days", "7ns"]);
        assert_round_trips::<Fraction>(&["0", "12.5%", "0.0001%", "1"]);
        assert_round_trips::<Bandwidth>(&["1kbit", "1.5MiB/s", "100Gbit"]);
        assert_round_trips::<ClockShift>(&["+10s", "-1h", "-100years", "0s"]);
        assert_round_trips::<TargetNodeCountOrShare>(&["3", "7%", "33.3%", "100%"]);
    }
}
