//! Parses EDN, Clojure's data notation, into the JSON that Jepsen would write for it. A keyword keeps its colon.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value as Json};

const MAX_DEPTH: usize = 128;
/// The magnitude from which a float cannot tell neighbouring integers apart.
pub const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

/// A parser that reads one EDN form at a time from the front of a text.
pub struct EdnParser<'a> {
    /// The text that has not been read. After an error, it starts at the cause.
    pub rest: &'a str,
}

fn is_blank(letter: char) -> bool {
    letter.is_whitespace() || letter == ',' || letter == '\u{feff}'
}

impl<'a> EdnParser<'a> {
    pub fn consume(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).inspect(|rest| self.rest = rest).is_some()
    }

    /// Skips spaces, commas, comments and discarded forms.
    pub fn skip_blanks(&mut self, depth: usize) -> Result<()> {
        loop {
            self.rest = self.rest.trim_start_matches(is_blank);
            if self.consume(";") {
                self.rest = self.rest.trim_start_matches(|letter| letter != '\n' && letter != '\r');
            } else if self.consume("#_") {
                self.parse_form(depth + 1)?;
            } else {
                return Ok(());
            }
        }
    }

    pub fn parse_form(&mut self, depth: usize) -> Result<Json> {
        ensure!(depth < MAX_DEPTH, "values are nested more than {MAX_DEPTH} deep");
        self.skip_blanks(depth)?;
        Ok(if self.consume("{") {
            self.parse_map(depth)?
        } else if self.consume("[") {
            self.parse_items("]", depth)?.into()
        } else if self.consume("(") {
            self.parse_items(")", depth)?.into()
        } else if self.consume("#{") {
            self.parse_items("}", depth)?.into()
        } else if self.consume("\"") || self.consume("#\"") {
            self.parse_string()?.into()
        } else if self.consume("\\") {
            let first = self.rest.chars().next().context("the text ends after a \\")?;
            self.rest = &self.rest[first.len_utf8()..];
            format!("\\{first}{}", self.parse_token()).into()
        } else {
            match self.parse_token() {
                "" => bail!("a value is missing, or a bracket closes nothing"),
                tag if tag.starts_with('#') && !tag.starts_with("##") && !tag.starts_with("#'") => {
                    self.parse_form(depth + 1)?
                }
                word => parse_scalar(word),
            }
        })
    }

    fn parse_token(&mut self) -> &'a str {
        let ends = |letter| is_blank(letter) || matches!(letter, '(' | ')' | '[' | ']' | '{' | '}' | '"' | ';');
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        word
    }

    fn parse_items(&mut self, close: &str, depth: usize) -> Result<Vec<Json>> {
        let mut items = Vec::with_capacity(if depth == 0 { 16 } else { 0 });
        loop {
            self.skip_blanks(depth)?;
            if self.consume(close) {
                return Ok(items);
            }
            ensure!(!self.rest.is_empty() && !self.rest.starts_with([')', ']', '}']), "a {close} is missing");
            items.push(self.parse_form(depth + 1)?);
        }
    }

    fn parse_map(&mut self, depth: usize) -> Result<Json> {
        let mut items = self.parse_items("}", depth)?.into_iter();
        let mut map = Map::with_capacity(items.len() / 2);
        while let Some(key) = items.next() {
            let key = if let Json::String(text) = key { text } else { key.to_string() };
            // The maps inside an entry's fields are not read, so a repeated key there does no harm.
            ensure!(depth > 1 || !key.starts_with(':') || !map.contains_key(&key), "a map has {key} twice");
            map.insert(key, items.next().context("a map has a key without a value")?);
        }
        Ok(map.into())
    }

    /// Parses a string after its opening quote. If it has an escape that JSON lacks, it is kept as written.
    fn parse_string(&mut self) -> Result<String> {
        let mut escaped = false;
        let closes = |byte: u8| {
            let was_escaped = escaped;
            escaped = !was_escaped && byte == b'\\';
            !was_escaped && byte == b'"'
        };
        let text = &self.rest[..self.rest.bytes().position(closes).context("a string has no closing \"")?];
        self.rest = &self.rest[text.len() + 1..];
        let unescaped = text.contains('\\').then(|| serde_json::from_str(&format!("\"{text}\"")).ok());
        Ok(unescaped.flatten().unwrap_or_else(|| text.into()))
    }
}

/// Parses nil, a boolean or a number. Anything else stays text, as does a number that would lose digits.
fn parse_scalar(word: &str) -> Json {
    let fraction = || word.parse::<f64>().ok().filter(|number| number.abs() < MAX_EXACT_FLOAT);
    match word {
        "nil" => Json::Null,
        "true" | "false" => (word == "true").into(),
        _ => match word.strip_suffix('N').unwrap_or(word).parse::<i64>() {
            Ok(integer) => integer.into(),
            Err(_) => fraction().map_or_else(|| word.into(), Json::from),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn what_clojure_prints_is_read() {
        let text = r#"#my.Op{:a #{1N -2.5} "b" (nil \} ##Inf) ; }
            #_ :gone [1] #object[Thing 0x1f "a \"}\\"], :c #inst "2020" :d 99999999999999999999 :e #:ns{:f 1/2}}"#;
        let expected = json!({":a": [1, -2.5], "b": [null, "\\}", "##Inf"], "[1]": ["Thing", "0x1f", "a \"}\\"],
            ":c": "2020", ":d": "99999999999999999999", ":e": {":f": "1/2"}});
        assert_eq!(EdnParser { rest: text }.parse_form(0).unwrap(), expected);
    }

    #[test]
    fn deep_nesting_is_an_error_and_not_a_crash() {
        for opening in ["[", "#_", "#a "] {
            assert!(EdnParser { rest: &opening.repeat(100_000) }.parse_form(0).is_err());
        }
    }
}
