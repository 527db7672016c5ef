//! HTTP/1.0 and 1.1. A head is one frame, and a body passes in pieces as it comes.

use super::{Codec, ERROR_TEXT, Exchange, Failure, Frame, LARGEST, MOST_PENDING, Output, Stop, subject, understood};
use crate::way::{Way, Ways};
use httparse::{EMPTY_HEADER, Header, Request, Response, Status};
use std::collections::VecDeque;
use std::rc::Rc;

pub const BOGUS_PATH: &str = "/faultload-bogus";
pub const UNAVAILABLE: u16 = 503;
const LONGEST_HEAD: usize = 64 << 10;
const MOST_HEADERS: usize = 256;

// The marks of an exchange.
const IS_HEAD: u32 = 1;
const IS_CONNECT: u32 = 2;
const CLOSES: u32 = 4;
const AWAITS_CONTINUE: u32 = 8;

/// What comes next in a message.
#[derive(Clone, Copy, PartialEq)]
enum Body {
    Bytes(usize),
    ChunkSize,
    Chunk(usize),
    ChunkEnd,
    Trailers,
    UntilClose,
    Over,
}

#[derive(Default)]
pub struct Http1 {
    reading: Ways<Option<(Rc<Exchange>, Body)>>,
    /// Requests that the server has got, and has not begun to answer.
    pending: VecDeque<Rc<Exchange>>,
    is_tunnel: bool,
    requests_written: u64,
    replies_ended: u64,
    /// The proxy's own answers, each with the number of the server's that must go before it.
    answers: VecDeque<(u64, Vec<u8>)>,
    /// The last of them ends the connection.
    is_closing: bool,
}

pub fn status(code: &str) -> Option<u16> {
    code.parse().ok().filter(|status| (200..600).contains(status))
}

fn values<'a>(headers: &'a [Header], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let named = headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
    named.flat_map(|header| header.value.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

fn has(headers: &[Header], name: &str, value: &str) -> bool {
    values(headers, name).any(|given| given.eq_ignore_ascii_case(value.as_bytes()))
}

/// `None` if the headers do not say.
fn body_of(headers: &[Header]) -> Result<Option<Body>, Stop> {
    if let Some(coding) = values(headers, "transfer-encoding").last() {
        return Ok(Some(if coding.eq_ignore_ascii_case(b"chunked") { Body::ChunkSize } else { Body::UntilClose }));
    }
    let Some(length) = values(headers, "content-length").next() else { return Ok(None) };
    understood(values(headers, "content-length").all(|other| other == length))?;
    let length = str::from_utf8(length).ok().and_then(|digits| digits.parse().ok()).ok_or(Stop::Unparsed)?;
    Ok(Some(if length == 0 { Body::Over } else { Body::Bytes(length) }))
}

fn complete<T, E>(parsed: Result<Status<T>, E>, input: &[u8]) -> Result<T, Stop> {
    match parsed {
        Ok(Status::Complete(value)) => Ok(value),
        Ok(Status::Partial) if input.len() < LONGEST_HEAD => Err(Stop::Short),
        _ => Err(Stop::Unparsed),
    }
}

fn response(status: u16, text: &str, marks: u32) -> Vec<u8> {
    let reason = hyper::StatusCode::from_u16(status).ok().and_then(|it| it.canonical_reason()).unwrap_or("Error");
    let body = if matches!(status, 204 | 304) { String::new() } else { format!("{text}\n") };
    let closing = if marks & CLOSES != 0 { "Connection: close\r\n" } else { "" };
    let (length, body) = (body.len(), if marks & IS_HEAD != 0 { "" } else { &body });
    let headers = format!("Content-Type: text/plain\r\nContent-Length: {length}\r\n{closing}");
    format!("HTTP/1.1 {status} {reason}\r\n{headers}\r\n{body}").into()
}

/// The frame's length and payload, and what follows it.
fn read_body(body: Body, input: &[u8]) -> Result<(Frame, Body), Stop> {
    let data = |left: usize| Frame { payload: 0..left, ..Frame::housekeeping(left.min(input.len())) };
    let line = || match input.iter().position(|&byte| byte == b'\n') {
        Some(end) => Ok((Frame::housekeeping(end + 1), matches!(input[..end], [] | [b'\r']))),
        None => complete(Ok::<_, ()>(Status::Partial), input),
    };
    Ok(match body {
        Body::Bytes(left) if left > input.len() => (data(left), Body::Bytes(left - input.len())),
        Body::Bytes(left) => (data(left), Body::Over),
        Body::Chunk(left) if left > input.len() => (data(left), Body::Chunk(left - input.len())),
        Body::Chunk(left) => (data(left), Body::ChunkEnd),
        Body::ChunkSize => {
            let (length, size) = complete(httparse::parse_chunk_size(input), input)?;
            (Frame::housekeeping(length), if size == 0 { Body::Trailers } else { Body::Chunk(size as usize) })
        }
        Body::ChunkEnd => {
            understood(matches!(input, [b'\n', ..] | [b'\r'] | [b'\r', b'\n', ..]))?;
            (line()?.0, Body::ChunkSize)
        }
        Body::Trailers => line().map(|(frame, is_empty)| (frame, if is_empty { Body::Over } else { body }))?,
        Body::UntilClose | Body::Over => (data(input.len()), body),
    })
}

impl Http1 {
    fn read_request(&mut self, input: &[u8]) -> Result<(Frame, Body), Stop> {
        let mut headers = [EMPTY_HEADER; MOST_HEADERS];
        let mut head = Request::new(&mut headers);
        let length = complete(head.parse(input), input)?;
        let body = body_of(head.headers)?.unwrap_or(Body::Over);
        understood(body != Body::UntilClose && self.pending.len() + self.answers.len() < MOST_PENDING)?;
        let (method, path) = (head.method.unwrap_or_default(), head.path.unwrap_or_default());
        let marks = [
            (IS_HEAD, method == "HEAD"),
            (IS_CONNECT, method == "CONNECT"),
            (CLOSES, head.version == Some(0) || has(head.headers, "connection", "close")),
            (AWAITS_CONTINUE, body != Body::Over && has(head.headers, "expect", "100-continue")),
        ];
        let marks = marks.iter().filter(|(_, holds)| *holds).map(|(mark, _)| mark).sum();
        Ok((Frame::whole(length, Exchange::new(subject(method.as_bytes(), path.as_bytes()), marks)), body))
    }

    fn read_response(&mut self, input: &[u8]) -> Result<(Frame, Body), Stop> {
        let mut headers = [EMPTY_HEADER; MOST_HEADERS];
        let mut head = Response::new(&mut headers);
        let length = complete(head.parse(input), input)?;
        let (status, exchange) = (head.code.unwrap_or_default(), self.pending.front().ok_or(Stop::Unparsed)?.clone());
        if status < 200 && status != 101 {
            let frame = Frame { exchange: Some(exchange).filter(|it| it.is_ghost), ..Frame::housekeeping(length) };
            return Ok((frame, Body::Over));
        }
        self.is_tunnel = status == 101 || (exchange.marks & IS_CONNECT != 0 && status < 300);
        let is_empty = self.is_tunnel || exchange.marks & IS_HEAD != 0 || matches!(status, 204 | 304);
        let body = if is_empty { Body::Over } else { body_of(head.headers)?.unwrap_or(Body::UntilClose) };
        let reads_on = head.version == Some(1) && !has(head.headers, "connection", "close") && body != Body::UntilClose;
        let known_to_be_read = self.pending.iter().take(1 + usize::from(reads_on));
        known_to_be_read.filter(|it| it.is_ghost).for_each(|copy| copy.plans.confirm());
        self.pending.pop_front();
        Ok((Frame::whole(length, exchange), body))
    }

    fn answer(&mut self, bytes: Vec<u8>, output: &mut Output) {
        self.answers.push_back((self.requests_written, bytes));
        self.send_answers(output);
    }

    fn send_answers(&mut self, output: &mut Output) {
        while let Some((_, bytes)) = self.answers.pop_front_if(|(after, _)| *after <= self.replies_ended) {
            output[Way::Out].extend(bytes);
        }
    }

    fn expect_reply(&mut self, exchange: Rc<Exchange>) {
        self.requests_written += u64::from(!exchange.is_ghost);
        self.pending.push_back(exchange);
    }
}

impl Codec for Http1 {
    fn read(&mut self, way: Way, input: &[u8]) -> Result<Frame, Stop> {
        understood(!self.is_tunnel)?;
        let (mut frame, next) = match &self.reading[way] {
            Some((exchange, body)) => {
                read_body(*body, input).map(|(frame, next)| (Frame { exchange: Some(exchange.clone()), ..frame }, next))
            }
            None if way == Way::In => self.read_request(input),
            None => self.read_response(input),
        }?;
        frame.is_last = next == Body::Over && frame.exchange.is_some();
        self.reading[way] = frame.exchange.clone().filter(|_| !frame.is_last).map(|exchange| (exchange, next));
        Ok(frame)
    }

    fn write(&mut self, way: Way, frame: &Frame, bytes: &[u8], output: &mut Output) {
        output[way].extend(bytes);
        match &frame.exchange {
            Some(exchange) if way == Way::In && frame.is_first => self.expect_reply(exchange.clone()),
            _ => self.discard(way, frame, bytes, output),
        }
    }

    fn discard(&mut self, way: Way, frame: &Frame, _: &[u8], output: &mut Output) {
        if way == Way::Out && frame.is_last && !frame.is_ghost() {
            self.replies_ended += 1;
            self.send_answers(output);
        }
    }

    fn fail(&mut self, way: Way, frame: &Frame, bytes: &[u8], failure: Failure, output: &mut Output) {
        let marks = frame.exchange.as_ref().map_or(0, |exchange| exchange.marks);
        let error = || response(failure.code.and_then(status).unwrap_or(UNAVAILABLE), failure.text(), marks);
        match way {
            Way::In if frame.is_last => {
                self.is_closing |= marks & CLOSES != 0;
                self.answer(error(), output)
            }
            // Without this the client might or might not send its body, and the next request could not be found.
            Way::In if frame.is_first && marks & AWAITS_CONTINUE != 0 => {
                self.answer(b"HTTP/1.1 100 Continue\r\n\r\n".into(), output)
            }
            Way::Out if frame.is_first => output[way].extend(error()),
            _ => {}
        }
        self.discard(way, frame, bytes, output);
    }

    fn invent(&mut self, way: Way, _: &Frame, bytes: &[u8], text: Option<&str>, output: &mut Output) {
        if way == Way::Out {
            return output[way].extend(response(200, text.unwrap_or(ERROR_TEXT), 0));
        }
        let mut headers = [EMPTY_HEADER; MOST_HEADERS];
        let mut model = Request::new(&mut headers);
        let host = model.parse(bytes).ok().and_then(|_| values(model.headers, "host").next()).unwrap_or(b"localhost");
        let path = text.unwrap_or(BOGUS_PATH).as_bytes();
        output[way].extend([b"GET ", path, b" HTTP/1.1\r\nHost: ", host, b"\r\n\r\n"].concat());
        self.expect_reply(Exchange::invented());
    }

    /// Nobody reads on after the last message of a connection.
    fn largest_copy(&self, exchange: &Exchange) -> usize {
        if exchange.marks & CLOSES == 0 { LARGEST } else { 0 }
    }

    fn may_leave_requests_unread(&self) -> bool {
        true
    }

    fn has_hung_up(&self) -> bool {
        self.is_closing && self.answers.is_empty()
    }
}
