//! Undoes the escapes of URLs, JSON, TOML, Rust and shells, and remembers where each byte came from.

use std::ops::Range;

/// A text with one level of escapes undone.
pub(crate) struct UnescapedText {
    pub bytes: Vec<u8>,
    /// For each byte, the offset in the original text of the escape or byte that it came from, and then that text's length.
    origins: Vec<usize>,
}

/// A way of writing bytes that a text cannot hold as they are.
#[derive(Clone, Copy)]
pub(crate) enum EscapeSyntax {
    /// `%40`, as in a URL.
    Percent,
    /// `%40`, and `+` for a blank, as in a query string.
    Form,
    /// `\"`, `\n`, `\x40`, `\u0040` and `\u{40}`, and a shell's `'\''`.
    Backslash,
}

fn parse_hex(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0u32, |value, &digit| value.checked_mul(16)?.checked_add(char::from(digit).to_digit(16)?))
}

/// Reads the character of the `\u` escape at the start of a text, and returns it with the escape's length.
fn read_unicode_escape(text: &[u8]) -> Option<(char, usize)> {
    if text.get(2) == Some(&b'{') {
        let end = text.iter().take(10).position(|&byte| byte == b'}')?;
        return Some((char::from_u32(parse_hex(&text[3..end])?)?, end + 1));
    }
    let unit_at = |at: usize| Some(parse_hex(text.get(at..at + 6)?.strip_prefix(b"\\u")?)? as u16);
    let letter = char::decode_utf16([Some(unit_at(0)?), unit_at(6)].into_iter().flatten()).next()?.ok()?;
    Some((letter, 6 * letter.len_utf16()))
}

impl EscapeSyntax {
    pub const ALL: [Self; 3] = [Self::Percent, Self::Form, Self::Backslash];

    fn may_occur_in(self, text: &[u8]) -> bool {
        text.contains(&match self {
            Self::Percent => b'%',
            Self::Form => b'+',
            Self::Backslash => b'\\',
        })
    }

    /// Appends what the escape at the start of a text stands for, and returns the escape's length.
    fn read_escape(self, text: &[u8], output: &mut Vec<u8>) -> Option<usize> {
        let (byte, length) = match (self, text) {
            (Self::Percent | Self::Form, [b'%', ..]) => (parse_hex(text.get(1..3)?)? as u8, 3),
            (Self::Form, [b'+', ..]) => (b' ', 1),
            (Self::Backslash, [b'\'', b'\\', b'\'', b'\'', ..]) => (b'\'', 4),
            (Self::Backslash, [b'\\', b'u', ..]) => {
                let (letter, length) = read_unicode_escape(text)?;
                output.extend(letter.encode_utf8(&mut [0; 4]).bytes());
                return Some(length);
            }
            (Self::Backslash, [b'\\', b'x', ..]) => (parse_hex(text.get(2..4)?)? as u8, 4),
            (Self::Backslash, [b'\\', b'n', ..]) => (b'\n', 2),
            (Self::Backslash, [b'\\', b'r', ..]) => (b'\r', 2),
            (Self::Backslash, [b'\\', b't', ..]) => (b'\t', 2),
            (Self::Backslash, [b'\\', b'0', ..]) => (0, 2),
            (Self::Backslash, [b'\\', byte, ..]) if !byte.is_ascii_alphanumeric() => (*byte, 2),
            _ => return None,
        };
        output.push(byte);
        Some(length)
    }

    /// Undoes the escapes in a text, or returns `None` if it has none.
    pub fn unescape(self, text: &[u8]) -> Option<UnescapedText> {
        if !self.may_occur_in(text) {
            return None;
        }
        let (mut bytes, mut origins) = (Vec::with_capacity(text.len()), Vec::with_capacity(text.len() + 1));
        let mut at = 0;
        while at < text.len() {
            let length = self.read_escape(&text[at..], &mut bytes).unwrap_or_else(|| {
                bytes.push(text[at]);
                1
            });
            origins.resize(bytes.len(), at);
            at += length;
        }
        origins.push(text.len());
        (bytes != text).then_some(UnescapedText { bytes, origins })
    }
}

impl UnescapedText {
    /// The part of the original text that a range of the unescaped bytes came from.
    pub fn original_range(&self, range: Range<usize>) -> Range<usize> {
        self.origins[range.start]..self.origins[range.end]
    }
}
