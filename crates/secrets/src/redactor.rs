//! Replaces the secrets in text, bytes and JSON.

use crate::escapes::EscapeSyntax;
use crate::search::SecretSearchIndex;
use crate::shapes::find_shaped_secrets;
use serde_json::Value;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

/// What stands in place of a secret.
pub const REDACTED: &str = "[redacted]";

/// How many levels of escapes are undone. JSON inside a quoted string has two.
const ESCAPE_DEPTH: usize = 2;

/// Replaces passwords and tokens. The default one knows no values, and replaces only what has the shape of a secret.
#[derive(Clone, Default)]
pub struct SecretRedactor {
    index: Arc<SecretSearchIndex>,
}

impl SecretRedactor {
    pub(crate) fn new(index: SecretSearchIndex) -> Self {
        Self { index: Arc::new(index) }
    }

    fn find_known(&self, text: &[u8], depth: usize) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        self.index.find(text, &mut found);
        let syntaxes = if depth > 0 { &EscapeSyntax::ALL[..] } else { &[] };
        for unescaped in syntaxes.iter().filter_map(|syntax| syntax.unescape(text)) {
            let inner = self.find_known(&unescaped.bytes, depth - 1);
            found.extend(inner.into_iter().map(|range| unescaped.original_range(range)));
        }
        found
    }

    /// Finds the secrets in a text, as ranges in order that neither overlap nor split a character of UTF-8.
    fn find(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut found = find_shaped_secrets(text);
        if !self.index.is_empty() {
            found.extend(self.find_known(text, ESCAPE_DEPTH));
        }
        found.sort_by_key(|range| range.start);
        let is_inside_character = |at: usize| text.get(at).is_some_and(|byte| byte & 0xc0 == 0x80);
        let mut merged: Vec<Range<usize>> = Vec::new();
        for Range { mut start, mut end } in found {
            while start > 0 && is_inside_character(start) {
                start -= 1;
            }
            while is_inside_character(end) {
                end += 1;
            }
            match merged.last_mut() {
                Some(last) if start <= last.end => last.end = last.end.max(end),
                _ => merged.push(start..end),
            }
        }
        merged
    }

    /// Replaces each secret in bytes by [`REDACTED`].
    pub fn redact_bytes<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let secrets = self.find(bytes);
        if secrets.is_empty() {
            return Cow::Borrowed(bytes);
        }
        let (mut redacted, mut copied) = (Vec::with_capacity(bytes.len()), 0);
        for secret in secrets {
            redacted.extend_from_slice(&bytes[copied..secret.start]);
            redacted.extend_from_slice(REDACTED.as_bytes());
            copied = secret.end;
        }
        redacted.extend_from_slice(&bytes[copied..]);
        Cow::Owned(redacted)
    }

    /// Replaces each secret in a text by [`REDACTED`].
    pub fn redact<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.redact_bytes(text.as_bytes()) {
            Cow::Borrowed(_) => Cow::Borrowed(text),
            Cow::Owned(bytes) => Cow::Owned(String::from_utf8_lossy(&bytes).into_owned()),
        }
    }

    /// Like [`redact`](Self::redact), but changes the text itself.
    pub fn redact_in_place(&self, text: &mut String) {
        if let Cow::Owned(redacted) = self.redact(text) {
            *text = redacted;
        }
    }

    /// Overwrites each secret with asterisks, for bytes whose offsets must stay as they are.
    pub fn mask_bytes(&self, bytes: &mut [u8]) {
        for secret in self.find(bytes) {
            bytes[secret].fill(b'*');
        }
    }

    /// Redacts the value of a variable, with its name as the context in which a common password is recognised.
    pub fn redact_variable(&self, name: &str, value: &str) -> String {
        let assignment = format!("{name}={value}");
        let redacted = self.redact(&assignment);
        redacted.strip_prefix(&assignment[..=name.len()]).map_or_else(|| self.redact(value).into(), String::from)
    }

    /// Redacts the string literals of an SQL statement, and leaves its names and keywords as they are.
    pub fn redact_sql_strings(&self, sql: &str) -> String {
        let parts = sql.split('\'').enumerate();
        parts
            .map(|(index, part)| if index % 2 == 1 { self.redact(part) } else { part.into() })
            .collect::<Vec<_>>()
            .join("'")
    }

    /// Redacts every string in a JSON value. Keys and numbers stay as they are.
    pub fn redact_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.redact_in_place(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.redact_json(item)),
            Value::Object(fields) => {
                for (name, field) in fields {
                    match field {
                        Value::String(text) => *text = self.redact_variable(name, text),
                        _ => self.redact_json(field),
                    }
                }
            }
            _ => {}
        }
    }
}
