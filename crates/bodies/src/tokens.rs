//! Splits text into words and punctuation, so that a time stamp, a duration or an identifier is one word.

use std::ops::Range;

/// Characters that are tokens of their own. Dots, dashes and slashes are not, since dates and identifiers have them.
const PUNCTUATION: &[u8] = b"<>\"'`,;:=(){}[]&|?!#*";

#[rustfmt::skip]
const TIME_UNITS: &[&str] = &[
    "ns", "us", "µs", "ms", "s", "sec", "secs", "second", "seconds", "min", "mins", "minute", "minutes", "h", "hour",
    "hours", "day", "days",
];

/// Reads a token as a decimal number.
pub fn parse_number(token: &str) -> Option<f64> {
    let starts_with_digit = token.strip_prefix('-').unwrap_or(token).starts_with(|first: char| first.is_ascii_digit());
    token.parse().ok().filter(|number: &f64| starts_with_digit && number.is_finite())
}

/// Whether a token is a word or a number, and not punctuation.
pub fn is_word(token: &str) -> bool {
    token.chars().any(char::is_alphanumeric)
}

/// Whether a token is a length of time, such as `1m30.5s` or `2 days, 3 hours`.
pub fn is_duration(token: &str) -> bool {
    let mut units = token.split(|letter: char| letter.is_ascii_digit() || ". ,".contains(letter));
    token.starts_with(|first: char| first.is_ascii_digit())
        && token.ends_with(char::is_alphabetic)
        && units.all(|unit| TIME_UNITS.contains(&unit) || matches!(unit, "" | "m" | "d"))
}

fn split_at_punctuation(text: &str) -> Vec<Range<usize>> {
    let bytes = text.as_bytes();
    let is_digit = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_digit);
    let ends_word =
        |at: usize| bytes.get(at).is_none_or(|byte| byte.is_ascii_whitespace() || PUNCTUATION.contains(byte));
    let is_punctuation = |at: usize| match bytes[at] {
        b':' => !(at > 0 && is_digit(at - 1) && is_digit(at + 1)),
        b'.' => ends_word(at + 1),
        byte => PUNCTUATION.contains(&byte),
    };
    let mut tokens = Vec::new();
    let mut at = 0;
    while at < bytes.len() {
        let start = at;
        at += 1;
        if bytes[start].is_ascii_whitespace() {
            continue;
        }
        while !is_punctuation(start) && at < bytes.len() && !bytes[at].is_ascii_whitespace() && !is_punctuation(at) {
            at += 1;
        }
        tokens.push(start..at);
    }
    tokens
}

/// Splits a text into tokens, without its white space. A duration is one token, however many units it has grown.
pub fn tokenize(text: &str) -> Vec<&str> {
    let mut tokens: Vec<Range<usize>> = Vec::new();
    for mut token in split_at_punctuation(text) {
        let word = |range: &Range<usize>| &text[range.clone()];
        if TIME_UNITS.contains(&word(&token))
            && let Some(number) = tokens.pop_if(|last| parse_number(word(last)).is_some())
        {
            token.start = number.start;
        }
        if is_duration(word(&token)) {
            let commas = usize::from(tokens.last().is_some_and(|last| word(last) == ","));
            if let Some(index) = tokens.len().checked_sub(commas + 1).filter(|&index| is_duration(word(&tokens[index])))
            {
                token.start = tokens[index].start;
                tokens.truncate(index);
            }
        }
        tokens.push(token);
    }
    tokens.into_iter().map(|range| &text[range]).collect()
}
