//! What gRPC adds to HTTP/2.

use super::InjectedErrorReply;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

pub const CONTENT_TYPE: &str = "application/grpc";
/// A flag and a length, before each message.
pub const MESSAGE_PREFIX_LEN: usize = 5;
const UNAVAILABLE: u16 = 14;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// From number 1.
const STATUSES: &str = "CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS \
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE \
    DATA_LOSS UNAUTHENTICATED";

pub fn parse_status(code: &str) -> Option<u16> {
    let is_meant = |(number, name): &(u16, &str)| name.eq_ignore_ascii_case(code) || code.parse() == Ok(*number);
    (1..).zip(STATUSES.split(' ')).find(is_meant).map(|(number, _)| number)
}

/// The headers of a reply that has nothing but a status.
pub fn error_headers(failure: InjectedErrorReply) -> Vec<(&'static str, String)> {
    vec![
        (":status", "200".into()),
        ("content-type", CONTENT_TYPE.into()),
        ("grpc-status", failure.code.and_then(parse_grpc_status).unwrap_or(UNAVAILABLE).to_string()),
        ("grpc-message", utf8_percent_encode(failure.text().trim(), ESCAPED).to_string()),
    ]
}
