//! The codec for CORBA's GIOP 1.0 to 1.2, in both byte orders and with fragmented messages.

use super::codec::{
    CodecOutputBuffers, FrameParseError, InjectedErrorReply, MAX_BUFFERED_BYTES, MAX_PENDING_REQUESTS, ProtocolCodec,
    ensure_parsable,
};
use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::message::{ProtocolFrame, RequestReplyExchange};
use crate::protocol::new_match_fields;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::rc::Rc;

// The layout of the fixed header.
const MINOR_VERSION_AT: usize = 5;
const FLAGS_AT: usize = 6;
const TYPE_AT: usize = 7;
const SIZE_AT: usize = 8;
const HEADER_LEN: usize = 12;

// Message types.
const REQUEST: u8 = 0;
const REPLY: u8 = 1;
const CANCEL: u8 = 2;
const FRAGMENT: u8 = 7;

// Header flags.
const LITTLE_ENDIAN: u8 = 1;
const MORE_FRAGMENTS: u8 = 2;

// Reply statuses, and the completion statuses of a system exception.
const NO_EXCEPTION: u32 = 0;
const SYSTEM_EXCEPTION: u32 = 2;
const COMPLETED_NO: u32 = 1;
const COMPLETED_MAYBE: u32 = 2;

/// The first request ID for the requests that the proxy makes up. It is far above any that a client uses.
const FIRST_SYNTHETIC_ID: u32 = 0x7000_0000;

/// A cursor that reads CORBA's Common Data Representation (CDR) from a complete GIOP message.
struct CdrReader<'a> {
    message: &'a [u8],
    offset: usize,
}

/// The parsed header of a GIOP request or reply. Offsets and ranges count from the start of the message.
#[derive(Default)]
struct GiopMessageHeader {
    id: u32,
    id_offset: usize,
    is_one_way: bool,
    /// The bytes that identify a request's target object.
    target: Range<usize>,
    operation: Range<usize>,
    body_offset: usize,
}

fn is_giop_1_2(message: &[u8]) -> bool {
    message[MINOR_VERSION_AT] >= 2
}

/// Encodes a number in the byte order of `message`.
fn encode_u32(message: &[u8], number: u32) -> [u8; 4] {
    if message[FLAGS_AT] & LITTLE_ENDIAN != 0 { number.to_le_bytes() } else { number.to_be_bytes() }
}

impl CdrReader<'_> {
    fn skip(&mut self, length: usize) -> Option<Range<usize>> {
        self.offset += length;
        Some(self.offset - length..self.offset).filter(|range| range.end <= self.message.len())
    }

    fn read_u32(&mut self) -> Option<u32> {
        self.offset = self.offset.next_multiple_of(4);
        let bytes = *self.message[self.skip(4)?].first_chunk()?;
        Some(u32::from_be_bytes(encode_u32(self.message, u32::from_be_bytes(bytes))))
    }

    fn read_octets(&mut self) -> Option<Range<usize>> {
        self.read_u32().and_then(|length| self.skip(length as usize))
    }

    /// Skips a list of tagged octet sequences, which is the layout of both service contexts and profiles.
    fn skip_tagged_list(&mut self) -> Option<()> {
        (0..self.read_u32()?).try_for_each(|_| self.read_u32().and_then(|_| self.read_octets()).map(drop))
    }

    /// Skips a request's target address: an object key (0), a tagged profile (1), or a full object reference.
    fn skip_target(&mut self) -> Option<()> {
        let kind = if is_giop_1_2(self.message) { self.message[self.skip(2)?].iter().fold(0, |a, b| a | b) } else { 0 };
        match kind {
            0 => self.read_octets().map(drop),
            1 => self.read_u32().and_then(|_| self.read_octets()).map(drop),
            _ => self.read_u32().and_then(|_| self.read_octets()).and_then(|_| self.skip_tagged_list()),
        }
    }
}

fn parse_header(message: &[u8]) -> Option<GiopMessageHeader> {
    let mut reader = CdrReader { message, offset: HEADER_LEN };
    let is_v1_2 = is_giop_1_2(message);
    if !is_v1_2 {
        reader.skip_tagged_list()?;
    }
    let mut head = GiopMessageHeader { id: reader.read_u32()?, id_offset: reader.offset - 4, ..Default::default() };
    // These four bytes are a request's flags or a reply's status.
    let flags = reader.skip(4)?.start;
    if message[TYPE_AT] == REQUEST {
        head.is_one_way = message[flags] & 1 == 0;
        head.target = reader.skip_target().map(|()| flags + 4..reader.offset)?;
        head.operation = reader.read_octets().filter(|name| !name.is_empty()).map(|name| name.start..name.end - 1)?;
    }
    let rest = match is_v1_2 {
        true => reader.skip_tagged_list().map(|()| reader.offset.next_multiple_of(8)),
        false if message[TYPE_AT] == REQUEST => reader.read_octets().map(|principal| principal.end),
        false => Some(reader.offset),
    };
    // The service contexts may continue in the next fragment.
    head.body_offset = rest.unwrap_or(message.len()).min(message.len());
    Some(head)
}

/// A builder for a GIOP message that has the same version and byte order as an existing one.
struct GiopMessageWriter(Vec<u8>);

impl GiopMessageWriter {
    fn new(model: &[u8], kind: u8, id: u32) -> Self {
        let writer = Self([&model[..FLAGS_AT], &[model[FLAGS_AT] & LITTLE_ENDIAN, kind, 0, 0, 0, 0]].concat());
        if is_giop_1_2(model) { writer.put_u32(id) } else { writer.put_u32(0).put_u32(id) }
    }

    fn put_bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn put_u32(mut self, number: u32) -> Self {
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        let bytes = encode_u32(&self.0, number);
        self.put_bytes(&bytes)
    }

    fn put_string(self, text: &str) -> Self {
        self.put_u32(text.len() as u32 + 1).put_bytes(text.as_bytes()).put_bytes(&[0])
    }

    fn reply(model: &[u8], id: u32, status: u32) -> Self {
        let writer = Self::new(model, REPLY, id).put_u32(status);
        if is_giop_1_2(model) { writer.put_u32(0) } else { writer }
    }

    fn finish(mut self) -> Vec<u8> {
        let size = encode_u32(&self.0, (self.0.len() - HEADER_LEN) as u32);
        self.0[SIZE_AT..HEADER_LEN].copy_from_slice(&size);
        self.0
    }
}

/// The codec for CORBA's GIOP, which pairs replies with requests by their request ID.
#[derive(Default)]
pub struct GiopCodec {
    /// The messages that have more fragments to come, by lane.
    fragmented: PerDirection<FxHashMap<u32, Rc<RequestReplyExchange>>>,
    /// The requests that await a reply, by request ID.
    pending: FxHashMap<u32, Rc<RequestReplyExchange>>,
    synthetic_count: u32,
}

/// Returns the lane of a message. Before GIOP 1.2 a fragment does not carry its request ID, so messages must not be
/// interleaved and all share lane 0.
fn lane_for(message: &[u8], id: u32) -> u32 {
    if is_giop_1_2(message) { id.wrapping_add(1) } else { 0 }
}

impl GiopCodec {
    /// Returns the ID of the latest made-up request. It is even, as a client's IDs are on a bidirectional connection.
    fn synthetic_id(&self) -> u32 {
        FIRST_SYNTHETIC_ID + 2 * (self.synthetic_count % (1 << 24))
    }

    fn read_first_frame(&mut self, message: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        let head = parse_header(message).ok_or(FrameParseError::Unparsable)?;
        let exchange = if message[TYPE_AT] == REQUEST {
            let match_fields = new_match_fields(&message[head.operation], b"");
            Some(Rc::new(RequestReplyExchange { match_fields, is_one_way: head.is_one_way, ..Default::default() }))
        } else {
            self.pending.remove(&head.id)
        };
        // Much of a body may be lengths and padding, so the byte to corrupt is its last nonzero one, or failing that
        // its last.
        let end = message.iter().rposition(|&byte| byte != 0).filter(|&last| last >= head.body_offset);
        let payload =
            end.or(Some(message.len() - 1).filter(|&last| last >= head.body_offset)).map(|last| last..last + 1);
        let lane = lane_for(message, head.id);
        let payload = payload.unwrap_or_default();
        Ok(ProtocolFrame { exchange, is_first: true, lane, payload, ..ProtocolFrame::control(message.len()) })
    }
}

impl ProtocolCodec for GiopCodec {
    fn read(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        ensure_parsable(input.iter().zip(b"GIOP\x01").all(|(given, wanted)| given == wanted))?;
        let header = input.get(..HEADER_LEN).ok_or(FrameParseError::Incomplete)?;
        let size =
            CdrReader { message: header, offset: SIZE_AT }.read_u32().ok_or(FrameParseError::Incomplete)? as usize;
        ensure_parsable(header[MINOR_VERSION_AT] <= 2 && header[TYPE_AT] <= FRAGMENT && size < MAX_BUFFERED_BYTES)?;
        ensure_parsable(self.pending.len() + self.fragmented[direction].len() < MAX_PENDING_REQUESTS)?;
        let message = input.get(..HEADER_LEN + size).ok_or(FrameParseError::Incomplete)?;
        let message_lane = CdrReader { message, offset: HEADER_LEN }.read_u32().map_or(0, |id| lane_for(message, id));
        let mut frame = ProtocolFrame::control(message.len());
        match (direction, message[TYPE_AT]) {
            (ProxyStreamDirection::In, REQUEST) | (ProxyStreamDirection::Out, REPLY) => {
                frame = self.read_first_frame(message)?
            }
            (_, FRAGMENT) => {
                frame.exchange = self.fragmented[direction].remove(&message_lane);
                frame.lane = if frame.exchange.is_some() { message_lane } else { 0 };
            }
            (ProxyStreamDirection::In, CANCEL) => frame.lane = message_lane,
            _ => {}
        }
        frame.is_last = message[FLAGS_AT] & MORE_FRAGMENTS == 0;
        match &frame.exchange {
            Some(exchange) if !frame.is_last => {
                self.fragmented[direction].insert(frame.lane, exchange.clone());
            }
            None if frame.is_first => frame.lane = 0,
            _ => {}
        }
        Ok(frame)
    }

    fn write(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        let start = output[direction].len();
        output[direction].extend(bytes);
        let Some(exchange) = frame.exchange.as_ref().filter(|_| direction == ProxyStreamDirection::In) else { return };
        let head = frame.is_first.then(|| parse_header(bytes)).flatten();
        if exchange.is_synthetic {
            self.synthetic_count = self.synthetic_count.wrapping_add(frame.is_first.into());
            let id_at = head.as_ref().map(|head| head.id_offset).or(is_giop_1_2(bytes).then_some(HEADER_LEN));
            if let Some(id) = id_at.and_then(|at| output[direction].get_mut(start + at..start + at + 4)) {
                id.copy_from_slice(&encode_u32(bytes, self.synthetic_id()));
            }
        }
        if let Some(head) = head.filter(|head| !head.is_one_way) {
            self.pending.insert(if exchange.is_synthetic { self.synthetic_id() } else { head.id }, exchange.clone());
        }
    }

    fn inject_error(
        &mut self,
        _: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        failure: InjectedErrorReply,
        output: &mut CodecOutputBuffers,
    ) {
        let Some(head) = frame.is_first.then(|| parse_header(bytes)).flatten() else { return };
        let name = format!("IDL:omg.org/CORBA/{}:1.0", failure.code.unwrap_or("TRANSIENT").to_ascii_uppercase());
        let completion = if failure.has_server_acted { COMPLETED_MAYBE } else { COMPLETED_NO };
        let reply =
            GiopMessageWriter::reply(bytes, head.id, SYSTEM_EXCEPTION).put_string(&name).put_u32(0).put_u32(completion);
        output[ProxyStreamDirection::Out].extend(reply.finish());
    }

    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        bytes: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    ) {
        self.synthetic_count = self.synthetic_count.wrapping_add(1);
        let id = self.synthetic_id();
        if direction == ProxyStreamDirection::Out {
            return output[direction].extend(GiopMessageWriter::reply(bytes, id, NO_EXCEPTION).finish());
        }
        let target = &bytes[parse_header(bytes).unwrap_or_default().target];
        let wants_reply = [if is_giop_1_2(bytes) { 3 } else { 1 }, 0, 0, 0];
        let request = GiopMessageWriter::new(bytes, REQUEST, id).put_bytes(&wants_reply).put_bytes(target);
        output[direction].extend(request.put_string(text.unwrap_or("faultload_bogus")).put_u32(0).finish());
        self.pending.insert(id, RequestReplyExchange::synthetic());
    }
}
