//! Parsing and encoding of PostgreSQL's messages. Each starts with a letter that gives its type, as listed under
//! "Message Formats" in PostgreSQL's manual.

use crate::codecs::codec::{FrameParseError, MAX_BUFFERED_BYTES, ensure_parsable};
use std::ops::Range;

/// The size of a message's header: one byte for its type and four for its length.
pub const HEADER_LEN: usize = 5;
/// The name of the prepared statement and of the portal in which the proxy runs its own SQL.
const PROXY_STATEMENT_NAME: &[u8] = b"faultload\0";

pub fn read_u32(bytes: &[u8], at: usize) -> Result<u32, FrameParseError> {
    Ok(u32::from_be_bytes(*bytes.get(at..).and_then(<[u8]>::first_chunk).ok_or(FrameParseError::Incomplete)?))
}

/// Returns the complete message at the start of `input`, whose type must be one of `kinds`.
pub fn first_message<'a>(input: &'a [u8], kinds: &[u8]) -> Result<&'a [u8], FrameParseError> {
    ensure_parsable(kinds.contains(input.first().ok_or(FrameParseError::Incomplete)?))?;
    let length = read_u32(input, 1)? as usize;
    ensure_parsable((4..MAX_BUFFERED_BYTES).contains(&length))?;
    input.get(..1 + length).ok_or(FrameParseError::Incomplete)
}

const CLIENT_MESSAGE_KINDS: &[u8] = b"PBDCESHQFXpdcf";
pub const SERVER_MESSAGE_KINDS: &[u8] = b"RKSZTDCIEN123tnsAGHWdcVv";

/// Splits the bytes of a request into its messages.
pub fn client_messages(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let first = first_message(bytes, CLIENT_MESSAGE_KINDS).ok()?;
        bytes = &bytes[first.len()..];
        Some(first)
    })
}

pub fn encode(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&[kind][..], &(4 + body.len() as u32).to_be_bytes(), &body].concat()
}

/// Returns the first two NUL-terminated strings in a message's body.
pub fn leading_strings(message: &[u8]) -> [&[u8]; 2] {
    let mut all = message[HEADER_LEN..].split(|&byte| byte == 0);
    [(); 2].map(|()| all.next().unwrap_or_default())
}

/// Encodes messages that run a statement by the extended protocol. A simple `Query` would destroy the client's unnamed
/// prepared statement.
pub fn encode_extended_query(text: &str) -> Vec<u8> {
    [
        encode(b'C', &[b"P", PROXY_STATEMENT_NAME]),
        encode(b'C', &[b"S", PROXY_STATEMENT_NAME]),
        encode(b'P', &[PROXY_STATEMENT_NAME, text.as_bytes(), &[0; 3]]),
        encode(b'B', &[PROXY_STATEMENT_NAME, PROXY_STATEMENT_NAME, &[0; 6]]),
        encode(b'E', &[PROXY_STATEMENT_NAME, &[0; 4]]),
    ]
    .concat()
}

/// Finds the last non-empty value in a data row or parameter list whose 16-bit count is at offset `at`.
pub fn last_value(message: &[u8], at: usize) -> Option<Range<usize>> {
    let count = u16::from_be_bytes(*message.get(at..)?.first_chunk()?);
    let mut at = at + 2;
    let mut last = None;
    for _ in 0..count {
        let length = (read_u32(message, at).ok()? as i32).max(0) as usize;
        at += 4 + length;
        if length > 0 {
            last = Some(at - length..at);
        }
    }
    last.filter(|value| value.end <= message.len())
}

/// Finds the last non-empty parameter in a `Bind` message.
pub fn last_parameter(bind: &[u8]) -> Option<Range<usize>> {
    let at = HEADER_LEN + leading_strings(bind).iter().map(|name| name.len() + 1).sum::<usize>();
    let formats = u16::from_be_bytes(*bind.get(at..)?.first_chunk()?);
    last_value(bind, at + 2 + 2 * usize::from(formats))
}

/// Returns the length of the request at the start of `input`. The server sends nothing before a `Sync` or a `Flush`, so
/// waiting for the whole request delays no reply.
pub fn request_length(input: &[u8]) -> Result<usize, FrameParseError> {
    let mut at = 0;
    loop {
        let next = first_message(&input[at..], CLIENT_MESSAGE_KINDS)?;
        match next[0] {
            b'P' | b'B' | b'D' | b'C' => at += next.len(),
            b'E' if input.get(at + next.len()).ok_or(FrameParseError::Incomplete)? == &b'S' => at += next.len(),
            b'E' | b'S' | b'H' => return Ok(at + next.len()),
            _ => return Ok(if at == 0 { next.len() } else { at }),
        }
    }
}
