//! Parsing and encoding of HTTP/2 frames.

use crate::codecs::codec::{FrameParseError, MAX_BUFFERED_BYTES, ensure_parsable};
use loona_hpack::encoder::encode_integer;
use std::ops::Range;

pub const HEADER_LEN: usize = 9;
/// The largest frame payload that every HTTP/2 peer must accept.
pub const DEFAULT_MAX_FRAME_SIZE: usize = 16_384;

// Frame types.
pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const PRIORITY_FRAME: u8 = 2;
pub const RST_STREAM: u8 = 3;
pub const PUSH_PROMISE: u8 = 5;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
pub const PRIORITY_UPDATE: u8 = 16;

pub const MAX_STREAM_ID: u32 = u32::MAX >> 1;

// Frame flags.
pub const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const PRIORITY: u8 = 32;

/// The fixed nine-byte header of an HTTP/2 frame.
#[derive(Clone, Copy)]
pub struct Http2FrameHeader {
    pub size: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

impl Http2FrameHeader {
    /// Parses the header of the frame at the start of `input`. It reports `Incomplete` until the whole frame has
    /// arrived.
    pub fn parse(input: &[u8]) -> Result<Self, FrameParseError> {
        let &[a, b, c, kind, flags, ref stream @ ..] =
            input.first_chunk::<HEADER_LEN>().ok_or(FrameParseError::Incomplete)?;
        let size = u32::from_be_bytes([0, a, b, c]) as usize;
        input.get(..HEADER_LEN + size).ok_or(FrameParseError::Incomplete)?;
        Ok(Self { size, kind, flags, stream: u32::from_be_bytes(*stream) & MAX_STREAM_ID })
    }

    pub fn ends_stream(self) -> bool {
        self.kind <= HEADERS && self.flags & END_STREAM != 0
    }

    /// Returns the range of a frame's data or header block, without its padding and priority fields.
    pub fn content_range(self, frame: &[u8]) -> Result<Range<usize>, FrameParseError> {
        let is_padded = self.flags & PADDED != 0;
        let start =
            HEADER_LEN + usize::from(is_padded) + 5 * usize::from(self.kind == HEADERS && self.flags & PRIORITY != 0);
        ensure_parsable(start <= HEADER_LEN + self.size)?;
        let padding = if is_padded { frame[HEADER_LEN].into() } else { 0 };
        ensure_parsable(start + padding <= HEADER_LEN + self.size)?;
        Ok(start..HEADER_LEN + self.size - padding)
    }
}

/// Joins a header block from its first frame and its `CONTINUATION` frames. Also returns the total length of those
/// frames.
pub fn read_header_block(first: Http2FrameHeader, input: &[u8]) -> Result<(Vec<u8>, usize), FrameParseError> {
    let mut parts = vec![&input[first.content_range(input)?]];
    let mut at = HEADER_LEN + first.size;
    let mut flags = first.flags;
    while flags & END_HEADERS == 0 {
        let next = Http2FrameHeader::parse(&input[at..])?;
        ensure_parsable(next.kind == CONTINUATION && next.stream == first.stream && at < MAX_BUFFERED_BYTES)?;
        parts.push(&input[at + HEADER_LEN..][..next.size]);
        at += HEADER_LEN + next.size;
        flags = next.flags;
    }
    Ok((parts.concat(), at))
}

pub fn encode_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// An HPACK header block that does not use the dynamic table. It starts by setting the table's size to zero, which is
/// valid whatever limit the receiver has announced.
pub struct HpackHeaderBlock(pub Vec<u8>);

impl HpackHeaderBlock {
    /// Starts a block after `prefix`, which is the promised stream ID of a `PUSH_PROMISE` or else empty.
    pub fn with_prefix(prefix: &[u8]) -> Self {
        const SET_TABLE_SIZE_TO_ZERO: u8 = 0x20;
        Self([prefix, &[SET_TABLE_SIZE_TO_ZERO]].concat())
    }

    pub fn from_fields<T: AsRef<str>>(fields: &[(&str, T)]) -> Self {
        let mut block = Self::with_prefix(&[]);
        for (name, value) in fields {
            block.add(name.as_bytes(), value.as_ref().as_bytes());
        }
        block
    }

    /// Appends a field as a literal without indexing.
    pub fn add(&mut self, name: &[u8], value: &[u8]) {
        self.0.push(0);
        for text in [name, value] {
            self.0.extend(encode_integer(text.len(), 7));
            self.0.extend(text);
        }
    }

    /// Encodes the block as one frame of type `kind`, followed by as many `CONTINUATION` frames as it needs.
    pub fn to_frames(&self, kind: u8, flags: u8, stream: u32) -> Vec<u8> {
        let last = (self.0.len() - 1) / DEFAULT_MAX_FRAME_SIZE;
        let frame = |(index, part)| {
            let (kind, flags) = if index == 0 { (kind, flags & END_STREAM) } else { (CONTINUATION, 0) };
            encode_frame(kind, flags | if index == last { END_HEADERS } else { 0 }, stream, part)
        };
        self.0.chunks(DEFAULT_MAX_FRAME_SIZE).enumerate().flat_map(frame).collect()
    }
}

/// Appends `frames` to `output`, with their stream ID replaced by `stream`.
pub fn write_with_stream_id(stream: u32, mut frames: &[u8], output: &mut Vec<u8>) {
    while let Ok(header) = Http2FrameHeader::parse(frames) {
        output.extend(encode_frame(header.kind, header.flags, stream, &frames[HEADER_LEN..][..header.size]));
        frames = &frames[HEADER_LEN + header.size..];
    }
}
