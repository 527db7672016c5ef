//! Values as people write them.

use input::parse_fraction;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

/// No time in an experiment is longer.
const MAX_DURATION: Duration = Duration::from_secs(30 * 86_400);

#[derive(Clone, Deserialize, JsonSchema)]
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

/// Such as "500ms", "1.5s" or "2m".
#[derive(Clone, Copy, Deserialize, JsonSchema)]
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

/// The time that was given, or so many milliseconds.
pub fn duration_or_millis(time: Option<ConfigDuration>, default: u64) -> Duration {
    time.map_or(Duration::from_millis(default), |time| time.0)
}

/// Such as "10%" or 0.1.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub struct Fraction(pub f64);

impl TryFrom<ScalarValue> for Fraction {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        let share = parse_fraction(&given.to_string()).filter(|share| (0.0..=1.0).contains(share));
        share.map(Self).ok_or(format!("{given} is not a share; write one up to \"100%\", or from 0 to 1"))
    }
}

/// In bits a second. Written as "10Mbit", "1Gbit/s" or "500kB/s".
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub struct Bandwidth(pub f64);

impl TryFrom<ScalarValue> for Bandwidth {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        let text = given.to_string();
        let parse = || {
            let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
            let unit = unit.trim_end().trim_end_matches("/s");
            let sizes = [("bits", 1.0), ("bit", 1.0), ("bps", 1.0), ("b", 1.0), ("B", 8.0)];
            let (prefix, bits) = sizes.into_iter().find_map(|(name, bits)| Some((unit.strip_suffix(name)?, bits)))?;
            let (prefix, base) = prefix.strip_suffix('i').map_or((prefix, 1000f64), |prefix| (prefix, 1024.0));
            let power = ["", "k", "m", "g"].iter().position(|known| known.eq_ignore_ascii_case(prefix))?;
            Some(number.trim().parse::<f64>().ok()? * bits * base.powi(power as i32)).filter(|&rate| rate >= 1000.0)
        };
        parse()
            .map(Self)
            .ok_or(format!("{text} is not a bandwidth of 1kbit or more, such as \"10Mbit\" or \"500kB/s\""))
    }
}

/// Bytes, as in "64MiB", "1.5GB" or 4096.
pub fn parse_size(given: &ScalarValue) -> Result<f64, String> {
    let text = given.to_string();
    let size = text.trim().trim_end_matches("/s").parse::<bytesize::ByteSize>();
    size.map(|size| size.0 as f64).map_err(|_| format!("{given} is not a size, such as \"64MiB\""))
}

/// A share that may be negative or above the whole.
pub fn parse_ratio(given: &ScalarValue) -> Result<f64, String> {
    parse_fraction(&given.to_string())
        .filter(|it| it.is_finite())
        .ok_or(format!("{given} is not a share, such as \"20%\" or 0.2"))
}

/// Such as "+10s" or "-1h".
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub struct ClockShift {
    pub nanoseconds: i64,
}

impl TryFrom<ScalarValue> for ClockShift {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        const CENTURY: u64 = 100 * 366 * 86_400;
        let text = given.to_string();
        let (sign, length) =
            text.trim().strip_prefix('-').map_or((1, text.trim().trim_start_matches('+')), |rest| (-1, rest));
        let length = humantime::parse_duration(length.trim()).ok().filter(|length| length.as_secs() <= CENTURY);
        let shift = length.map(|length| Self { nanoseconds: sign * length.as_nanos() as i64 });
        shift.ok_or(format!("{given} is not a shift of up to 100 years, such as \"+10s\" or \"-1h\""))
    }
}

/// How many to choose: a count, or a share such as "20%".
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub enum TargetCount {
    Count(usize),
    Share(f64),
}

impl TryFrom<ScalarValue> for TargetCount {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        let text = given.to_string();
        let count = text.parse().ok().filter(|&count| count > 0).map(Self::Count);
        let share =
            parse_fraction(&text).filter(|share| text.ends_with('%') && *share > 0.0 && *share <= 1.0).map(Self::Share);
        count.or(share).ok_or(format!("{given} is neither a count from 1 nor a share such as \"20%\""))
    }
}

impl TargetCount {
    /// A share is rounded to the nearest count, and takes at least one.
    pub fn resolve(self, all: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Share(share) => ((share * all as f64).round() as usize).max(1),
        }
    }
}

/// One text, or a list of them.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(from = "StringOrList")]
pub struct StringList(pub Vec<String>);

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
        let picks = ["2", "50%", "1%", "0", "0.5"].map(|text| read::<TargetCount>(text).map(|pick| pick.resolve(4)));
        assert_eq!(picks, [Some(2), Some(2), Some(1), None, None]);
    }
}
