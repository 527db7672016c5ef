//! The parts of gRPC that the HTTP/2 codec has to know.

use super::codec::InjectedErrorReply;
use crate::status_codes::parse_grpc_status;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

pub const CONTENT_TYPE: &str = "application/grpc";
/// The size of the compression flag and length that precede each gRPC message.
pub const MESSAGE_PREFIX_LEN: usize = 5;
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
