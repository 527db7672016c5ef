//! Splits SQL into tokens. Any text can be split, and it is left to SQLite to report syntax errors.

use std::ops::Range;

const TWO_CHARACTER_SYMBOLS: [&str; 9] = ["<=", ">=", "<>", "!=", "==", "||", "<<", ">>", "->"];

/// The lexical class of a token of SQL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SqlTokenKind {
    /// A keyword, or a name without quotes.
    Word,
    QuotedName,
    Text,
    Number,
    Symbol,
}

/// One token of an SQL statement.
#[derive(Clone, Debug)]
pub struct SqlToken<'a> {
    pub kind: SqlTokenKind,
    /// The token as it was written, with any quotes.
    pub source: &'a str,
    /// The token's byte offsets in the statement.
    pub range: Range<usize>,
}

impl SqlToken<'_> {
    /// Whether the token is one of these keywords or symbols, in any case.
    pub fn is_any_of(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.source.eq_ignore_ascii_case(word))
    }

    /// Returns the token without its enclosing quotes.
    pub fn unquoted(&self) -> &str {
        match self.kind {
            SqlTokenKind::Text | SqlTokenKind::QuotedName => {
                self.source.get(1..self.source.len() - 1).unwrap_or_default()
            }
            _ => self.source,
        }
    }

    /// Returns the token in lower case if it can be the name of a column.
    pub fn name(&self) -> Option<String> {
        matches!(self.kind, SqlTokenKind::Word | SqlTokenKind::QuotedName).then(|| self.unquoted().to_lowercase())
    }
}

/// Returns the tokens of a statement, without its white space and comments.
pub fn tokenize(sql: &str) -> Vec<SqlToken<'_>> {
    let mut tokens = Vec::new();
    let mut start = 0;
    while let Some(first) = sql[start..].chars().next() {
        let (kind, length) = scan(&sql[start..], first);
        let range = start..start + length;
        tokens.extend(kind.map(|kind| SqlToken { kind, source: &sql[range.clone()], range }));
        start += length;
    }
    tokens
}

/// Returns the kind and the length of the token at the start of `rest`. White space and comments have no kind.
fn scan(rest: &str, first: char) -> (Option<SqlTokenKind>, usize) {
    let length_through =
        |skipped: usize, end: &str| rest[skipped..].find(end).map_or(rest.len(), |at| skipped + at + end.len());
    match first {
        _ if first.is_ascii_whitespace() => (None, 1),
        '-' if rest.starts_with("--") => (None, length_through(2, "\n")),
        '/' if rest.starts_with("/*") => (None, length_through(2, "*/")),
        '[' => (Some(SqlTokenKind::QuotedName), length_through(1, "]")),
        '\'' | '"' | '`' => {
            let quote = &rest[..1];
            let mut length = length_through(1, quote);
            // A doubled quote stands for the quote itself.
            while rest[length..].starts_with(quote) {
                length = length_through(length + 1, quote);
            }
            (Some(if first == '\'' { SqlTokenKind::Text } else { SqlTokenKind::QuotedName }), length)
        }
        _ if rest.strip_prefix('.').unwrap_or(rest).starts_with(|next: char| next.is_ascii_digit()) => {
            (Some(SqlTokenKind::Number), number_length(rest))
        }
        _ if is_word_character(first) => {
            (Some(SqlTokenKind::Word), rest.find(|next| !is_word_character(next)).unwrap_or(rest.len()))
        }
        _ => {
            let is_long = TWO_CHARACTER_SYMBOLS.iter().any(|symbol| rest.starts_with(symbol));
            (Some(SqlTokenKind::Symbol), if is_long { 2 } else { 1 })
        }
    }
}

fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_' || !character.is_ascii()
}

fn number_length(rest: &str) -> usize {
    let bytes = rest.as_bytes();
    let continues_number = |index: &usize| match bytes[*index] {
        b'+' | b'-' => bytes[index - 1].eq_ignore_ascii_case(&b'e'),
        byte => byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_'),
    };
    1 + (1..bytes.len()).take_while(continues_number).count()
}
