//! Tests of HTTP's replies that do not end, of gRPC's messages within frames, and of HTTP/2's stream IDs.

use super::InterceptorTestHarness;
use super::samples::http2_frame;
use crate::direction::ProxyStreamDirection::{self, In, Out};
use crate::protocol::ProxyProtocol::Http;
use serde_json::{Value, json};
use std::collections::BTreeSet;

const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n";

fn replace_reply(request: &str, reply: &str) -> InterceptorTestHarness {
    let mut harness = InterceptorTestHarness::new(Http, &[json!({ "action": "error", "direction": "out" })]);
    harness.feed(In, format!("{request} HTTP/1.1\r\n\r\n"));
    harness.feed(Out, reply);
    harness.advance_millis(0);
    harness
}

#[test]
fn an_error_in_place_of_a_reply_that_does_not_end_closes_the_connection() {
    for (request, reply, wait) in [
        ("GET /", "HTTP/1.1 101 Go\r\n\r\nsecret", 0),
        ("CONNECT a:1", "HTTP/1.1 200 OK\r\n\r\nsecret", 0),
        ("GET /", "HTTP/1.1 200 OK\r\n\r\nsecret", 0),
        ("GET /", "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", 0),
        ("GET /", &format!("{CHUNKED}secret\r\n"), 0),
        ("GET /", CHUNKED, 200),
        ("GET /", "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nsecret", 200),
    ] {
        let mut harness = replace_reply(request, reply);
        harness.advance_millis(wait);
        let seen = harness.take_text(Out);
        assert!(seen.ends_with("Connection: close\r\n\r\ninjected by faultload\n"), "{reply}: {seen}");
        assert!(harness.interceptor.must_close && harness.counts() == [1, 1, 0], "{reply}");
    }
}

#[test]
fn an_error_in_place_of_a_chunked_reply_that_ends_keeps_the_connection() {
    let mut harness = replace_reply("GET /", CHUNKED);
    harness.advance_millis(199);
    harness.feed(Out, "0\r\n\r\n");
    harness.advance_millis(1000);
    let seen = harness.take_text(Out);
    assert!(seen.starts_with("HTTP/1.1 503") && !seen.contains("close") && !harness.interceptor.must_close);
}

#[test]
fn a_request_for_a_tunnel_is_not_duplicated() {
    for request in ["GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n", "CONNECT a:1 HTTP/1.1\r\n\r\n"] {
        let mut harness = InterceptorTestHarness::new(Http, &[json!({ "action": "duplicate" })]);
        harness.feed(In, request);
        assert_eq!((harness.take_text(In), harness.counts()), (request.into(), [1, 0, 1]));
    }
}

fn start_http2(rule: Value) -> InterceptorTestHarness {
    let mut harness = InterceptorTestHarness::new(Http, &[rule]);
    harness.feed(In, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    harness.feed(Out, http2_frame(4, 0, 0, &[]));
    harness.output = Default::default();
    harness
}

fn grpc_headers(stream: u32, flags: u8) -> Vec<u8> {
    http2_frame(1, flags, stream, b"\x83\x84\0\x0ccontent-type\x10application/grpc")
}

#[test]
fn only_the_first_grpc_message_is_corrupted_however_messages_and_frames_overlap() {
    let messages = b"\0\0\0\0\x04abcd\0\0\0\0\x04efgh";
    for direction in ProxyStreamDirection::BOTH {
        for frame_size in [1, 3, 7, 18] {
            let mut harness = start_http2(json!({ "action": "corrupt", "direction": direction }));
            let mut corrupted = BTreeSet::new();
            for stream in (1..80).step_by(2) {
                harness.feed(In, grpc_headers(stream, 4));
                harness.feed(Out, http2_frame(1, 4, stream, &[0x88]));
                harness.output = Default::default();
                let padded = |data: &[u8]| http2_frame(0, 8, stream, &[&[2], data, &[0, 0]].concat());
                let sent: Vec<_> = messages.chunks(frame_size).flat_map(padded).collect();
                harness.feed(direction, &sent);
                let seen = harness.take_output(direction);
                let changed: Vec<_> = sent.iter().zip(seen).filter(|(sent, seen)| *sent != seen).collect();
                assert_eq!(changed.len(), 1);
                corrupted.insert(*changed[0].0);
            }
            assert_eq!(Vec::from_iter(corrupted), b"abcd", "frames of {frame_size}");
        }
    }
}

fn goaway(last: u32) -> Vec<u8> {
    http2_frame(7, 0, 0, &[last.to_be_bytes(), [0; 4]].concat())
}

#[test]
fn goaway_names_the_clients_last_stream() {
    for action in ["duplicate", "bogus"] {
        let mut harness = start_http2(json!({ "action": action, "first": 1 }));
        harness.feed(In, [grpc_headers(1, 5), grpc_headers(3, 5)].concat());
        harness.feed(Out, [goaway(u32::MAX >> 1), goaway(5), goaway(3)].concat());
        assert_eq!(harness.take_output(Out), [goaway(u32::MAX >> 1), goaway(3), goaway(1)].concat(), "{action}");
    }
}

#[test]
fn an_overtaken_stream_that_the_server_will_not_process_is_refused() {
    let refusal = http2_frame(3, 0, 1, &[0, 0, 0, 7]);
    for (millis_before_goaway, expected) in [(10, [refusal.clone(), goaway(3)]), (0, [goaway(3), refusal])] {
        let mut harness = start_http2(json!({ "action": "delay", "delay": "10ms", "first": 1 }));
        harness.feed(In, [grpc_headers(1, 5), grpc_headers(3, 5)].concat());
        harness.advance_millis(millis_before_goaway);
        harness.feed(Out, goaway(3));
        harness.advance_millis(10);
        assert_eq!(harness.take_output(Out), expected.concat());
    }
}
