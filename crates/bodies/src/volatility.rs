//! Recognises values that change by themselves, though perhaps too slowly to be seen changing before the run.

use crate::tokens::{is_duration, is_word, parse_number};
use regex::Regex;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

const SECONDS_PER_DAY: f64 = 86_400.0;
const SECONDS_PER_YEAR: f64 = 365.2425 * SECONDS_PER_DAY;

/// Last words of a name that says that its value is a clock, a counter, a gauge or the identity of a process.
#[rustfmt::skip]
const VOLATILE_NAMES: &[&str] = &[
    "time", "timestamp", "ts", "now", "date", "datetime", "clock", "today", "minute", "hour", "at", "since", "up", "uptime",
    "age", "ttl", "expires", "expiry", "started", "start", "boot", "boots", "restarts", "elapsed", "duration", "latency",
    "took", "counter", "tick", "ticks", "hits", "request", "requests", "served", "visits", "visitor", "visitors", "seq",
    "generation", "epoch", "term", "nonce", "trace", "span", "correlation", "session", "instance", "run", "pid", "ppid",
    "process", "worker", "thread", "threads", "goroutines", "connections", "load", "loadavg", "cpu", "memory", "mem",
    "heap", "rss",
];

/// Words at the end of a name that only give a unit or a form, as in `uptime_seconds` and `request_id`.
#[rustfmt::skip]
const NAME_SUFFIXES: &[&str] = &[
    "id", "uuid", "no", "number", "count", "total", "is", "in", "for", "of", "unix", "utc", "iso", "ns", "us", "ms", "millis",
    "s", "sec", "secs", "seconds", "min", "mins", "minutes", "hours", "days", "bytes", "kb", "mb", "used", "free", "usage",
    "avg", "average", "percent",
];

/// Names of JSON objects whose numbers are all readings.
const VOLATILE_OBJECTS: &[&str] = &["uptime", "time", "clock", "timing", "timings", "metrics", "memory", "cpu", "load"];

#[rustfmt::skip]
const CALENDAR_WORDS: &[&str] = &[
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday", "AM", "PM",
];

static DATE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r"^(?:(\d{4})[-/.]\d\d?[-/.]\d\d?(?:$|[T_])|\d\d?[-/.](?:\d\d?|[A-Z][a-z]{2})[-/.](\d{4}|\d\d)(?:$|:))";
    Regex::new(&format!("(?-u){pattern}")).expect("the pattern is valid")
});
static TIME_OF_DAY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^[0-9]{1,2}:[0-9]{2}(?:$|[^0-9])").expect("the pattern is valid"));

/// The words of a name such as `uptimeSeconds` or `Requests served`, in lower case.
fn name_words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_lower_case = false;
    for letter in name.chars() {
        if letter.is_uppercase() && follows_lower_case {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
        follows_lower_case = letter.is_lowercase();
    }
    spaced.split_whitespace().map(String::from).collect()
}

/// Whether the name of a field, or the label before a value, says that the value changes by itself.
pub fn is_volatile_name(name: &str) -> bool {
    let words = name_words(name);
    match words.iter().rfind(|word| !NAME_SUFFIXES.contains(&word.as_str())) {
        Some(word) => VOLATILE_NAMES.contains(&word.as_str()),
        None => words.last().is_some_and(|unit| matches!(unit.as_str(), "ms" | "seconds" | "minutes")),
    }
}

/// Whether a JSON object of this name holds only readings.
pub fn is_volatile_object(name: &str) -> bool {
    VOLATILE_OBJECTS.contains(&name.to_ascii_lowercase().as_str())
}

/// The label of a value in text: the few words before it, across markup and a colon or an equals sign.
pub fn label_before(tokens: &[&str]) -> String {
    let mut words = Vec::new();
    let mut is_in_tag = false;
    for &token in tokens.iter().rev().take(24) {
        match token {
            ">" if words.is_empty() => is_in_tag = true,
            "<" if is_in_tag => is_in_tag = false,
            _ if is_in_tag => {}
            ":" | "=" | "\"" | "'" | "#" if words.is_empty() => {}
            _ if is_word(token) && !token.contains(|letter: char| letter.is_ascii_digit()) => words.insert(0, token),
            _ => break,
        }
    }
    // In prose, "at" and "up" come before prices and scores as well as before times.
    words.pop_if(|last| matches!(*last, "at" | "up"));
    words.join(" ")
}

fn unix_seconds() -> f64 {
    UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_secs_f64())
}

/// Whether a number is the present Unix time, in any unit from nanoseconds to hours.
fn is_unix_time(number: f64) -> bool {
    let now = unix_seconds();
    let is_near = |units_per_second: f64| (number / units_per_second - now).abs() < SECONDS_PER_DAY;
    let seconds_per_unit = (now / number).round();
    // For a coarse unit the margin is narrow, as more and more numbers would fit by chance.
    let is_coarse = (2.0..=3600.0).contains(&seconds_per_unit)
        && (number * seconds_per_unit - now).abs() < 600.0 + seconds_per_unit
        && (seconds_per_unit <= 60.0 || seconds_per_unit % 60.0 == 0.0);
    [1.0, 1e3, 1e6, 1e9].into_iter().any(is_near) || is_coarse
}

/// Whether a year, of two or four digits, is the present one somewhere in the world.
fn is_present_year(digits: &str) -> bool {
    let year_at =
        |days: f64| (1970.0 + (unix_seconds() + days * SECONDS_PER_DAY) / SECONDS_PER_YEAR).floor().to_string();
    matches!(digits.len(), 2 | 4) && [-3.0, 3.0].into_iter().any(|days| year_at(days).ends_with(digits))
}

fn is_calendar_word(token: &str) -> bool {
    CALENDAR_WORDS.iter().any(|word| *word == token || token.len() == 3 && word.starts_with(token))
}

/// Whether a token is a date of this year, a time of day or a duration.
fn is_time(token: &str) -> bool {
    match DATE.captures(token) {
        Some(date) => date.iter().skip(1).flatten().any(|year| is_present_year(year.as_str())),
        None => TIME_OF_DAY.is_match(token) || is_duration(token),
    }
}

/// Whether a token is a hash, a UUID or a similar identifier that a machine has generated.
pub fn is_generated_identifier(token: &str) -> bool {
    let has = |test: fn(&u8) -> bool| token.as_bytes().iter().any(test);
    token.len() >= 8 && has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic)
}

/// Whether the token at `index` changes by itself, and `found` is a value of the same sort. `is_named_volatile` says
/// whether its name or label does.
pub fn may_become(tokens: &[&str], index: usize, found: &str, is_named_volatile: bool) -> bool {
    let expected = tokens[index];
    let has_digit = |token: &str| token.contains(|letter: char| letter.is_ascii_digit());
    if let Some(number) = parse_number(expected) {
        let mut neighbours = tokens[index.saturating_sub(3)..tokens.len().min(index + 2)].iter();
        let is_part_of_date =
            (number <= 31.0 || is_present_year(expected)) && neighbours.any(|token| is_calendar_word(token));
        return parse_number(found).is_some() && (is_named_volatile || is_part_of_date || is_unix_time(number));
    }
    if is_calendar_word(expected) {
        is_calendar_word(found)
    } else if is_time(expected) {
        has_digit(found)
    } else {
        is_named_volatile && has_digit(expected) && (has_digit(found) || found.len() == expected.len())
    }
}
