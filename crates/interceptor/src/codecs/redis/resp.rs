//! Parsing and encoding of Redis's serialization protocol, RESP.

use crate::codecs::codec::{FrameParseError, ensure_parsable};
use crate::message::{ProtocolFrame, RequestReplyExchange};
use std::rc::Rc;

const MAX_LINE_BYTES: usize = 64 << 10;
/// Rules match against at most this many bytes of a command's name or key.
const MAX_MATCHED_WORD_BYTES: usize = 1024;

/// The parser's position within one Redis (RESP) message.
#[derive(Clone)]
pub struct RespParseState {
    pub exchange: Option<Rc<RequestReplyExchange>>,
    /// Whether the payload is the last value, as in a command or a published message. Otherwise it is the first.
    is_payload_last: bool,
    values_left: usize,
    /// The bytes that remain of the current bulk string, including its CRLF.
    bytes_left: usize,
}

/// Returns the first line without its line ending, and its length with the line ending.
pub fn read_line(input: &[u8]) -> Result<(&[u8], usize), FrameParseError> {
    match input.iter().take(MAX_LINE_BYTES).position(|&byte| byte == b'\n') {
        Some(end) => Ok((input[..end].strip_suffix(b"\r").unwrap_or(&input[..end]), end + 1)),
        None => ensure_parsable(input.len() < MAX_LINE_BYTES).and(Err(FrameParseError::Incomplete)),
    }
}

/// Parses the length of a string or an array. A negative length stands for null, and gives `None`.
pub fn parse_length(digits: &[u8]) -> Result<Option<usize>, FrameParseError> {
    let number: i32 =
        str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).ok_or(FrameParseError::Unparsable)?;
    Ok(number.try_into().ok())
}

/// Returns the first strings of a RESP array, which in a command are its name and its key.
pub fn first_words<const N: usize>(input: &[u8]) -> Result<[&[u8]; N], FrameParseError> {
    let (header, mut at) = read_line(input)?;
    let mut words = [&[][..]; N];
    for word in words.iter_mut().take(parse_length(&header[1..])?.unwrap_or(0)) {
        let ([b'$', digits @ ..], used) = read_line(input.get(at..).ok_or(FrameParseError::Incomplete)?)? else {
            break;
        };
        let Some(length) = parse_length(digits)? else { break };
        *word = input[at + used..].get(..length.min(MAX_MATCHED_WORD_BYTES)).ok_or(FrameParseError::Incomplete)?;
        at += used + length + 2;
        if length > MAX_MATCHED_WORD_BYTES {
            break;
        }
    }
    Ok(words)
}

pub fn is_one_of(word: &[u8], names: &str) -> bool {
    names.split(' ').any(|name| word.eq_ignore_ascii_case(name.as_bytes()))
}

pub fn encode_command(command: &str) -> Vec<u8> {
    let words: Vec<_> = command.split_whitespace().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    format!("*{}\r\n{}", words.len(), words.concat()).into()
}

impl RespParseState {
    /// Returns the state at the start of a message.
    pub fn new(exchange: Option<Rc<RequestReplyExchange>>, is_payload_last: bool) -> Self {
        Self { exchange, is_payload_last, values_left: 1, bytes_left: 0 }
    }

    /// Reads as much of the message as there is.
    pub fn advance(&mut self, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        let mut frame = ProtocolFrame::default();
        while frame.length < input.len() && self.values_left + self.bytes_left > 0 {
            let at = frame.length;
            let rest = &input[at..];
            let (used, payload) = match self.read_token(rest) {
                Ok(step) => step,
                Err(stop) if at == 0 => return Err(stop),
                Err(_) => break,
            };
            if frame.payload.is_empty() && (!self.is_payload_last || self.values_left == 0) {
                frame.payload = at + payload.start..at + payload.end;
            }
            frame.length += used;
        }
        frame.is_last = self.values_left + self.bytes_left == 0;
        Ok(frame)
    }

    /// Consumes one line, or a piece of a bulk string. Returns the number of bytes used, and the range that may be
    /// corrupted.
    pub fn read_token(&mut self, input: &[u8]) -> Result<(usize, std::ops::Range<usize>), FrameParseError> {
        if self.bytes_left > 0 {
            let used = self.bytes_left.min(input.len());
            let payload = 0..self.bytes_left.saturating_sub(2);
            self.bytes_left -= used;
            return Ok((used, payload));
        }
        ensure_parsable(b"+-:$*_#,(!=%~>|".contains(&input[0]))?;
        let (text, used) = read_line(input)?;
        let rest = &text[1..];
        let mut payload = 0..0;
        match text[0] {
            b'$' | b'!' | b'=' => self.bytes_left = parse_length(rest)?.map_or(0, |length| length + 2),
            b'*' | b'~' | b'>' => self.values_left += parse_length(rest)?.unwrap_or(0),
            b'%' => self.values_left += 2 * parse_length(rest)?.unwrap_or(0),
            // A map of attributes is followed by the value that it describes.
            b'|' => self.values_left += 2 * parse_length(rest)?.unwrap_or(0) + 1,
            b'+' => payload = 1..text.len(),
            b':' if !rest.is_empty() => payload = text.len() - 1..text.len(),
            _ => {}
        }
        self.values_left -= 1;
        Ok((used, payload))
    }
}
