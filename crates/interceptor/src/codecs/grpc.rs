//! The parts of gRPC that the HTTP/2 codec has to know.

use super::codec::InjectedErrorReply;
use crate::status_codes::parse_grpc_status;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use std::ops::Range;

pub const CONTENT_TYPE: &str = "application/grpc";
/// The size of the compression flag and length that precede each gRPC message.
const MESSAGE_PREFIX_LEN: usize = 5;
const UNAVAILABLE: u16 = 14;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// Returns the headers of a trailers-only gRPC reply, which carries an error status and no message.
pub fn error_headers(failure: InjectedErrorReply) -> Vec<(&'static str, String)> {
    vec![
        (":status", "200".into()),
        ("content-type", CONTENT_TYPE.into()),
        ("grpc-status", failure.code.and_then(parse_grpc_status).unwrap_or(UNAVAILABLE).to_string()),
        ("grpc-message", utf8_percent_encode(failure.text().trim(), ESCAPED).to_string()),
    ]
}

/// Finds the first gRPC message in one direction of a stream. Messages may share a `DATA` frame or span several, and
/// so may their prefixes.
#[derive(Default)]
pub struct FirstMessageLocator {
    prefix: [u8; MESSAGE_PREFIX_LEN],
    /// The number of bytes in the `DATA` frames so far.
    position: usize,
}

impl FirstMessageLocator {
    /// Takes the next frame, whose data is at `data`. Returns the range from the first of the message's bytes in this
    /// frame to the message's end, which may be in a later frame. It is empty if the frame has none of those bytes.
    pub fn locate(&mut self, frame: &[u8], data: Range<usize>) -> Range<usize> {
        let before = self.position;
        self.position += data.len();
        for (slot, &byte) in self.prefix.iter_mut().skip(before).zip(&frame[data.clone()]) {
            *slot = byte;
        }
        let [_, length @ ..] = self.prefix;
        let (start, end) = (before.max(MESSAGE_PREFIX_LEN), MESSAGE_PREFIX_LEN + u32::from_be_bytes(length) as usize);
        if start < end.min(self.position) { data.start + start - before..data.start + end - before } else { 0..0 }
    }
}
