//! The little that the codecs of databases have to understand of SQL: where its comments are, and its first words.

use crate::protocol::RuleMatchFields;
use bytes::Bytes;
use std::ops::Range;

/// The flavour of SQL, which decides how comments and strings are written.
#[derive(Clone, Copy, PartialEq)]
pub enum SqlSyntax {
    Postgres,
    Mysql,
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

fn word_length(text: &[u8]) -> usize {
    text.iter().take_while(|&&byte| is_word_byte(byte)).count()
}

/// Returns the length of the quoted text at the start of `text`. A doubled quote is read as the start of a second one.
fn quoted_length(text: &[u8], has_escapes: bool) -> usize {
    let mut at = 1;
    while at < text.len() && text[at] != text[0] {
        at += if has_escapes && text[at] == b'\\' { 2 } else { 1 };
    }
    text.len().min(at + 1)
}

/// Returns the length of the string at the start of `text` if it is quoted as in `$tag$…$tag$`.
fn dollar_quoted_length(text: &[u8]) -> Option<usize> {
    let name = text[1..].iter().take_while(|&&byte| byte != b'$' && is_word_byte(byte)).count();
    let tag = text.get(..name + 2).filter(|tag| tag.ends_with(b"$") && !tag[1].is_ascii_digit())?;
    let body = text[tag.len()..].windows(tag.len()).position(|window| window == tag);
    Some(body.map_or(text.len(), |body| body + 2 * tag.len()))
}

/// Returns the length of the comment in `/*` and `*/` at the start of `text`.
fn block_comment_length(text: &[u8], can_nest: bool) -> usize {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 && at < text.len() {
        (at, depth) = match text[at..] {
            [b'*', b'/', ..] => (at + 2, depth - 1),
            [b'/', b'*', ..] if can_nest => (at + 2, depth + 1),
            _ => (at + 1, depth),
        };
    }
    at
}

impl SqlSyntax {
    /// Returns the length of the comment or the white space at the start of `text`, if there is any.
    fn blank_length(self, text: &[u8]) -> Option<usize> {
        let line = || text.iter().take_while(|&&byte| byte != b'\n').count();
        match (self, text) {
            (_, [first, ..]) if first.is_ascii_whitespace() => Some(1),
            (Self::Postgres, [b'-', b'-', ..]) => Some(line()),
            (Self::Mysql, [b'#', ..] | [b'-', b'-'] | [b'-', b'-', ..=b' ', ..]) => Some(line()),
            // The server executes what such a comment holds.
            (Self::Mysql, [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..]) => None,
            (_, [b'/', b'*', ..]) => Some(block_comment_length(text, self == Self::Postgres)),
            _ => None,
        }
    }

    /// Returns the length of the token at the start of `text`, which is not empty.
    fn token_length(self, text: &[u8]) -> usize {
        match (self, text) {
            (Self::Postgres, [b'e' | b'E', b'\'', ..]) => 1 + quoted_length(&text[1..], true),
            (Self::Postgres, [b'\'' | b'"', ..]) => quoted_length(text, false),
            (Self::Postgres, [b'$', ..]) => dollar_quoted_length(text).unwrap_or(1),
            (Self::Mysql, [quote @ (b'\'' | b'"' | b'`'), ..]) => quoted_length(text, *quote != b'`'),
            _ => word_length(text).max(1),
        }
    }

    /// Yields the place of each word, string and punctuation mark.
    fn token_ranges(self, text: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let mut at = 0;
        std::iter::from_fn(move || {
            while let Some(length) = self.blank_length(&text[at..]) {
                at += length;
            }
            let start = Some(at).filter(|&at| at < text.len())?;
            at += self.token_length(&text[at..]);
            Some(start..at)
        })
    }

    /// Yields the words, strings and punctuation marks of a text, without its comments.
    pub fn tokens(self, text: &[u8]) -> impl Iterator<Item = &[u8]> {
        self.token_ranges(text).map(|range| &text[range])
    }

    /// Returns the two forms of a statement that rules match: as it was sent, and without the comments around it. Neither
    /// has a final semicolon.
    pub fn match_fields(self, text: &[u8]) -> RuleMatchFields {
        let text = text.trim_ascii();
        let whole = Bytes::copy_from_slice(text.strip_suffix(b";").unwrap_or(text));
        let tokens = self.token_ranges(&whole).filter(|range| whole[range.clone()] != *b";");
        let bare = whole.slice(tokens.reduce(|first, last| first.start..last.end).unwrap_or_default());
        [whole, bare]
    }

    /// Returns whether a statement ends the current transaction even when it fails, as `COMMIT` does.
    pub fn ends_transaction(self, statement: &[u8]) -> bool {
        let words: Vec<_> = self.tokens(statement).take(3).map(<[u8]>::to_ascii_lowercase).collect();
        let words: Vec<_> = words.iter().map(Vec::as_slice).collect();
        !matches!(words[..], [b"rollback", b"to", ..] | [b"rollback", _, b"to"])
            && matches!(words[..], [b"commit" | b"end" | b"rollback" | b"abort", ..] | [b"prepare", b"transaction", ..])
    }

    /// Returns whether the words of a phrase, such as `from stdin`, follow each other anywhere in a text.
    pub fn contains_phrase(self, text: &[u8], phrase: [&str; 2]) -> bool {
        let mut pairs = self.tokens(text).zip(self.tokens(text).skip(1));
        pairs.any(|(first, second)| {
            first.eq_ignore_ascii_case(phrase[0].as_bytes()) && second.eq_ignore_ascii_case(phrase[1].as_bytes())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::SqlSyntax::*;

    #[test]
    fn only_the_comments_around_a_statement_are_left_out() {
        for (syntax, text, bare) in [
            (Postgres, "/* a /* b */ c */ -- d\n COMMIT; /* e */", "COMMIT"),
            (Postgres, "; SELECT /* a */ '--\\' -- b", "SELECT /* a */ '--\\'"),
            (Postgres, "SELECT E'\\' -- a', $1, $t$ -- $$ $t$ -- b", "SELECT E'\\' -- a', $1, $t$ -- $$ $t$"),
            (Postgres, "/* never closed", ""),
            (Mysql, "# a\n/* b /* c */ SELECT 1--1, '\\' # d', `#` -- e", "SELECT 1--1, '\\' # d', `#`"),
            (Mysql, "/*!40101 SET a = 1 */;", "/*!40101 SET a = 1 */"),
        ] {
            assert_eq!(syntax.match_fields(text.as_bytes())[1], bare);
        }
    }

    #[test]
    fn the_end_of_a_transaction_is_told_from_a_rollback_to_a_savepoint() {
        for text in ["commit;begin", "END/**/WORK", "PREPARE /* a */ TRANSACTION 'b'", "ROLLBACK -- to\n"] {
            assert!(Postgres.ends_transaction(text.as_bytes()), "{text}");
        }
        for text in ["ROLLBACK /* a */ WORK TO b", "rollback to a", "SELECT 'commit'", "committed", "PREPARE a AS"] {
            assert!(!Postgres.ends_transaction(text.as_bytes()), "{text}");
        }
    }
}
