//! HTTP/2 without TLS, and gRPC over it. A message is one direction of a stream.
//!
//! Frames pass as they are until a rule first strikes. After that the peers' header tables, stream numbers and windows
//! would disagree, so header blocks are written without a table, streams are renumbered, and windows are put right.

mod frames;
mod huffman;
mod streams;

use super::{
    Codec, ERROR_TEXT, Exchange, Failure, Frame, MOST_PENDING, Output, Stop, Subject, grpc, http1, understood,
};
use crate::way::{Way, Ways};
use bytes::Bytes;
use frames::*;
use loona_hpack::Decoder;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use streams::{Streams, UNKNOWN};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// For a header table, and for a block once it is unpacked.
const MOST_HEADER_BYTES: usize = 1 << 20;
const CANCEL: u32 = 8;
/// The server's to open, and so high that it never has.
const UNOPENED_STREAM: u32 = 0x7000_0000;
const IS_GRPC: u32 = 1;

/// `None` if it is too early to say. A server may send its settings before it has heard the client.
pub fn is_spoken(way: Way, first: &[u8]) -> Option<bool> {
    match way {
        Way::In if first.len() < 4 && PREFACE.starts_with(first) => None,
        Way::In => Some(first.starts_with(&PREFACE[..4])),
        Way::Out => Some(first.starts_with(&[0])),
    }
}

/// What matters in a header block.
#[derive(Default)]
struct Fields {
    subject: Subject,
    is_grpc: bool,
    is_interim: bool,
}

pub struct Http2 {
    decoders: Ways<Decoder<'static>>,
    has_read_preface: bool,
    /// Requests that the client has begun and not ended.
    requests: FxHashMap<u32, Rc<Exchange>>,
    latest_request: u32,
    authority: Vec<u8>,
    streams: Streams,
    is_disturbed: bool,
    /// The proxy's own frames for the client, while it awaits the server's settings, which must come first.
    early: Option<Vec<u8>>,
    /// Bytes of data that the proxy has added, for which the receiver's credit is not the sender's to spend.
    debt: Ways<usize>,
}

impl Default for Http2 {
    fn default() -> Self {
        let mut decoders = Ways([Decoder::new(), Decoder::new()]);
        decoders.0.iter_mut().for_each(|decoder| decoder.set_max_allowed_table_size(MOST_HEADER_BYTES));
        let (has_read_preface, requests, latest_request, authority, streams, is_disturbed, debt) = Default::default();
        let early = Some(Vec::new());
        Self { decoders, has_read_preface, requests, latest_request, authority, streams, is_disturbed, early, debt }
    }
}

impl Http2 {
    fn read_headers(&mut self, way: Way, header: Header, input: &[u8]) -> Result<(Frame, Fields), Stop> {
        let (block, length) = header_block(header, input)?;
        let promised = if header.kind == PUSH_PROMISE { 4 } else { 0 };
        let (promised, block) = block.split_at_checked(promised).ok_or(Stop::Unparsed)?;
        let (mut plain, mut fields) = (Block::after(promised), Fields::default());
        let decoded =
            self.decoders[way].decode_with_cb(&huffman::unpack(block).ok_or(Stop::Unparsed)?, |name, value| {
                match &*name {
                    b":method" => fields.subject[0] = Bytes::copy_from_slice(&value),
                    b":path" => fields.subject[1] = Bytes::copy_from_slice(&value),
                    b":authority" => self.authority = value.to_vec(),
                    b":status" => fields.is_interim = value.starts_with(b"1"),
                    b"content-type" => fields.is_grpc = value.starts_with(grpc::CONTENT_TYPE.as_bytes()),
                    _ => {}
                }
                if plain.0.len() < MOST_HEADER_BYTES {
                    plain.add(&name, &value);
                }
            });
        understood(decoded.is_ok() && plain.0.len() < MOST_HEADER_BYTES)?;
        let restated = Some(plain.frames(header.kind, header.flags, header.stream));
        Ok((Frame { restated, ..Frame::housekeeping(length) }, fields))
    }

    fn place_request(&mut self, frame: &mut Frame, header: Header, fields: Fields) {
        frame.lane = header.stream;
        frame.is_first = header.kind == HEADERS && header.stream % 2 == 1 && header.stream > self.latest_request;
        if frame.is_first {
            self.latest_request = header.stream;
            self.requests.insert(header.stream, Exchange::new(fields.subject, IS_GRPC * u32::from(fields.is_grpc)));
        }
        frame.exchange = self.requests.get(&header.stream).filter(|_| header.kind <= HEADERS).cloned();
        if header.ends_stream() || header.kind == RESET {
            self.requests.remove(&header.stream);
        }
    }

    fn place_reply(&mut self, frame: &mut Frame, header: Header, fields: Fields) {
        let Some(stream) = self.streams.get(header.stream) else {
            frame.lane = header.stream | if header.stream % 2 == 1 { UNKNOWN } else { 0 };
            return;
        };
        frame.lane = stream.lane;
        if header.kind <= HEADERS && !fields.is_interim {
            frame.exchange = Some(stream.exchange.clone());
            frame.is_first = !std::mem::replace(&mut stream.has_reply_begun, true);
        }
        self.note_ending(Way::Out, header, header.stream);
    }

    fn note_ending(&mut self, way: Way, header: Header, number: u32) {
        if header.kind == RESET {
            self.streams.close(number);
        } else if header.ends_stream() {
            self.streams.end(number, way);
        }
    }

    fn send(&mut self, way: Way, frames: Vec<u8>, output: &mut Output) {
        self.early.as_mut().filter(|_| way == Way::Out).unwrap_or(&mut output[way]).extend(frames);
    }

    /// The receiver's number for the frame's stream, if it knows the stream.
    fn destination(&mut self, way: Way, frame: &Frame) -> Option<u32> {
        match (way, &frame.exchange) {
            (Way::Out, _) => Some(frame.lane).filter(|lane| lane & UNKNOWN == 0),
            (Way::In, Some(exchange)) if frame.is_first => {
                self.streams.open(frame.lane, exchange.clone());
                Some(self.streams.latest)
            }
            (Way::In, _) if frame.is_ghost() => Some(self.streams.latest),
            (Way::In, _) if frame.lane.is_multiple_of(2) => Some(frame.lane),
            (Way::In, _) => self.streams.number_of(frame.lane),
        }
    }

    fn pass_credit(&mut self, way: Way, credit: [u8; 4], output: &mut Output) {
        let (credit, debt) = (u32::from_be_bytes(credit) as usize, &mut self.debt[way.back()]);
        let left = credit.saturating_sub(*debt);
        *debt -= credit - left;
        if left > 0 {
            output[way].extend(encode(WINDOW_UPDATE, 0, 0, &(left as u32).to_be_bytes()));
        }
    }
}

impl Codec for Http2 {
    fn read(&mut self, way: Way, input: &[u8]) -> Result<Frame, Stop> {
        if way == Way::In && !self.has_read_preface {
            understood(input.iter().zip(PREFACE).all(|(given, wanted)| given == wanted))?;
            input.get(..PREFACE.len()).ok_or(Stop::Short)?;
            self.has_read_preface = true;
            return Ok(Frame::housekeeping(PREFACE.len()));
        }
        understood(self.streams.count() + self.requests.len() < MOST_PENDING)?;
        let header = Header::read(input)?;
        let (mut frame, fields) = match header.kind {
            HEADERS | PUSH_PROMISE => self.read_headers(way, header, input)?,
            _ => (Frame::housekeeping(HEADER + header.size), Fields::default()),
        };
        if header.kind == DATA {
            frame.payload = header.content(input)?;
        }
        match way {
            Way::In => self.place_request(&mut frame, header, fields),
            Way::Out => self.place_reply(&mut frame, header, fields),
        }
        if frame.exchange.as_ref().is_some_and(|exchange| exchange.marks == IS_GRPC) {
            frame.payload.start += grpc::PREFIX;
        }
        frame.is_last = header.ends_stream();
        Ok(frame)
    }

    fn write(&mut self, way: Way, frame: &Frame, bytes: &[u8], output: &mut Output) {
        // The preface is no frame.
        let Ok(header) = Header::read(bytes) else { return output[way].extend(bytes) };
        let destination = self.destination(way, frame);
        match (destination, bytes[HEADER..].try_into()) {
            _ if !self.is_disturbed => output[way].extend(bytes),
            (Some(0), Ok(credit)) if header.kind == WINDOW_UPDATE => self.pass_credit(way, credit, output),
            (Some(number), _) => write_as(number, frame.restated.as_deref().unwrap_or(bytes), &mut output[way]),
            (None, _) => self.discard(way, frame, bytes, output),
        }
        if header.kind == DATA && frame.is_ghost() {
            self.debt[way] += header.size;
        }
        match way {
            Way::In => destination.into_iter().for_each(|number| self.note_ending(way, header, number)),
            Way::Out => output[way].extend(self.early.take().unwrap_or_default()),
        }
    }

    /// The sender gets back what the data took from its windows.
    fn discard(&mut self, way: Way, frame: &Frame, bytes: &[u8], output: &mut Output) {
        let Some(header) = Header::read(bytes).ok().filter(|it| it.kind == DATA && it.size > 0) else { return };
        let own = Some(header.stream).filter(|_| frame.exchange.is_some() && !frame.is_last);
        for stream in [0].into_iter().chain(own) {
            self.send(way.back(), encode(WINDOW_UPDATE, 0, stream, &(header.size as u32).to_be_bytes()), output);
        }
    }

    fn fail(&mut self, way: Way, frame: &Frame, bytes: &[u8], failure: Failure, output: &mut Output) {
        self.discard(way, frame, bytes, output);
        let Some(exchange) = frame.exchange.as_ref().filter(|_| frame.is_first) else { return };
        let block = match failure.code.and_then(http1::status) {
            None if exchange.marks == IS_GRPC => Block::of(&grpc::error(failure)),
            status => Block::of(&[(":status", status.unwrap_or(http1::UNAVAILABLE).to_string())]),
        };
        self.send(Way::Out, block.frames(HEADERS, END_STREAM, frame.lane), output);
        // The reply to a watch would go on for ever, and the client has no more reason to cancel it.
        if let Some(number) = self.streams.number_of(frame.lane) {
            output[Way::In].extend(encode(RESET, 0, number, &CANCEL.to_be_bytes()));
            self.streams.close(number);
        }
    }

    fn invent(&mut self, way: Way, frame: &Frame, _: &[u8], text: Option<&str>, output: &mut Output) {
        if way == Way::Out {
            let block = Block::of(&[(":status", "200"), ("faultload", text.unwrap_or(ERROR_TEXT).trim())]);
            return self.send(way, block.frames(HEADERS, END_STREAM, UNOPENED_STREAM), output);
        }
        let is_grpc = frame.exchange.as_ref().is_some_and(|exchange| exchange.marks == IS_GRPC);
        let (method, path) = (if is_grpc { "POST" } else { "GET" }, text.unwrap_or(http1::BOGUS_PATH));
        let mut block = Block::of(&[(":method", method), (":scheme", "http"), (":path", path)]);
        block.add(b":authority", if self.authority.is_empty() { b"localhost" } else { &self.authority });
        if is_grpc {
            block.add(b"content-type", grpc::CONTENT_TYPE.as_bytes());
        }
        self.streams.open(0, Exchange::invented());
        self.streams.end(self.streams.latest, way);
        output[way].extend(block.frames(HEADERS, END_STREAM, self.streams.latest));
    }

    fn disturb(&mut self) {
        self.is_disturbed = true;
    }

    /// A copy is sent without waiting for credit, so it must fit well into a new stream's window.
    fn largest_copy(&self, _: &Exchange) -> usize {
        2 * SMALLEST_LIMIT
    }
}
