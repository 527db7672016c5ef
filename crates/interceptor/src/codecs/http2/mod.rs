//! The codec for HTTP/2, and for gRPC over it. A message is one direction of a stream.
//!
//! Frames pass unchanged until a rule first selects a message. From then on the two peers' header tables, stream IDs
//! and flow-control windows could disagree, so the codec writes header blocks without the dynamic table, renumbers
//! streams, and corrects the windows.

mod frames;
mod huffman;
mod streams;

use super::codec::{
    CodecOutputBuffers, DEFAULT_ERROR_TEXT, FrameParseError, InjectedErrorReply, MAX_PENDING_REQUESTS, ProtocolCodec,
    ensure_parsable,
};
use super::grpc::{self, FirstMessageLocator};
use super::http1;
use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::message::{ProtocolFrame, RequestReplyExchange};
use crate::protocol::RuleMatchFields;
use crate::status_codes::parse_http_status;
use bytes::Bytes;
use frames::*;
use loona_hpack::Decoder;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use streams::{Http2StreamTable, UNKNOWN_TO_CLIENT};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// The size limit of an HPACK dynamic table, and of a decoded header block.
const MAX_HEADER_BYTES: usize = 1 << 20;
/// The `RST_STREAM` error code for a stream that is no longer wanted.
const CANCEL: u32 = 8;
/// The `RST_STREAM` error code for a stream that the server has not processed, so that it is safe to try again.
const REFUSED_STREAM: u32 = 7;
/// The stream ID of a bogus reply. It is even, so it is the server's to open, and too high to be in use.
const UNOPENED_STREAM: u32 = 0x7000_0000;
/// The value of an exchange's `codec_flags` for a gRPC call.
const IS_GRPC: u32 = 1;

/// Returns whether a connection's first bytes are HTTP/2, or `None` if there are too few to tell. They may be the
/// server's, which can send its settings before it hears from the client.
pub fn detect(direction: ProxyStreamDirection, first: &[u8]) -> Option<bool> {
    match direction {
        ProxyStreamDirection::In if first.len() < 4 && PREFACE.starts_with(first) => None,
        ProxyStreamDirection::In => Some(first.starts_with(&PREFACE[..4])),
        ProxyStreamDirection::Out => Some(first.starts_with(&[0])),
    }
}

/// The few facts that the codec needs from an HTTP/2 header block.
#[derive(Default)]
struct Http2HeaderSummary {
    match_fields: RuleMatchFields,
    is_grpc: bool,
    /// Whether the block has a 1xx status, which precedes the real reply.
    is_interim: bool,
}

/// A request that the client has begun and not ended.
struct PartialHttp2Request {
    exchange: Rc<RequestReplyExchange>,
    first_message: FirstMessageLocator,
}

/// The codec for HTTP/2 and gRPC.
pub struct Http2Codec {
    decoders: PerDirection<Decoder<'static>>,
    has_read_preface: bool,
    /// The requests that the client has begun and not ended, by its stream ID.
    requests: FxHashMap<u32, PartialHttp2Request>,
    latest_request: u32,
    /// The latest `:scheme` and `:authority` headers, which a bogus request reuses.
    scheme: Vec<u8>,
    authority: Vec<u8>,
    streams: Http2StreamTable,
    is_rewriting: bool,
    /// Frames that the proxy made up for the client, held until the server's `SETTINGS` frame has gone first. It is
    /// `None` after that.
    frames_awaiting_settings: Option<Vec<u8>>,
    /// The number of `DATA` bytes that the proxy has added. The flow-control credit that the receiver returns for them
    /// must not reach the sender.
    window_debt: PerDirection<usize>,
    /// The last stream ID of the latest `GOAWAY` that the client was given, once the server opens no more streams.
    last_accepted_lane: Option<u32>,
}

impl Default for Http2Codec {
    fn default() -> Self {
        let mut decoders = PerDirection([Decoder::new(), Decoder::new()]);
        for decoder in &mut decoders.0 {
            decoder.set_max_allowed_table_size(MAX_HEADER_BYTES);
        }
        Self {
            decoders,
            has_read_preface: false,
            requests: FxHashMap::default(),
            latest_request: 0,
            scheme: b"http".into(),
            authority: Vec::new(),
            streams: Http2StreamTable::default(),
            is_rewriting: false,
            frames_awaiting_settings: Some(Vec::new()),
            window_debt: PerDirection::default(),
            last_accepted_lane: None,
        }
    }
}

impl Http2Codec {
    fn read_headers(
        &mut self,
        direction: ProxyStreamDirection,
        header: Http2FrameHeader,
        input: &[u8],
    ) -> Result<(ProtocolFrame, Http2HeaderSummary), FrameParseError> {
        let (block, length) = read_header_block(header, input)?;
        let promised = if header.kind == PUSH_PROMISE { 4 } else { 0 };
        let (promised, block) = block.split_at_checked(promised).ok_or(FrameParseError::Unparsable)?;
        let mut plain = HpackHeaderBlock::with_prefix(promised);
        let mut fields = Http2HeaderSummary::default();
        let decoded = self.decoders[direction].decode_with_cb(
            &huffman::decode_huffman_strings(block).ok_or(FrameParseError::Unparsable)?,
            |name, value| {
                match &*name {
                    b":method" => fields.match_fields[0] = Bytes::copy_from_slice(&value),
                    b":path" => fields.match_fields[1] = Bytes::copy_from_slice(&value),
                    b":scheme" => self.scheme = value.to_vec(),
                    b":authority" => self.authority = value.to_vec(),
                    b":status" => fields.is_interim = value.starts_with(b"1"),
                    b"content-type" => fields.is_grpc = value.starts_with(grpc::CONTENT_TYPE.as_bytes()),
                    _ => {}
                }
                if plain.0.len() < MAX_HEADER_BYTES {
                    plain.add(&name, &value);
                }
            },
        );
        ensure_parsable(decoded.is_ok() && plain.0.len() < MAX_HEADER_BYTES)?;
        let stateless_encoding = Some(plain.to_frames(header.kind, header.flags, header.stream));
        Ok((ProtocolFrame { stateless_encoding, ..ProtocolFrame::control(length) }, fields))
    }

    fn classify_request_frame(
        &mut self,
        frame: &mut ProtocolFrame,
        header: Http2FrameHeader,
        fields: Http2HeaderSummary,
        input: &[u8],
    ) {
        frame.lane = header.stream;
        frame.is_first = header.kind == HEADERS && header.stream % 2 == 1 && header.stream > self.latest_request;
        if frame.is_first {
            self.latest_request = header.stream;
            let exchange = RequestReplyExchange::new(fields.match_fields, IS_GRPC * u32::from(fields.is_grpc));
            let request = PartialHttp2Request { exchange, first_message: FirstMessageLocator::default() };
            self.requests.insert(header.stream, request);
        }
        if let Some(request) = self.requests.get_mut(&header.stream).filter(|_| header.kind <= HEADERS) {
            frame.exchange = Some(request.exchange.clone());
            if request.exchange.codec_flags == IS_GRPC {
                frame.payload = request.first_message.locate(input, frame.payload.clone());
            }
        }
        if header.ends_stream() || header.kind == RST_STREAM {
            self.requests.remove(&header.stream);
        }
    }

    fn classify_reply_frame(
        &mut self,
        frame: &mut ProtocolFrame,
        header: Http2FrameHeader,
        fields: Http2HeaderSummary,
        input: &[u8],
    ) {
        let Some(stream) = self.streams.get(header.stream) else {
            frame.lane = header.stream | if header.stream % 2 == 1 { UNKNOWN_TO_CLIENT } else { 0 };
            return;
        };
        frame.lane = stream.lane;
        if header.kind <= HEADERS && !fields.is_interim {
            frame.exchange = Some(stream.exchange.clone());
            frame.is_first = !std::mem::replace(&mut stream.has_reply_begun, true);
            if stream.exchange.codec_flags == IS_GRPC {
                frame.payload = stream.first_reply_message.locate(input, frame.payload.clone());
            }
        }
        self.track_stream_end(ProxyStreamDirection::Out, header, header.stream);
    }

    fn track_stream_end(&mut self, direction: ProxyStreamDirection, header: Http2FrameHeader, number: u32) {
        if header.kind == RST_STREAM {
            self.streams.close(number);
        } else if header.ends_stream() {
            self.streams.half_close(number, direction);
        }
    }

    /// Sends frames that the proxy made up. Those for the client wait for the server's settings.
    fn send(&mut self, direction: ProxyStreamDirection, frames: Vec<u8>, output: &mut CodecOutputBuffers) {
        match &mut self.frames_awaiting_settings {
            Some(waiting) if direction == ProxyStreamDirection::Out => waiting.extend(frames),
            _ => output[direction].extend(frames),
        }
    }

    /// Returns the ID by which the receiver knows a frame's stream, or `None` if it does not know the stream. The first
    /// frame of a request opens one.
    fn receiver_stream_id(&mut self, direction: ProxyStreamDirection, frame: &ProtocolFrame) -> Option<u32> {
        match (direction, &frame.exchange) {
            (ProxyStreamDirection::Out, _) => Some(frame.lane).filter(|lane| lane & UNKNOWN_TO_CLIENT == 0),
            (ProxyStreamDirection::In, Some(exchange)) if frame.is_first => {
                self.streams.open(frame.lane, exchange.clone());
                Some(self.streams.latest_id)
            }
            (ProxyStreamDirection::In, _) if frame.is_synthetic() => {
                Some(self.streams.latest_id).filter(|_| self.last_accepted_lane.is_none())
            }
            (ProxyStreamDirection::In, _) if frame.lane.is_multiple_of(2) => Some(frame.lane),
            (ProxyStreamDirection::In, _) => self.streams.server_id(frame.lane),
        }
    }

    /// Forwards the server's `GOAWAY` with the client's ID for the last stream. One ID cannot say that a request which
    /// was overtaken is unprocessed, so such a request is refused on its own.
    fn forward_goaway(&mut self, payload: &[u8], output: &mut CodecOutputBuffers) {
        let mut payload = payload.to_vec();
        // The highest ID only announces a shutdown, and a second `GOAWAY` follows it.
        if let Some(last) = payload.first_chunk_mut().filter(|id| u32::from_be_bytes(**id) < MAX_STREAM_ID) {
            let (last_lane, unprocessed) = self.streams.close_above(u32::from_be_bytes(*last));
            let last_lane = self.last_accepted_lane.map_or(last_lane, |earlier| earlier.min(last_lane));
            self.last_accepted_lane = Some(last_lane);
            *last = last_lane.to_be_bytes();
            for lane in unprocessed {
                self.refuse_unless_client_knows(lane, output);
            }
        }
        output[ProxyStreamDirection::Out].extend(encode_frame(GOAWAY, 0, 0, &payload));
    }

    /// Tells the client that the server will not process a stream, unless a `GOAWAY` says so.
    fn refuse_unless_client_knows(&mut self, lane: u32, output: &mut CodecOutputBuffers) {
        if self.last_accepted_lane.is_some_and(|last| lane <= last) {
            let refusal = encode_frame(RST_STREAM, 0, lane, &REFUSED_STREAM.to_be_bytes());
            self.send(ProxyStreamDirection::Out, refusal, output);
        }
    }

    /// Forwards a connection-level `WINDOW_UPDATE`, less the credit for data that the proxy added.
    fn forward_window_update(
        &mut self,
        direction: ProxyStreamDirection,
        credit: [u8; 4],
        output: &mut CodecOutputBuffers,
    ) {
        let credit = u32::from_be_bytes(credit) as usize;
        let debt = &mut self.window_debt[direction.opposite()];
        let left = credit.saturating_sub(*debt);
        *debt -= credit - left;
        if left > 0 {
            output[direction].extend(encode_frame(WINDOW_UPDATE, 0, 0, &(left as u32).to_be_bytes()));
        }
    }
}

impl ProtocolCodec for Http2Codec {
    fn read(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        if direction == ProxyStreamDirection::In && !self.has_read_preface {
            ensure_parsable(input.iter().zip(PREFACE).all(|(given, wanted)| given == wanted))?;
            input.get(..PREFACE.len()).ok_or(FrameParseError::Incomplete)?;
            self.has_read_preface = true;
            return Ok(ProtocolFrame::control(PREFACE.len()));
        }
        ensure_parsable(self.streams.count() + self.requests.len() < MAX_PENDING_REQUESTS)?;
        let header = Http2FrameHeader::parse(input)?;
        let (mut frame, fields) = match header.kind {
            HEADERS | PUSH_PROMISE => self.read_headers(direction, header, input)?,
            _ => (ProtocolFrame::control(HEADER_LEN + header.size), Http2HeaderSummary::default()),
        };
        if header.kind == DATA {
            frame.payload = header.content_range(input)?;
            frame.padding = frame.length - frame.payload.end;
        }
        match direction {
            ProxyStreamDirection::In => self.classify_request_frame(&mut frame, header, fields, input),
            ProxyStreamDirection::Out => self.classify_reply_frame(&mut frame, header, fields, input),
        }
        frame.is_last = header.ends_stream();
        Ok(frame)
    }

    fn write(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        // Only the connection preface does not parse as a frame.
        let Ok(header) = Http2FrameHeader::parse(bytes) else { return output[direction].extend(bytes) };
        let is_request = direction == ProxyStreamDirection::In;
        let destination = if is_request && frame.is_first && self.last_accepted_lane.is_some() {
            // The request was held back until after the server's `GOAWAY`.
            if !frame.is_synthetic() {
                self.refuse_unless_client_knows(frame.lane, output);
            }
            None
        } else {
            self.receiver_stream_id(direction, frame)
        };
        match (destination, bytes[HEADER_LEN..].try_into()) {
            _ if !self.is_rewriting => output[direction].extend(bytes),
            _ if header.kind == GOAWAY && !is_request => self.forward_goaway(&bytes[HEADER_LEN..], output),
            // Priorities name streams by the client's IDs. They are only advice, and so can be left out.
            _ if matches!(header.kind, PRIORITY_FRAME | PRIORITY_UPDATE) && self.streams.is_renumbered => {}
            (Some(0), Ok(credit)) if header.kind == WINDOW_UPDATE => {
                self.forward_window_update(direction, credit, output)
            }
            (Some(number), _) => write_with_stream_id(
                number,
                frame.stateless_encoding.as_deref().unwrap_or(bytes),
                &mut output[direction],
            ),
            (None, _) => self.discard(direction, frame, bytes, output),
        }
        if header.kind == DATA && frame.is_synthetic() {
            self.window_debt[direction] += header.size;
        }
        match direction {
            ProxyStreamDirection::In => {
                if let Some(number) = destination {
                    self.track_stream_end(direction, header, number);
                }
            }
            ProxyStreamDirection::Out => {
                output[direction].extend(self.frames_awaiting_settings.take().unwrap_or_default())
            }
        }
    }

    /// Gives the sender back the flow-control credit that the discarded data used.
    fn discard(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        let Some(header) = Http2FrameHeader::parse(bytes).ok().filter(|header| header.kind == DATA && header.size > 0)
        else {
            return;
        };
        let open_stream = Some(header.stream).filter(|_| frame.exchange.is_some() && !frame.is_last);
        for stream in [0].into_iter().chain(open_stream) {
            self.send(
                direction.opposite(),
                encode_frame(WINDOW_UPDATE, 0, stream, &(header.size as u32).to_be_bytes()),
                output,
            );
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
        self.discard(direction, frame, bytes, output);
        let Some(exchange) = frame.exchange.as_ref().filter(|_| frame.is_first) else { return };
        let block = match failure.code.and_then(parse_http_status) {
            None if exchange.codec_flags == IS_GRPC => HpackHeaderBlock::from_fields(&grpc::error_headers(failure)),
            status => HpackHeaderBlock::from_fields(&[(":status", status.unwrap_or(http1::UNAVAILABLE).to_string())]),
        };
        self.send(ProxyStreamDirection::Out, block.to_frames(HEADERS, END_STREAM, frame.lane), output);
        // A streaming reply, such as a watch, would go on forever: the client sees the stream as ended and will not
        // cancel it.
        if let Some(number) = self.streams.server_id(frame.lane) {
            output[ProxyStreamDirection::In].extend(encode_frame(RST_STREAM, 0, number, &CANCEL.to_be_bytes()));
            self.streams.close(number);
        }
    }

    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        _: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::Out {
            let block = HpackHeaderBlock::from_fields(&[
                (":status", "200"),
                ("faultload", text.unwrap_or(DEFAULT_ERROR_TEXT).trim()),
            ]);
            return self.send(direction, block.to_frames(HEADERS, END_STREAM, UNOPENED_STREAM), output);
        }
        let is_grpc = frame.exchange.as_ref().is_some_and(|exchange| exchange.codec_flags == IS_GRPC);
        let method = if is_grpc { "POST" } else { "GET" };
        let path = text.unwrap_or(http1::BOGUS_PATH);
        let mut block = HpackHeaderBlock::from_fields(&[(":method", method), (":path", path)]);
        block.add(b":scheme", &self.scheme);
        block.add(b":authority", if self.authority.is_empty() { b"localhost" } else { &self.authority });
        if is_grpc {
            block.add(b"content-type", grpc::CONTENT_TYPE.as_bytes());
        }
        self.streams.open(0, RequestReplyExchange::synthetic());
        self.streams.half_close(self.streams.latest_id, direction);
        output[direction].extend(block.to_frames(HEADERS, END_STREAM, self.streams.latest_id));
    }

    fn enable_rewriting(&mut self) {
        self.is_rewriting = true;
    }

    /// A duplicate is sent without waiting for flow-control credit, so it must fit well within a new stream's window.
    fn max_duplicate_size(&self, _: ProxyStreamDirection, _: &RequestReplyExchange) -> usize {
        2 * DEFAULT_MAX_FRAME_SIZE
    }
}
