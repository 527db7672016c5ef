//! The codec for HTTP/1.0 and 1.1. A message's head is one frame, and its body is forwarded in pieces as they arrive.

use super::codec::{
    CodecOutputBuffers, DEFAULT_ERROR_TEXT, FrameParseError, InjectedErrorReply, MAX_BUFFERED_BYTES,
    MAX_PENDING_REQUESTS, ProtocolCodec, ensure_parsable,
};
use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::message::{ProtocolFrame, RequestReplyExchange};
use crate::protocol::new_match_fields;
use crate::status_codes::parse_http_status;
use httparse::{EMPTY_HEADER, Header, Request, Response, Status};
use std::collections::VecDeque;
use std::rc::Rc;

pub const BOGUS_PATH: &str = "/faultload-bogus";
pub const UNAVAILABLE: u16 = 503;
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 256;

// The bits of an exchange's `codec_flags`.
const IS_HEAD: u32 = 1;
const IS_CONNECT: u32 = 2;
const CLOSES_CONNECTION: u32 = 4;
const AWAITS_CONTINUE: u32 = 8;
const ASKS_FOR_UPGRADE: u32 = 16;

/// The part of an HTTP/1 body that the parser expects next.
#[derive(Clone, Copy, PartialEq)]
enum HttpBodyParseState {
    /// This many bytes of a body with a `Content-Length`.
    Bytes(usize),
    ChunkSize,
    /// This many bytes of the current chunk.
    Chunk(usize),
    ChunkEnd,
    Trailers,
    UntilClose,
    Done,
}

/// The codec for HTTP/1.0 and 1.1, which pairs replies with requests by their order.
#[derive(Default)]
pub struct Http1Codec {
    partial_messages: PerDirection<Option<(Rc<RequestReplyExchange>, HttpBodyParseState)>>,
    /// The requests that were sent to the server and that it has not begun to answer.
    pending: VecDeque<Rc<RequestReplyExchange>>,
    /// Whether an upgrade or a `CONNECT` has succeeded, after which the bytes are not HTTP.
    is_tunnel: bool,
    requests_written: u64,
    replies_ended: u64,
    /// Replies that the proxy made up, each with the number of the server's replies that must be sent before it.
    local_replies: VecDeque<(u64, Vec<u8>)>,
    /// Whether the connection must close once `local_replies` have been sent.
    is_closing: bool,
    /// The error that is sent once the reply that it replaces has ended.
    held_error: Option<HeldHttpError>,
}

/// An injected error in the two forms that it may take.
struct HeldHttpError {
    keeping_connection: Vec<u8>,
    closing_connection: Vec<u8>,
}

/// Yields the comma-separated values of all headers with this name.
fn header_values<'a>(headers: &'a [Header], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let named = headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
    named.flat_map(|header| header.value.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

fn has_header_value(headers: &[Header], name: &str, value: &str) -> bool {
    header_values(headers, name).any(|given| given.eq_ignore_ascii_case(value.as_bytes()))
}

/// Returns how the body is delimited, or `None` if the headers do not say.
fn body_framing(headers: &[Header]) -> Result<Option<HttpBodyParseState>, FrameParseError> {
    if let Some(coding) = header_values(headers, "transfer-encoding").last() {
        return Ok(Some(if coding.eq_ignore_ascii_case(b"chunked") {
            HttpBodyParseState::ChunkSize
        } else {
            HttpBodyParseState::UntilClose
        }));
    }
    let Some(length) = header_values(headers, "content-length").next() else { return Ok(None) };
    ensure_parsable(header_values(headers, "content-length").all(|other| other == length))?;
    let length =
        str::from_utf8(length).ok().and_then(|digits| digits.parse().ok()).ok_or(FrameParseError::Unparsable)?;
    Ok(Some(if length == 0 { HttpBodyParseState::Done } else { HttpBodyParseState::Bytes(length) }))
}

fn require_complete<T, E>(parsed: Result<Status<T>, E>, input: &[u8]) -> Result<T, FrameParseError> {
    match parsed {
        Ok(Status::Complete(value)) => Ok(value),
        Ok(Status::Partial) if input.len() < MAX_HEAD_BYTES => Err(FrameParseError::Incomplete),
        _ => Err(FrameParseError::Unparsable),
    }
}

fn build_response(status: u16, text: &str, codec_flags: u32) -> Vec<u8> {
    let reason = hyper::StatusCode::from_u16(status).ok().and_then(|code| code.canonical_reason()).unwrap_or("Error");
    let body = if matches!(status, 204 | 304) { String::new() } else { format!("{text}\n") };
    let closing = if codec_flags & CLOSES_CONNECTION != 0 { "Connection: close\r\n" } else { "" };
    let length = body.len();
    let body = if codec_flags & IS_HEAD != 0 { "" } else { &body };
    let headers = format!("Content-Type: text/plain\r\nContent-Length: {length}\r\n{closing}");
    format!("HTTP/1.1 {status} {reason}\r\n{headers}\r\n{body}").into()
}

/// Returns whether the head of a reply shows that no other reply will follow on its connection.
fn is_last_reply(bytes: &[u8], codec_flags: u32) -> bool {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut head = Response::new(&mut headers);
    let status = head.parse(bytes).ok().and(head.code).unwrap_or_default();
    let has_body = codec_flags & IS_HEAD == 0 && !matches!(status, 204 | 304);
    let ends_with_close = matches!(body_framing(head.headers), Ok(None | Some(HttpBodyParseState::UntilClose)));
    starts_tunnel(status, codec_flags)
        || codec_flags & CLOSES_CONNECTION != 0
        || head.version == Some(0)
        || has_header_value(head.headers, "connection", "close")
        || (has_body && ends_with_close)
}

fn starts_tunnel(status: u16, codec_flags: u32) -> bool {
    status == 101 || (codec_flags & IS_CONNECT != 0 && status < 300)
}

/// Reads the next piece of a body, and returns its frame with the parser's next state.
fn read_body(body: HttpBodyParseState, input: &[u8]) -> Result<(ProtocolFrame, HttpBodyParseState), FrameParseError> {
    let data = |left: usize| ProtocolFrame { payload: 0..left, ..ProtocolFrame::control(left.min(input.len())) };
    let line = || match input.iter().position(|&byte| byte == b'\n') {
        Some(end) => Ok((ProtocolFrame::control(end + 1), matches!(input[..end], [] | [b'\r']))),
        None => require_complete(Ok::<_, ()>(Status::Partial), input),
    };
    Ok(match body {
        HttpBodyParseState::Bytes(left) if left > input.len() => {
            (data(left), HttpBodyParseState::Bytes(left - input.len()))
        }
        HttpBodyParseState::Bytes(left) => (data(left), HttpBodyParseState::Done),
        HttpBodyParseState::Chunk(left) if left > input.len() => {
            (data(left), HttpBodyParseState::Chunk(left - input.len()))
        }
        HttpBodyParseState::Chunk(left) => (data(left), HttpBodyParseState::ChunkEnd),
        HttpBodyParseState::ChunkSize => {
            let (length, size) = require_complete(httparse::parse_chunk_size(input), input)?;
            (
                ProtocolFrame::control(length),
                if size == 0 { HttpBodyParseState::Trailers } else { HttpBodyParseState::Chunk(size as usize) },
            )
        }
        HttpBodyParseState::ChunkEnd => {
            ensure_parsable(matches!(input, [b'\n', ..] | [b'\r'] | [b'\r', b'\n', ..]))?;
            (line()?.0, HttpBodyParseState::ChunkSize)
        }
        HttpBodyParseState::Trailers => {
            line().map(|(frame, is_empty)| (frame, if is_empty { HttpBodyParseState::Done } else { body }))?
        }
        HttpBodyParseState::UntilClose | HttpBodyParseState::Done => (data(input.len()), body),
    })
}

impl Http1Codec {
    fn read_request(&mut self, input: &[u8]) -> Result<(ProtocolFrame, HttpBodyParseState), FrameParseError> {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut head = Request::new(&mut headers);
        let length = require_complete(head.parse(input), input)?;
        let body = body_framing(head.headers)?.unwrap_or(HttpBodyParseState::Done);
        ensure_parsable(
            body != HttpBodyParseState::UntilClose
                && self.pending.len() + self.local_replies.len() < MAX_PENDING_REQUESTS,
        )?;
        let (method, path) = (head.method.unwrap_or_default(), head.path.unwrap_or_default());
        let codec_flags = [
            (IS_HEAD, method == "HEAD"),
            (IS_CONNECT, method == "CONNECT"),
            (CLOSES_CONNECTION, head.version == Some(0) || has_header_value(head.headers, "connection", "close")),
            // Some clients offer HTTP/2 with every request, and few servers accept that.
            (ASKS_FOR_UPGRADE, header_values(head.headers, "upgrade").any(|protocol| protocol != b"h2c")),
            (
                AWAITS_CONTINUE,
                body != HttpBodyParseState::Done && has_header_value(head.headers, "expect", "100-continue"),
            ),
        ];
        let codec_flags = codec_flags.iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).sum();
        Ok((
            ProtocolFrame::whole_message(
                length,
                RequestReplyExchange::new(new_match_fields(method.as_bytes(), path.as_bytes()), codec_flags),
            ),
            body,
        ))
    }

    fn read_response(&mut self, input: &[u8]) -> Result<(ProtocolFrame, HttpBodyParseState), FrameParseError> {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut head = Response::new(&mut headers);
        let length = require_complete(head.parse(input), input)?;
        let status = head.code.unwrap_or_default();
        let exchange = self.pending.front().ok_or(FrameParseError::Unparsable)?.clone();
        if status < 200 && status != 101 {
            let frame = ProtocolFrame {
                exchange: Some(exchange).filter(|exchange| exchange.is_synthetic),
                ..ProtocolFrame::control(length)
            };
            return Ok((frame, HttpBodyParseState::Done));
        }
        self.is_tunnel = starts_tunnel(status, exchange.codec_flags);
        let is_empty = self.is_tunnel || exchange.codec_flags & IS_HEAD != 0 || matches!(status, 204 | 304);
        let body = if is_empty {
            HttpBodyParseState::Done
        } else {
            body_framing(head.headers)?.unwrap_or(HttpBodyParseState::UntilClose)
        };
        let keeps_alive = head.version == Some(1)
            && !has_header_value(head.headers, "connection", "close")
            && body != HttpBodyParseState::UntilClose;
        // A duplicated request counts as applied once it is certain that the server reads it.
        for request in self.pending.iter().take(1 + usize::from(keeps_alive)) {
            if request.is_synthetic {
                request.plans.confirm_duplicate();
            }
        }
        self.pending.pop_front();
        Ok((ProtocolFrame::whole_message(length, exchange), body))
    }

    fn queue_local_reply(&mut self, bytes: Vec<u8>, output: &mut CodecOutputBuffers) {
        self.local_replies.push_back((self.requests_written, bytes));
        self.flush_local_replies(output);
    }

    fn flush_local_replies(&mut self, output: &mut CodecOutputBuffers) {
        while let Some((_, bytes)) = self.local_replies.pop_front_if(|(after, _)| *after <= self.replies_ended) {
            output[ProxyStreamDirection::Out].extend(bytes);
        }
    }

    fn expect_reply(&mut self, exchange: Rc<RequestReplyExchange>) {
        self.requests_written += u64::from(!exchange.is_synthetic);
        self.pending.push_back(exchange);
    }
}

impl ProtocolCodec for Http1Codec {
    fn read(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        ensure_parsable(!self.is_tunnel)?;
        let (mut frame, next) = match &self.partial_messages[direction] {
            Some((exchange, body)) => read_body(*body, input)
                .map(|(frame, next)| (ProtocolFrame { exchange: Some(exchange.clone()), ..frame }, next)),
            None if direction == ProxyStreamDirection::In => self.read_request(input),
            None => self.read_response(input),
        }?;
        frame.is_last = next == HttpBodyParseState::Done && frame.exchange.is_some();
        self.partial_messages[direction] =
            frame.exchange.clone().filter(|_| !frame.is_last).map(|exchange| (exchange, next));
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
        match &frame.exchange {
            Some(exchange) if direction == ProxyStreamDirection::In && frame.is_first => {
                self.expect_reply(exchange.clone())
            }
            _ => self.discard(direction, frame, bytes, output),
        }
    }

    fn discard(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        _: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::Out && frame.is_last && !frame.is_synthetic() {
            self.replies_ended += 1;
            self.flush_local_replies(output);
        }
    }

    fn inject_error(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        failure: InjectedErrorReply,
        output: &mut CodecOutputBuffers,
    ) {
        let codec_flags = frame.exchange.as_ref().map_or(0, |exchange| exchange.codec_flags);
        let error = |codec_flags| {
            build_response(failure.code.and_then(parse_http_status).unwrap_or(UNAVAILABLE), failure.text(), codec_flags)
        };
        match direction {
            ProxyStreamDirection::In if frame.is_last => {
                self.is_closing |= codec_flags & CLOSES_CONNECTION != 0;
                self.queue_local_reply(error(codec_flags), output)
            }
            // Without `100 Continue` the client might or might not send its body, and the start of its next request
            // could not be found.
            ProxyStreamDirection::In if frame.is_first && codec_flags & AWAITS_CONTINUE != 0 => {
                self.queue_local_reply(b"HTTP/1.1 100 Continue\r\n\r\n".into(), output)
            }
            ProxyStreamDirection::Out if frame.is_first => {
                self.held_error = Some(HeldHttpError {
                    keeping_connection: error(codec_flags),
                    closing_connection: error(codec_flags | CLOSES_CONNECTION),
                });
                if is_last_reply(bytes, codec_flags) {
                    return self.abandon_replaced_reply(output);
                }
            }
            _ => {}
        }
        if let Some(held) = self.held_error.take_if(|_| direction == ProxyStreamDirection::Out && frame.is_last) {
            output[direction].extend(held.keeping_connection);
        }
        self.discard(direction, frame, bytes, output);
    }

    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        bytes: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::Out {
            return output[direction].extend(build_response(200, text.unwrap_or(DEFAULT_ERROR_TEXT), 0));
        }
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut model = Request::new(&mut headers);
        let host =
            model.parse(bytes).ok().and_then(|_| header_values(model.headers, "host").next()).unwrap_or(b"localhost");
        let path = text.unwrap_or(BOGUS_PATH).as_bytes();
        output[direction].extend([b"GET ", path, b" HTTP/1.1\r\nHost: ", host, b"\r\n\r\n"].concat());
        self.expect_reply(RequestReplyExchange::synthetic());
    }

    /// A message that closes the connection or makes it a tunnel cannot be duplicated, since the receiver reads no
    /// HTTP after it.
    fn max_duplicate_size(&self, _: ProxyStreamDirection, exchange: &RequestReplyExchange) -> usize {
        let is_last = exchange.codec_flags & (CLOSES_CONNECTION | IS_CONNECT | ASKS_FOR_UPGRADE) != 0;
        if is_last { 0 } else { MAX_BUFFERED_BYTES }
    }

    fn is_holding_error(&self) -> bool {
        self.held_error.is_some()
    }

    fn abandon_replaced_reply(&mut self, output: &mut CodecOutputBuffers) {
        if let Some(held) = self.held_error.take() {
            output[ProxyStreamDirection::Out].extend(held.closing_connection);
            self.local_replies.clear();
            self.is_closing = true;
        }
    }

    fn may_leave_requests_unread(&self) -> bool {
        true
    }

    fn has_closed_connection(&self) -> bool {
        self.is_closing && self.local_replies.is_empty()
    }
}
