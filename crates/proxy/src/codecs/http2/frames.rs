//! The layout of HTTP/2's frames.

use crate::codecs::{LARGEST, Stop, understood};
use loona_hpack::encoder::encode_integer;
use std::ops::Range;

pub const HEADER: usize = 9;
/// Every peer takes frames of this size.
pub const SMALLEST_LIMIT: usize = 16_384;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RESET: u8 = 3;
pub const PUSH_PROMISE: u8 = 5;
pub const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const PRIORITY: u8 = 32;

#[derive(Clone, Copy)]
pub struct Header {
    pub size: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

impl Header {
    /// Of the frame at the start of `input`, once all of it is there.
    pub fn read(input: &[u8]) -> Result<Self, Stop> {
        let &[a, b, c, kind, flags, ref stream @ ..] = input.first_chunk::<HEADER>().ok_or(Stop::Short)?;
        let size = u32::from_be_bytes([0, a, b, c]) as usize;
        input.get(..HEADER + size).ok_or(Stop::Short)?;
        Ok(Self { size, kind, flags, stream: u32::from_be_bytes(*stream) & u32::MAX >> 1 })
    }

    pub fn ends_stream(self) -> bool {
        self.kind <= HEADERS && self.flags & END_STREAM != 0
    }

    /// Where the frame has its data or its header block, without padding and priority.
    pub fn content(self, frame: &[u8]) -> Result<Range<usize>, Stop> {
        let is_padded = self.flags & PADDED != 0;
        let start =
            HEADER + usize::from(is_padded) + 5 * usize::from(self.kind == HEADERS && self.flags & PRIORITY != 0);
        understood(start <= HEADER + self.size)?;
        let padding = if is_padded { frame[HEADER].into() } else { 0 };
        understood(start + padding <= HEADER + self.size)?;
        Ok(start..HEADER + self.size - padding)
    }
}

/// The content of a frame with those of its continuations, and the length of them all.
pub fn header_block(first: Header, input: &[u8]) -> Result<(Vec<u8>, usize), Stop> {
    let (mut parts, mut at, mut flags) = (vec![&input[first.content(input)?]], HEADER + first.size, first.flags);
    while flags & END_HEADERS == 0 {
        let next = Header::read(&input[at..])?;
        understood(next.kind == CONTINUATION && next.stream == first.stream && at < LARGEST)?;
        parts.push(&input[at + HEADER..][..next.size]);
        (at, flags) = (at + HEADER + next.size, next.flags);
    }
    Ok((parts.concat(), at))
}

pub fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// A header block that needs no table, and empties the receiver's, which is right whatever size that has asked for.
pub struct Block(pub Vec<u8>);

impl Block {
    pub fn after(prefix: &[u8]) -> Self {
        Self([prefix, &[0x20]].concat())
    }

    pub fn of<T: AsRef<str>>(fields: &[(&str, T)]) -> Self {
        let mut block = Self::after(&[]);
        fields.iter().for_each(|(name, value)| block.add(name.as_bytes(), value.as_ref().as_bytes()));
        block
    }

    pub fn add(&mut self, name: &[u8], value: &[u8]) {
        self.0.push(0);
        for text in [name, value] {
            self.0.extend(encode_integer(text.len(), 7));
            self.0.extend(text);
        }
    }

    pub fn frames(&self, kind: u8, flags: u8, stream: u32) -> Vec<u8> {
        let last = (self.0.len() - 1) / SMALLEST_LIMIT;
        let frame = |(index, part)| {
            let (kind, flags) = if index == 0 { (kind, flags & END_STREAM) } else { (CONTINUATION, 0) };
            encode(kind, flags | if index == last { END_HEADERS } else { 0 }, stream, part)
        };
        self.0.chunks(SMALLEST_LIMIT).enumerate().flat_map(frame).collect()
    }
}

/// Appends the frames with another stream's number.
pub fn write_as(stream: u32, mut frames: &[u8], output: &mut Vec<u8>) {
    while let Ok(header) = Header::read(frames) {
        output.extend(encode(header.kind, header.flags, stream, &frames[HEADER..][..header.size]));
        frames = &frames[HEADER + header.size..];
    }
}
