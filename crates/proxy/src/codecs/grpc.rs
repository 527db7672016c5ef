//! The parts of gRPC that the HTTP/2 codec has to know.

use super::InjectedErrorReply;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

pub const CONTENT_TYPE: &str = "application/grpc";
/// The size of the compression flag and length that precede each gRPC message.
pub const MESSAGE_PREFIX_LEN: usize = 5;
const UNAVAILABLE: u16 = 14;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The names of gRPC's error statuses, in the order of their numbers, which start at 1.
const STATUSES: &str = "CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS \
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE \
    DATA_LOSS UNAUTHENTICATED";

/// Returns the number of a gRPC error status that is given by name or by number.
pub fn parse_status(code: &str) -> Option<u16> {
    let is_meant = |(number, name): &(u16, &str)| name.eq_ignore_ascii_case(code) || code.parse() == Ok(*number);
    (1..).zip(STATUSES.split(' ')).find(is_meant).map(|(number, _)| number)
}

/// Returns the headers of a trailers-only gRPC reply, which carries an error status and no message.
pub fn error_headers(failure: InjectedErrorReply) -> Vec<(&'static str, String)> {
    vec![
        (":status", "200".into()),
        ("content-type", CONTENT_TYPE.into()),
        ("grpc-status", failure.code.and_then(parse_grpc_status).unwrap_or(UNAVAILABLE).to_string()),
        ("grpc-message", utf8_percent_encode(failure.text().trim(), ESCAPED).to_string()),
    ]
}
