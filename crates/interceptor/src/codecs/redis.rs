//! The codec for Redis's RESP2 and RESP3. Values of any size are forwarded in pieces as they arrive.

use super::codec::{
    CodecOutputBuffers, DEFAULT_ERROR_TEXT, FrameParseError, InjectedErrorReply, MAX_PENDING_REQUESTS, ProtocolCodec,
    ensure_parsable,
};
use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::message::{ProtocolFrame, RequestReplyExchange};
use crate::protocol::{RuleMatchFields, new_match_fields};
use std::collections::VecDeque;
use std::rc::Rc;

const MAX_LINE_BYTES: usize = 64 << 10;
/// Rules match against at most this many bytes of a command's name or key.
const MAX_MATCHED_WORD_BYTES: usize = 1024;
/// The unknown command that replaces a request which is to fail. The server rejects it, which aborts an open
/// transaction as a real error would.
const FAILING_PLACEHOLDER: &str = "FAULTLOAD";

// The values of an exchange's `codec_flags`.
const SUBSCRIBES: u32 = 1;
/// Marks a command, such as `MONITOR`, after which replies can no longer be paired with commands.
const ENDS_PAIRING: u32 = 2;

/// The parser's position within one Redis (RESP) message.
#[derive(Clone, Default)]
struct RespParseState {
    exchange: Option<Rc<RequestReplyExchange>>,
    values_left: usize,
    /// The bytes that remain of the current bulk string, including its CRLF.
    bytes_left: usize,
}

/// The codec for Redis, which pairs replies with commands by their order.
#[derive(Default)]
pub struct RedisCodec {
    partial_messages: PerDirection<Option<RespParseState>>,
    pending: VecDeque<Rc<RequestReplyExchange>>,
    has_subscribed: bool,
    /// Whether a command with [`ENDS_PAIRING`] has been sent.
    is_unpaired: bool,
    is_in_transaction: bool,
}

/// Returns the first line without its line ending, and its length with the line ending.
fn read_line(input: &[u8]) -> Result<(&[u8], usize), FrameParseError> {
    match input.iter().take(MAX_LINE_BYTES).position(|&byte| byte == b'\n') {
        Some(end) => Ok((input[..end].strip_suffix(b"\r").unwrap_or(&input[..end]), end + 1)),
        None => ensure_parsable(input.len() < MAX_LINE_BYTES).and(Err(FrameParseError::Incomplete)),
    }
}

/// Parses the length of a string or an array. A negative length stands for null, and gives `None`.
fn parse_length(digits: &[u8]) -> Result<Option<usize>, FrameParseError> {
    let number: i32 =
        str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).ok_or(FrameParseError::Unparsable)?;
    Ok(number.try_into().ok())
}

/// Returns the first two strings of a RESP array, which in a command are its name and its key.
fn first_words(input: &[u8]) -> Result<RuleMatchFields, FrameParseError> {
    let (header, mut at) = read_line(input)?;
    let mut words = [&[][..]; 2];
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
    Ok(new_match_fields(words[0], words[1]))
}

fn is_one_of(word: &[u8], names: &str) -> bool {
    names.split(' ').any(|name| word.eq_ignore_ascii_case(name.as_bytes()))
}

fn is_subscription_command(word: &[u8]) -> bool {
    word.len() >= 9 && is_one_of(word, "subscribe psubscribe ssubscribe unsubscribe punsubscribe sunsubscribe")
}

/// Returns whether a client considers its transaction over after any reply to this command.
fn ends_transaction(name: &[u8]) -> bool {
    is_one_of(name, "exec discard")
}

fn encode_command(command: &str) -> Vec<u8> {
    let words: Vec<_> = command.split_whitespace().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    format!("*{}\r\n{}", words.len(), words.concat()).into()
}

impl RespParseState {
    /// Reads as much of the message as there is. In a command, only the last argument is payload.
    fn advance(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        let mut frame = ProtocolFrame::default();
        while frame.length < input.len() && self.values_left + self.bytes_left > 0 {
            let at = frame.length;
            let rest = &input[at..];
            let (used, payload) = match self.read_token(rest) {
                Ok(step) => step,
                Err(stop) if at == 0 => return Err(stop),
                Err(_) => break,
            };
            if frame.payload.is_empty() && (direction == ProxyStreamDirection::Out || self.values_left == 0) {
                frame.payload = at + payload.start..at + payload.end;
            }
            frame.length += used;
        }
        frame.is_last = self.values_left + self.bytes_left == 0;
        Ok(frame)
    }

    /// Consumes one line, or a piece of a bulk string. Returns the number of bytes used, and the range that may be
    /// corrupted.
    fn read_token(&mut self, input: &[u8]) -> Result<(usize, std::ops::Range<usize>), FrameParseError> {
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

impl RedisCodec {
    fn exchange_for_command(&mut self, match_fields: RuleMatchFields) -> Rc<RequestReplyExchange> {
        let codec_flags = match &match_fields {
            [name, _] if is_subscription_command(name) => SUBSCRIBES,
            [name, _] if is_one_of(name, "monitor sync psync") => ENDS_PAIRING,
            [name, second] if is_one_of(name, "client") && is_one_of(second, "reply") => ENDS_PAIRING,
            _ => 0,
        };
        let is_batched = self.is_in_transaction || match_fields[0].eq_ignore_ascii_case(b"multi");
        self.is_in_transaction =
            is_batched && !ends_transaction(&match_fields[0]) && !is_one_of(&match_fields[0], "reset");
        Rc::new(RequestReplyExchange { match_fields, codec_flags, is_batched, ..Default::default() })
    }

    /// Reads an inline command, which is a plain line of words such as one types into telnet.
    fn read_inline(&mut self, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        ensure_parsable(input.iter().take_while(|&&byte| byte != b'\n').all(|&byte| byte >= b'\t'))?;
        ensure_parsable(input[0].is_ascii_alphabetic() || input[0].is_ascii_whitespace())?;
        let (text, length) = read_line(input)?;
        let mut words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let Some(name) = words.next() else { return Ok(ProtocolFrame::control(length)) };
        let frame = ProtocolFrame::whole_message(
            length,
            self.exchange_for_command(new_match_fields(name, words.next().unwrap_or_default())),
        );
        let last = text.iter().rposition(u8::is_ascii_whitespace).map_or(text.len(), |space| space + 1);
        Ok(ProtocolFrame { payload: last..text.len(), ..frame })
    }

    /// Finds the exchange of the reply that starts at `input`. A published message is an exchange of its own, with its
    /// channel as the key.
    fn exchange_for_reply(&mut self, input: &[u8]) -> Result<Option<Rc<RequestReplyExchange>>, FrameParseError> {
        RespParseState { values_left: 1, ..Default::default() }.read_token(input)?;
        if input[0] == b'>' || (input[0] == b'*' && self.has_subscribed) {
            let words = first_words(input)?;
            if is_subscription_command(&words[0]) {
                return Ok(self.pending.pop_front_if(|exchange| exchange.codec_flags == SUBSCRIBES));
            } else if input[0] == b'>' || is_one_of(&words[0], "message pmessage smessage") {
                return Ok(Some(RequestReplyExchange::new(words, 0)));
            }
        }
        ensure_parsable(self.pending.front().is_none_or(|exchange| exchange.codec_flags != ENDS_PAIRING))?;
        Ok(self.pending.pop_front())
    }

    fn expect_reply(&mut self, exchange: Rc<RequestReplyExchange>) {
        self.has_subscribed |= exchange.codec_flags == SUBSCRIBES;
        self.is_unpaired |= exchange.codec_flags == ENDS_PAIRING;
        self.pending.push_back(exchange);
    }
}

impl ProtocolCodec for RedisCodec {
    fn read(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        let is_first = self.partial_messages[direction].is_none();
        let mut progress = match self.partial_messages[direction].clone() {
            Some(progress) => progress,
            None if direction == ProxyStreamDirection::In => {
                ensure_parsable(!self.is_unpaired && self.pending.len() < MAX_PENDING_REQUESTS)?;
                if input[0] != b'*' {
                    return self.read_inline(input);
                }
                let is_empty = parse_length(&read_line(input)?.0[1..])?.unwrap_or(0) == 0;
                let exchange = Some(self.exchange_for_command(first_words(input)?)).filter(|_| !is_empty);
                RespParseState { exchange, values_left: 1, bytes_left: 0 }
            }
            None => RespParseState { exchange: self.exchange_for_reply(input)?, values_left: 1, bytes_left: 0 },
        };
        let frame =
            ProtocolFrame { is_first, exchange: progress.exchange.clone(), ..progress.advance(direction, input)? };
        self.partial_messages[direction] = Some(progress).filter(|_| !frame.is_last);
        Ok(frame)
    }

    fn write(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        output[direction].extend(bytes);
        if let Some(exchange) =
            frame.exchange.as_ref().filter(|_| direction == ProxyStreamDirection::In && frame.is_first)
        {
            self.expect_reply(exchange.clone());
        }
    }

    fn inject_error(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        _: &[u8],
        failure: InjectedErrorReply,
        output: &mut CodecOutputBuffers,
    ) {
        let Some(exchange) = frame.exchange.as_ref().filter(|_| frame.is_first) else { return };
        if direction == ProxyStreamDirection::Out {
            return output[direction]
                .extend(format!("-{} {}\r\n", failure.code.unwrap_or("ERR"), failure.text()).bytes());
        }
        let replacement = if ends_transaction(&exchange.match_fields[0]) { "DISCARD" } else { FAILING_PLACEHOLDER };
        output[direction].extend(encode_command(replacement));
        self.pending.push_back(exchange.clone());
    }

    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        _: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::Out {
            return output[direction].extend(format!("+{}\r\n", text.unwrap_or(DEFAULT_ERROR_TEXT)).bytes());
        }
        output[direction].extend(encode_command(text.unwrap_or("ECHO faultload")));
        self.expect_reply(RequestReplyExchange::synthetic());
    }
}
